"""Each library's gradient boosting from a DuckDB table, with its defaults or with FIXED_OPTIONS."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow.compute as pc

from benchmarks.contenders import TableReader
from benchmarks.harness import THREAD_COUNT

ROUND_COUNT = 100
MAX_DEPTH = 6
LEARNING_RATE = 0.1
FIXED_OPTIONS = {"trees": ROUND_COUNT, "max_depth": MAX_DEPTH, "learning_rate": LEARNING_RATE}


@dataclass(frozen=True)
class Task:
    classes: object  # a sorted Arrow array, or None for regression
    uses_defaults: bool  # otherwise FIXED_OPTIONS

    @classmethod
    def from_training_table(cls, connection, is_regression, uses_defaults):
        labels = connection.sql("SELECT DISTINCT y FROM train ORDER BY y")
        return cls(None if is_regression else labels.to_arrow_table()[0].combine_chunks(), uses_defaults)

    def encode_target(self, target):
        return (target if self.classes is None else pc.index_in(target, self.classes)).to_numpy()

    def select_by_kind(self, regression, binary, multiclass):
        if self.classes is None:
            return regression
        return binary if len(self.classes) == 2 else multiclass


def train_duckdb_tree(connection, task, **options):
    """Each `train_*` function fits `train`, and returns a function that predicts `test`."""
    options["task"] = "regression" if task.classes is None else "classification"
    if not task.uses_defaults:
        options |= FIXED_OPTIONS
    arguments = "".join(f", {name} := {value!r}" for name, value in options.items())
    connection.execute(f"CREATE OR REPLACE TABLE model AS FROM train_boosted_trees('train', 'y'{arguments})")
    return partial(predict_duckdb_tree, connection, task.classes is None)


def predict_duckdb_tree(connection, is_regression):
    expression = "[predict('model', t)]" if is_regression else "map_values(predict_proba('model', t))"
    lists = connection.sql(f"SELECT {expression} FROM test t").to_arrow_table()[0]
    return pc.list_flatten(lists).to_numpy().reshape(len(lists), -1)


def train_lightgbm(connection, task, layout=None, is_quantized=False):
    import lightgbm

    reader = TableReader(connection, None)
    features, target = reader.read_matrix("train")
    parameters = {"objective": task.select_by_kind("l2", "binary", "multiclass"), "num_threads": THREAD_COUNT}
    parameters |= {"num_class": task.select_by_kind(1, 1, len(task.classes or ())), "verbose": -1}
    if not task.uses_defaults:
        parameters |= {"max_depth": MAX_DEPTH, "num_leaves": 2**MAX_DEPTH, "bin_construct_sample_cnt": 20_000}
        parameters |= {f"force_{layout}_wise": True, "use_quantized_grad": is_quantized}
    dataset = lightgbm.Dataset(features, task.encode_target(target), categorical_feature=reader.categorical_indices)
    model = lightgbm.train(parameters, dataset, ROUND_COUNT, keep_training_booster=True)
    return lambda: model.predict(reader.read_matrix("test")[0])


def train_xgboost(connection, task):
    import xgboost

    reader = TableReader(connection, None)
    features, target = reader.read_matrix("train", "C")
    types = ["c" if index in reader.categorical_indices else "q" for index in range(features.shape[1])]
    dataset = xgboost.QuantileDMatrix(
        features, task.encode_target(target), feature_types=types, enable_categorical=True
    )
    multiclass = {"objective": "multi:softprob", "num_class": len(task.classes or ())}
    parameters = task.select_by_kind({}, {"objective": "binary:logistic"}, multiclass) | {"nthread": THREAD_COUNT}
    if not task.uses_defaults:
        parameters |= {"eta": LEARNING_RATE, "max_depth": MAX_DEPTH}
    model = xgboost.train(parameters, dataset, ROUND_COUNT)
    return lambda: model.inplace_predict(reader.read_matrix("test", "C")[0])


def train_catboost(connection, task):
    import catboost

    reader = TableReader(connection, None)

    def read_frame(name):
        features, target = reader.read_arrow(name)
        for index in reader.categorical_indices:
            features = features.set_column(index, features.field(index).name, features[index].fill_null(-1))
        return features.to_pandas(), target

    features, target = read_frame("train")
    parameters = {"thread_count": THREAD_COUNT, "verbose": 0, "allow_writing_files": False}
    if not task.uses_defaults:
        parameters |= {"iterations": ROUND_COUNT, "depth": MAX_DEPTH, "learning_rate": LEARNING_RATE}
        parameters |= {"max_ctr_complexity": 1}  # feature combinations are several times slower
    model = (catboost.CatBoostRegressor if task.classes is None else catboost.CatBoostClassifier)(**parameters)
    model.fit(features, task.encode_target(target), cat_features=reader.categorical_indices)
    return lambda: (model.predict if task.classes is None else model.predict_proba)(read_frame("test")[0])


def train_sklearn(connection, task):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    reader = TableReader(connection, None)
    features, target = reader.read_matrix("train")
    indices = [index for index in reader.categorical_indices if np.nanmax(features[:, index]) < 255]  # its limit
    parameters = {} if task.uses_defaults else {"max_depth": MAX_DEPTH, "max_leaf_nodes": None, "early_stopping": False}
    create_model = HistGradientBoostingRegressor if task.classes is None else HistGradientBoostingClassifier
    model = create_model(categorical_features=indices or None, random_state=0, **parameters)
    model.fit(features, task.encode_target(target))
    return lambda: (model.predict if task.classes is None else model.predict_proba)(reader.read_matrix("test")[0])


DEFAULT_TRAINERS = {
    "duckdb-tree": train_duckdb_tree,
    "CatBoost": train_catboost,
    "LightGBM": train_lightgbm,
    "XGBoost": train_xgboost,
    "scikit-learn": train_sklearn,
}
# Each library's variants, of which the fastest is reported.
FIXED_TRAINERS = {name: [train] for name, train in DEFAULT_TRAINERS.items()} | {
    name: [partial(train_lightgbm, layout=layout, is_quantized=is_quantized) for layout in ("row", "col")]
    for name, is_quantized in {"LightGBM": False, "LightGBM, quantized": True}.items()
}


def convert_to_matrix(predictions, row_count, is_regression):
    """Return float64 (row_count, output_count). A single column of probabilities is that of the second class."""
    matrix = np.reshape(predictions, (row_count, -1)).astype(np.float64)
    return matrix if is_regression or matrix.shape[1] > 1 else np.hstack([1 - matrix, matrix])
