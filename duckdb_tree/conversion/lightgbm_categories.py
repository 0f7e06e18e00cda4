"""Which features a LightGBM file's lists of category values belong to.

The file has a list for each column of pandas' category dtype, in column order, but does not say which columns those
were. They are usually the categorical features. But an integer column can be categorical, and a category column is
numerical, on its codes, if it is ordered or `categorical_feature` omits it.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from duckdb_tree.conversion.foreign_model import ForeignTree, require_valid
from duckdb_tree.errors import Argument, TreeError, suggest_name
from duckdb_tree.model.model import ZERO_TOLERANCE

_HINT = t"list the features that had pandas' category dtype in {Argument('categorical')}"
# A numerical feature's info is a range, and a categorical one's lists its codes. An unusable one's is this.
_NO_INFO = "none"


def assign_category_lists(
    lists: list[list[Any]],
    header: dict[str, str],
    trailer: str,
    trees: list[ForeignTree],
    categorical_names: Sequence[str] | None,
) -> dict[int, list[Any]]:
    """Return the lists by feature. `categorical_names` are those features, if the caller knows them."""
    if not lists and categorical_names is None:
        return {}
    names = header["feature_names"].split(" ")
    infos = header["feature_infos"].split(" ")
    require_valid(len(infos) == len(names), "feature_infos and feature_names differ in length")
    if categorical_names is None:
        features = _find_categorical_features(infos, trailer)
    else:
        features = _find_named_features(categorical_names, names)
    if len(features) != len(lists):
        reason = f"the file has category names for {len(lists)} features, but {len(features)} are categorical"
        raise TreeError(reason, _HINT)

    max_codes = _find_max_codes(infos, trees)
    for feature, values in zip(features, lists, strict=True):
        if max_codes.get(feature, np.inf) >= len(values):
            reason = f"the values of {names[feature]!r} are not codes of the file's {len(values)} category names"
            raise TreeError(reason, _HINT)
    used_features = {feature for tree in trees for feature in tree.feature.tolist()}
    if categorical_names is None and (ambiguity := _find_ambiguity(features, lists, max_codes, used_features)):
        first_name, second_name = (names[feature] for feature in ambiguity)
        reason = f"the file does not say whether a list of category names belongs to {first_name!r} or {second_name!r}"
        raise TreeError(reason, _HINT)
    return dict(zip(features, lists, strict=True))


def _find_categorical_features(infos: list[str], trailer: str) -> list[int]:
    features = {index for index, info in enumerate(infos) if info != _NO_INFO and not info.startswith("[")}
    if declared := re.search(r"^\[categorical_feature: (\d+(?:,\d+)*)\]$", trailer, re.MULTILINE):
        features.update(map(int, declared[1].split(",")))
    return sorted(features)


def _find_named_features(categorical_names: Sequence[str], names: list[str]) -> list[int]:
    file_names = [name.replace(" ", "_") for name in categorical_names]
    if unknown_names := [name for name in file_names if name not in names]:
        reason = t"{Argument('categorical')} has {unknown_names[0]!r}, which is not a feature in the file"
        raise TreeError(reason, suggest_name(unknown_names[0], names))
    return sorted(set(map(names.index, file_names)))


def _find_max_codes(infos: list[str], trees: list[ForeignTree]) -> dict[int, int]:
    """Return the largest value of each feature whose values could be codes, or -1 if the file does not record it."""
    fractional_features: set[int] = set()
    for tree in trees:
        splits = tree.find_numerical_splits()
        threshold = tree.threshold[splits]
        is_between_integers = np.isclose(2 * threshold, np.round(2 * threshold), rtol=1e-12, atol=2 * ZERO_TOLERANCE)
        fractional_features.update(tree.feature[splits[~is_between_integers]].tolist())
    max_codes = {}
    for feature, info in enumerate(infos):
        if info == _NO_INFO:
            max_codes[feature] = -1
        elif not info.startswith("["):
            max_codes[feature] = max(map(int, info.split(":")))
        elif (code_range := re.fullmatch(r"\[\d+:(\d+)\]", info)) and feature not in fractional_features:
            max_codes[feature] = int(code_range[1])
    return max_codes


def _find_ambiguity(
    features: list[int], lists: list[list[Any]], max_codes: dict[int, int], used_features: set[int]
) -> tuple[int, int] | None:
    """Return one of `features`, and another feature that its list fits at least as well, if a split uses either."""
    categorical_features = set(features)

    def fits_list(feature: int, list_index: int) -> bool:
        last_code = len(lists[list_index]) - 1
        max_code = max_codes[feature]
        if feature in categorical_features:
            return max_code <= last_code
        default_max_code = max_codes[features[list_index]]
        if default_max_code < 0:  # an unusable feature's list affects no prediction
            return max_code == last_code
        if max_code < 0:
            return default_max_code < last_code
        return default_max_code <= max_code <= last_code

    # The assignment is unique if matching from the first column and from the last gives the same one.
    candidates = sorted(max_codes)
    list_indices = range(len(lists))
    earliest = _match_greedily(candidates, list_indices, fits_list)
    latest = _match_greedily(reversed(candidates), reversed(list_indices), fits_list)[::-1]
    for assignment in (earliest, latest):
        for feature, alternative in zip(features, assignment, strict=True):
            if feature != alternative and used_features & {feature, alternative}:
                return feature, alternative
    return None


def _match_greedily(
    features: Iterable[int], list_indices: Iterable[int], fits_list: Callable[[int, int], bool]
) -> list[int]:
    """Return, for each list, the next of `features` that fits it."""
    remaining_features = iter(features)
    return [next(feature for feature in remaining_features if fits_list(feature, index)) for index in list_indices]
