"""The settings of a booster, from the options and the size of the dataset."""

import math
from dataclasses import dataclass, replace

from duckdb_tree.learners.boosting.packed_histogram import MAX_PACKED_ROWS
from duckdb_tree.limits import MAX_BOOSTED_LEAVES, MAX_DEPTH
from duckdb_tree.options import Options

_MAX_SAMPLE_ROWS = 100_000


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """Each field is also an option."""

    learning_rate: float
    l2_regularization: float  # in units of the mean row weight
    row_fraction: float
    feature_fraction: float
    max_depth: int
    max_leaves: int = MAX_BOOSTED_LEAVES
    min_leaf_rows: int = 3
    early_stopping_rounds: int = 0  # by default it follows from the learning rate
    random_thresholds: bool = False


def create_base_parameters(row_count: int) -> Hyperparameters:
    """Return deep trees with little regularization, which suit clean targets."""
    return Hyperparameters(
        learning_rate=round(min(max(0.1 * (row_count / 20_000) ** 0.2, 0.06), 0.2), 2),
        l2_regularization=0.3,
        row_fraction=min(0.5, float(f"{_MAX_SAMPLE_ROWS / row_count:.2g}")),
        feature_fraction=0.5,
        max_depth=min(max(round(math.log2(row_count / 75)), 6), 8),
    )


def apply_options(defaults: Hyperparameters, options: Options, row_count: int) -> Hyperparameters:
    if "max_leaves" in options.explicit_names:
        defaults = replace(defaults, max_depth=MAX_DEPTH)
    result = replace(defaults, **options.select_values([*options.explicit_names & vars(defaults).keys()]))
    return replace(
        result,
        row_fraction=min(result.row_fraction, MAX_PACKED_ROWS / 2 / row_count),
        max_leaves=min(result.max_leaves, 2**result.max_depth, MAX_BOOSTED_LEAVES),
        early_stopping_rounds=result.early_stopping_rounds or max(math.ceil(2.5 / result.learning_rate), 10),
    )
