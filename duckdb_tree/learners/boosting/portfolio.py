"""What each `effort` validates, and how many of those settings the model may average.

The settings were chosen on splits of the training rows of public tables. An average of different settings, each
trained on all rows, was as accurate there as an average of the models of five folds, with a fifth of the nodes.
"""

from dataclasses import dataclass, replace
from typing import Any

from duckdb_tree.learners.boosting.hyperparameters import apply_options, create_base_parameters
from duckdb_tree.learners.boosting.run import Candidate
from duckdb_tree.options import Options

_MAX_SMALL_ROWS = 2_000
_MAX_MEDIUM_ROWS = 200_000  # on a larger table an average gains too little for its size
_MAX_BLENDED_SCORES = 2_000_000  # rows times outputs, which are kept for each fold of each candidate
_SCREENING_RATE_FACTOR = 2.5


@dataclass(frozen=True)
class Portfolio:
    candidates: list[Candidate]
    sufficient_validation_rows: int  # below this, further folds are validated too
    share_count: int  # the model's weight is divided into this many equal shares, each of which goes to one candidate


def choose_portfolio(options: Options, row_count: int, output_count: int) -> Portfolio:
    portfolio = _choose_default_portfolio(options.effort, row_count)
    candidates = dict.fromkeys(_apply_options(candidate, options, row_count) for candidate in portfolio.candidates)
    return replace(
        portfolio,
        candidates=[candidate._replace(seed_offset=index) for index, candidate in enumerate(candidates)],
        share_count=portfolio.share_count if row_count * output_count <= _MAX_BLENDED_SCORES else 1,
    )


def create_fast_candidate(options: Options, row_count: int) -> Candidate:
    """Return one that takes few rounds, for decisions that do not need the last percent of accuracy."""
    deep = create_base_parameters(row_count)
    learning_rate = round(_SCREENING_RATE_FACTOR * deep.learning_rate, 2)
    parameters = replace(deep, learning_rate=learning_rate, l2_regularization=3.0, max_depth=6)
    return _apply_options(Candidate(parameters, splits_large_keys=False), options, row_count)


def _choose_default_portfolio(effort: str, row_count: int) -> Portfolio:
    base = create_base_parameters(row_count)
    deep = Candidate(base)
    randomized = _vary_parameters(deep, l2_regularization=3.0, random_thresholds=True)._replace(splits_large_keys=False)
    shallow = _vary_parameters(deep, l2_regularization=5.0, feature_fraction=0.3, max_depth=3, random_thresholds=True)
    narrow = _vary_parameters(
        deep,
        l2_regularization=10.0,
        feature_fraction=0.3,
        max_depth=20,
        max_leaves=max(round(12 * (row_count / 16_000) ** 0.6), 12),
        min_leaf_rows=min(max(row_count // 50, 3), 10),
    )
    is_large = row_count > _MAX_MEDIUM_ROWS
    if effort == "low":
        return Portfolio([deep if is_large else narrow], 1_000, 1)
    if effort == "medium" and is_large:
        return Portfolio([deep, shallow], 4_000, 1)
    candidates = [narrow, randomized, deep._replace(splits_large_keys=False)]
    if effort == "medium":
        return Portfolio([*candidates, shallow] if row_count <= _MAX_SMALL_ROWS else candidates, 4_000, 4)

    penalized = _vary_parameters(deep, l2_regularization=20.0, feature_fraction=0.25, min_leaf_rows=8)
    candidates += [
        shallow,
        penalized,
        _vary_parameters(penalized, max_depth=base.max_depth + 4, max_leaves=2**base.max_depth, random_thresholds=True),
        _vary_parameters(penalized, max_depth=10, max_leaves=5, feature_fraction=0.6),
        _vary_parameters(randomized, feature_fraction=1.0),
    ]
    return Portfolio(
        [_vary_parameters(candidate, learning_rate=base.learning_rate / 2) for candidate in candidates], 50_000, 12
    )


def _vary_parameters(candidate: Candidate, **changes: Any) -> Candidate:
    return candidate._replace(parameters=replace(candidate.parameters, **changes))


def _apply_options(candidate: Candidate, options: Options, row_count: int) -> Candidate:
    return candidate._replace(parameters=apply_options(candidate.parameters, options, row_count))
