"""Signs that XGBoost was trained on a sparse matrix, whose zeros it treats as missing. Its file does not say.

The signs are presence splits, which send all present values one way and missing values the other. XGBoost puts their
threshold beyond the feature's extreme value v, at v ± (|v| + margin), or at minus infinity.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.conversion.foreign_model import ForeignTree
from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.runtime.jit import Array

_MARGINS = np.array([1e-5, 1e-6], np.float32)  # of the tree methods 'hist' and 'exact'
_SMALL_COUNTS = np.arange(1, 33, dtype=np.float32)[:, None]  # above these, float32 rounds the margins away
_BOUNDS_OF_COUNTS = np.setdiff1d(_SMALL_COUNTS + (_SMALL_COUNTS + _MARGINS), 2 * _SMALL_COUNTS)
_MIN_MISSING_FRACTION = 0.3  # of a sparse feature's values
# Fewer thresholds, or fewer features, show the same patterns by chance.
_MIN_THRESHOLD_COUNT = 4
_MIN_INDICATOR_COUNT = 3


class _Splits(NamedTuple):
    """Numerical splits. Each array is (split_count,)."""

    feature: Array
    threshold: Array
    missing_goes_first: Array
    missing_child_cover: Array
    cover: Array

    @classmethod
    def from_tree(cls, tree: ForeignTree) -> _Splits:
        nodes = tree.find_numerical_splits()
        goes_first = tree.missing_goes_first[nodes]
        missing_child = np.where(goes_first, tree.children[nodes, 0], tree.children[nodes, 1])
        return cls(tree.feature[nodes], tree.threshold[nodes], goes_first, tree.cover[missing_child], tree.cover[nodes])

    def select(self, selection: Array) -> _Splits:
        return _Splits(*(array[selection] for array in self))

    @property
    def conditions(self) -> Array:
        """The float32 thresholds, as in the file."""
        return np.nextafter(self.threshold, np.inf).astype(np.float32)

    @property
    def missing_fraction(self) -> float:
        """The fraction of the cover that goes where missing values go."""
        total_cover = self.cover.sum()
        return float(self.missing_child_cover.sum() / total_cover) if total_cover else 0.0


def require_dense_training(trees: list[ForeignTree], feature_names: list[str], has_typed_columns: bool) -> None:
    """Raise an error that asks for `missing` if zeros may have been missing in training, and it matters."""
    if not trees:
        return
    splits = _Splits(*map(np.concatenate, zip(*map(_Splits.from_tree, trees), strict=True)))
    zero_goes_first = splits.threshold >= 0
    if (zero_goes_first == splits.missing_goes_first).all():
        return
    if sparse_features := _find_sparse_features(splits, has_typed_columns):
        raise TreeError(
            f"splits on {feature_names[sparse_features[0]]!r} seem only to separate present from missing values, as "
            "after training on a sparse matrix, whose zeros are missing",
            t"pass 0 as {Argument('missing')} for a sparse matrix, such as OneHotEncoder's, "
            t"or 'nan' if zeros were ordinary values",
        )


def _find_sparse_features(splits: _Splits, has_typed_columns: bool) -> list[int]:
    order = splits.feature.argsort()
    features, starts = np.unique(splits.feature[order], return_index=True)
    splits_by_feature = dict(zip(features.tolist(), map(splits.select, np.split(order, starts[1:])), strict=True))
    if indicators := [feature for feature, item in splits_by_feature.items() if _is_indicator(item)]:
        return indicators
    if has_typed_columns:  # as a data frame has, whose features are often missing for other reasons
        return []
    root_cover = splits.cover.max()
    often_missing = [feature for feature, item in splits_by_feature.items() if _is_often_missing(item, root_cover)]
    return often_missing or _find_scaled_indicators(splits_by_feature)


def _is_indicator(splits: _Splits) -> bool:
    """Whether a feature has only presence splits, and either no value above 1 or many missing ones."""
    if not _find_presence_splits(splits).all():
        return False
    is_bound_of_one = np.isclose(splits.conditions, 2, rtol=_MARGINS.max())
    return bool(is_bound_of_one.any()) or (len(splits.feature) > 1 and splits.missing_fraction > 0.5)


def _find_presence_splits(splits: _Splits) -> Array:
    """Return a mask of the splits whose threshold alone shows that they are presence splits."""
    conditions = splits.conditions
    is_above_all = np.isposinf(conditions) | np.isin(conditions, _BOUNDS_OF_COUNTS)
    is_below_all = (conditions < 0) & (conditions > -2 * _MARGINS.max())  # for any small positive minimum
    return np.where(splits.missing_goes_first, is_below_all, is_above_all)


def _is_often_missing(splits: _Splits, root_cover: float) -> bool:
    """`splits` are those of one feature. Its largest thresholds are presence splits if they are twice the others."""
    large_splits = splits.select(splits.cover > 0.9 * root_cover)
    if (large_splits.missing_child_cover < _MIN_MISSING_FRACTION * large_splits.cover).any():
        return False
    if _shows_many_missing_values(splits.select(_find_presence_splits(splits)), root_cover):
        return True
    if not splits.missing_goes_first.any():  # no sign that training saw missing values
        return False
    positive_splits = splits.select(np.isfinite(splits.threshold) & (splits.threshold > 0))
    conditions = positive_splits.conditions
    is_upper = conditions >= conditions.max(initial=0) / 2
    if len(np.unique(conditions[~is_upper])) < _MIN_THRESHOLD_COUNT:
        return False
    upper_splits = positive_splits.select(is_upper)
    return not upper_splits.missing_goes_first.any() and _shows_many_missing_values(upper_splits, root_cover)


def _shows_many_missing_values(presence_splits: _Splits, root_cover: float) -> bool:
    """A few small nodes can have many missing values by chance."""
    has_enough_rows = bool(presence_splits.cover.sum() > root_cover / 2)
    return has_enough_rows and presence_splits.missing_fraction > _MIN_MISSING_FRACTION


def _find_scaled_indicators(splits_by_feature: dict[int, _Splits]) -> list[int]:
    """A scaled one-hot feature has one fractional threshold. Most rows are below it, or missing if sparse."""
    sparse_features = []
    dense_count = 0
    for feature, splits in splits_by_feature.items():
        conditions = np.unique(splits.conditions)
        if len(splits.feature) < 2 or len(conditions) > 1 or conditions[0].is_integer():
            continue
        if splits.missing_fraction > 0.5 and not splits.missing_goes_first.any():
            sparse_features.append(feature)
        else:
            dense_count += 1
    return sparse_features if len(sparse_features) >= max(_MIN_INDICATOR_COUNT, 2 * dense_count) else []
