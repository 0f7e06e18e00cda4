"""What each `effort` validates, and how many of those settings the model may average.

The settings were chosen on splits of the training rows of public tables. An average of different settings, each
trained on all rows, was as accurate there as an average of the models of five folds, with a fifth of the nodes.
"""

from dataclasses import dataclass, replace

from duckdb_tree.learners.boosting.hyperparameters import Hyperparameters, apply_options, create_base_parameters
from duckdb_tree.options import Options

_MAX_SMALL_ROWS = 2_000
_MAX_MEDIUM_SCORES = 200_000  # rows times outputs; on a larger table an average gains too little for its size


@dataclass(frozen=True)
class Portfolio:
    settings: list[Hyperparameters]
    sufficient_validation_rows: int  # below this, further folds are validated too
    share_count: int  # the model's weight is divided into this many equal shares, each of which goes to one setting


def choose_portfolio(options: Options, row_count: int, output_count: int) -> Portfolio:
    deep = create_base_parameters(row_count)
    shallow = replace(deep, l2_regularization=5.0, feature_fraction=0.3, max_depth=3, random_thresholds=True)
    randomized = replace(deep, l2_regularization=3.0, random_thresholds=True)
    narrow = replace(
        deep,
        l2_regularization=10.0,
        feature_fraction=0.3,
        max_depth=20,
        max_leaves=max(round(12 * (row_count / 16_000) ** 0.6), 12),
        min_leaf_rows=min(max(row_count // 50, 3), 10),
    )
    is_large = row_count * output_count > _MAX_MEDIUM_SCORES
    match options.effort:
        case "low":
            portfolio = Portfolio([deep if row_count > _MAX_MEDIUM_SCORES else narrow], 1_000, 1)
        case "medium" if is_large:
            portfolio = Portfolio([deep, shallow], 4_000, 1)
        case "medium" if row_count <= _MAX_SMALL_ROWS:
            portfolio = Portfolio([narrow, randomized, deep, shallow], 4_000, 4)
        case "medium":
            portfolio = Portfolio([narrow, randomized, deep], 4_000, 4)
        case _:
            settings = [narrow, randomized, deep, shallow, *_list_further_settings(deep)]
            slower = [replace(setting, learning_rate=setting.learning_rate / 2) for setting in settings]
            portfolio = Portfolio(slower, 50_000, 12)
    settings = [apply_options(setting, options, row_count) for setting in portfolio.settings]
    return replace(portfolio, settings=list(dict.fromkeys(settings)))


def _list_further_settings(deep: Hyperparameters) -> list[Hyperparameters]:
    penalized = replace(deep, l2_regularization=20.0, feature_fraction=0.25, min_leaf_rows=8)
    return [
        penalized,
        replace(penalized, max_depth=deep.max_depth + 4, max_leaves=2**deep.max_depth, random_thresholds=True),
        replace(penalized, max_depth=10, max_leaves=5, feature_fraction=0.6),
        replace(deep, l2_regularization=3.0, feature_fraction=1.0, random_thresholds=True),
    ]
