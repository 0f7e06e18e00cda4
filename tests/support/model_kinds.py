"""Every kind of model, and how to create one from any table `t` that has a text column y."""

from pathlib import Path
from typing import NamedTuple

from tests.support.sql import fetch_nodes

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
_BINARY_TARGET, _NUMERIC_TARGET = "ascii(right(y, 1)) % 2 = 0", "ascii(right(y, 1)) % 8 / 3"
_SMALL_BOOSTER = "max_bins := 3, max_depth := 3, min_leaf_rows := 1"
_RAW_COLUMNS = """TIMESTAMPTZ '2020-01-01 00:00+00' + to_hours((hash(t, 2) % 20000)::INT) AS sold_at,
    'Word' || hash(t, 3) % 4 || ' other' || hash(t, 4) % 12 AS note, [hash(t, 5) % 3, hash(t, 6) % 7]::INT[] AS tags,
    {'size': hash(t, 7) % 4, 'position': [hash(t, 8) % 3, 0.5]::FLOAT[2]} AS details,
    'item' || hash(t, 9) % 150 AS item"""
_RAW_TARGET = """(hash(t, 2) % 20000 % 24 / 6 + hash(t, 3) % 4 + hash(t, 5) % 3 + hash(t, 7) % 4 + hash(t, 8) % 3
    + hash(t, 9) % 150 % 3)::DOUBLE"""


class ModelKind(NamedTuple):
    function: str
    options: str
    target: str = "y"  # an expression over `t`
    columns: str = ""  # further expressions for the source
    first_format: int = 2  # of its stored model
    is_supervised: bool = True  # otherwise y is one more feature

    def format_call(self, source="r", options=""):
        target = "'y', " if self.is_supervised else ""
        return f"{self.function}('{source}', {target}{self.options}{options})"


TRAINED_KINDS = {
    "bitmap": ModelKind("train_tree", "algorithm := 'bitmap', max_bins := 3, prune := 'none', max_depth := 6"),
    "sprint": ModelKind(
        "train_tree", "algorithm := 'sprint', max_bins := 2, class_weight := 'balanced', max_leaves := 9"
    ),
    "regression": ModelKind("train_tree", "prune := 'none', max_depth := 4, smoothing := 5", _NUMERIC_TARGET),
    "lookahead": ModelKind("train_tree", "algorithm := 'lookahead', max_bins := 3, prune := 'none', max_leaves := 6"),
    "monotone": ModelKind(
        "train_tree", "monotone := MAP {'level': 1}, prune := 'none', max_depth := 4, smoothing := 5", _BINARY_TARGET
    ),
    "forest": ModelKind("train_forest", "trees := 3, max_depth := 4"),
    "boosted_identity": ModelKind(
        "train_boosted_trees", f"trees := 3, loss := 'quantile', quantile := 0.7, {_SMALL_BOOSTER}", _NUMERIC_TARGET
    ),
    "boosted_log": ModelKind(
        "train_boosted_trees", f"trees := 3, loss := 'poisson', {_SMALL_BOOSTER}", f"1 + {_NUMERIC_TARGET}"
    ),
    "boosted_logit": ModelKind(
        "train_boosted_trees", f"early_stopping_rounds := 1, learning_rate := 0.8, {_SMALL_BOOSTER}", _BINARY_TARGET
    ),
    "boosted_softmax": ModelKind("train_boosted_trees", f"trees := 2, row_fraction := 0.7, {_SMALL_BOOSTER}"),
    "isolation": ModelKind("train_isolation_forest", "trees := 4", first_format=3, is_supervised=False),
    "nbtree": ModelKind("train_nbtree", "min_split_rows := 8, max_depth := 2"),
    "stream": ModelKind("train_stream_tree", "check_every := 10, tie := 1, max_leaves := 6"),
    "grouped": ModelKind("train_forest", "trees := 2, max_depth := 3, group_by := 'region'"),
    "derived_tree": ModelKind("train_tree", "prune := 'none', max_depth := 5", _RAW_TARGET, _RAW_COLUMNS, 3),
    "derived_boosted": ModelKind(
        "train_boosted_trees", "trees := 6, max_depth := 3, min_leaf_rows := 1", _RAW_TARGET, _RAW_COLUMNS, 3
    ),
}
_TARGET_BY_IMPORTED_KIND = {"xgboost": "y", "lightgbm": _NUMERIC_TARGET}
ALL_KINDS = [*TRAINED_KINDS, *_TARGET_BY_IMPORTED_KIND]


def get_first_format(kind):
    return TRAINED_KINDS[kind].first_format if kind in TRAINED_KINDS else 2


def create_source(connection, kind):
    """Create the view `r`: `t` with this kind's target, a number `level` that y affects, and a text `region`."""
    target = _TARGET_BY_IMPORTED_KIND.get(kind) or TRAINED_KINDS[kind].target
    columns = TRAINED_KINDS[kind].columns if kind in TRAINED_KINDS else ""
    connection.execute(
        f"""CREATE OR REPLACE VIEW r AS SELECT * REPLACE ({target} AS y),
            (hash(#1) % 5)::INT - ascii(right(y, 1)) % 2 AS level,
            ['north', 'south', NULL][1 + (hash(#1, 1) % 3)::INT] AS region, {columns}
        FROM t"""
    )


def create_model(connection, kind, directory, options=""):
    """Create the source `r` and the model `m`, and return its nodes. An imported model's file goes in `directory`."""
    create_source(connection, kind)
    if kind in TRAINED_KINDS:
        call = TRAINED_KINDS[kind].format_call(options=options)
    else:
        frame = connection.sql("SELECT level, region, y FROM r").df()
        features = frame[["level"]].assign(region=frame.region.astype("string").astype("category"))
        call = (_save_xgboost_model if kind == "xgboost" else _save_lightgbm_model)(features, frame.y, directory)
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM {call}")
    return fetch_nodes(connection)


def _save_xgboost_model(features, target, directory):
    """Return the call that imports it. Each library takes a second to import, so only its own tests do."""
    import xgboost

    labels = sorted({*target, "never 1", "never 2"})
    features = features.assign(region=features.region.cat.set_categories(["north", "south"]))
    dataset = xgboost.DMatrix(features, target.map(labels.index), enable_categorical=True)
    parameters = {"objective": "multi:softprob", "num_class": len(labels), "max_depth": 3, "nthread": 1}
    xgboost.train(parameters, dataset, 2).save_model(path := directory / "model.json")
    return f"import_model('{path}', labels := {labels}, target := 'y')"


def _save_lightgbm_model(features, target, directory):
    import lightgbm

    parameters = {"num_leaves": 6, "min_data_in_leaf": 1, "min_data_per_group": 1, "num_threads": 1, "verbose": -1}
    lightgbm.train(parameters, lightgbm.Dataset(features, target), 3).save_model(path := directory / "model.txt")
    return f"import_model('{path}', target := 'y', categorical := {list(features.select_dtypes('category'))})"
