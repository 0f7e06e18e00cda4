"""Each library's fastest path from the DuckDB table `train` to one tree.

A `train_*` function takes a connection and a TrainingConfig, and returns a function from a table name to predictions.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness import THREAD_COUNT


@dataclass(frozen=True)
class TrainingConfig:
    max_depth: int = 10
    min_leaf_rows: int = 20
    is_regression: bool = False
    is_one_vs_rest: bool = True  # whether accuracy is that of `positive_class` against the rest
    positive_class: object = None  # boosting libraries train one-vs-rest on it
    tree_count: int = 100  # of a forest


def train_duckdb_tree(connection, config, algorithm="bitmap", function="train_tree", extra_options=""):
    connection.execute(
        f"""CREATE OR REPLACE TABLE model AS FROM {function}('train', 'y', max_depth := {config.max_depth},
            min_leaf_rows := {config.min_leaf_rows}, prune := 'none',
            algorithm := '{algorithm}'{extra_options})"""
    )
    return lambda name: connection.sql(f"SELECT predict('model', t) FROM {name} t").to_arrow_table()[0]


class TableReader:
    """Reads tables through Arrow. Text columns are ordinal-encoded with the categories of the first table read."""

    def __init__(self, connection, config):
        self._connection = connection
        self._config = config
        self._categories_by_column = {}

    def read_arrow(self, name):
        table = self._connection.sql(f"FROM {name}").to_arrow_table()
        features = table.drop_columns("y")
        target = table["y"]
        for index, field in enumerate(features.schema):
            if pa.types.is_string(field.type):
                features = features.set_column(index, field.name, self._encode_categories(index, features[index]))
        return features, target

    def read_matrix(self, name, order="F"):
        features, target = self.read_arrow(name)
        if order == "C":
            tensors = [batch.to_tensor(null_to_nan=True).to_numpy() for batch in features.to_batches()]
            return np.concatenate(tensors, dtype=np.float32), target
        matrix = np.empty(features.shape, np.float32, order="F")
        for index, column in enumerate(features.columns):
            chunks = [chunk.to_numpy(zero_copy_only=False) for chunk in column.chunks]
            np.concatenate(chunks, out=matrix[:, index], casting="unsafe")
        return matrix, target

    @property
    def categorical_indices(self):
        return list(self._categories_by_column)

    def encode_booster_target(self, target):
        """Squared error on a 0/1 target is proportional to Gini impurity, so a booster's first tree is a CART tree."""
        if not self._config.is_regression:
            target = pc.equal(target, self._config.positive_class).cast(pa.float32())
        return target.to_numpy()

    def decode_booster_scores(self, scores):
        return scores if self._config.is_regression else np.where(scores > 0.5, self._config.positive_class, None)

    def _encode_categories(self, index, column):
        if index in self._categories_by_column:
            return pc.index_in(column, self._categories_by_column[index])
        encoded = column.dictionary_encode()
        self._categories_by_column[index] = encoded.chunks[-1].dictionary
        return pa.chunked_array([chunk.indices for chunk in encoded.chunks])


def train_lightgbm(connection, config, input_format, layout, round_count=1, **extra_parameters):
    import lightgbm

    reader = TableReader(connection, config)
    read_table = reader.read_arrow if input_format == "arrow" else reader.read_matrix
    features, target = read_table("train")
    parameters = {
        "objective": "l2",
        "learning_rate": 1,
        "max_depth": config.max_depth,
        "num_leaves": min(2**config.max_depth, len(target) // config.min_leaf_rows, 32_768),
        "min_data_in_leaf": config.min_leaf_rows,
        "bin_construct_sample_cnt": 20_000,  # a tenth of the default, and equally accurate here
        "enable_bundle": False,
        f"force_{layout}_wise": True,
        "num_threads": THREAD_COUNT,
        "verbose": -1,
    }
    labels = reader.encode_booster_target(target)
    dataset = lightgbm.Dataset(features, labels, categorical_feature=reader.categorical_indices)
    model = lightgbm.train(parameters | extra_parameters, dataset, round_count, keep_training_booster=True)
    return lambda name: reader.decode_booster_scores(model.predict(read_table(name)[0]))


def fit_xgboost(reader, config, features, labels, matrix_type, **extra_parameters):
    import xgboost

    feature_types = ["c" if index in reader.categorical_indices else "q" for index in range(features.shape[1])]
    matrix_class = getattr(xgboost, matrix_type)
    dataset = matrix_class(features, labels, feature_types=feature_types, enable_categorical=True, nthread=THREAD_COUNT)
    parameters = {"eta": 1, "lambda": 0, "max_depth": config.max_depth, "min_child_weight": config.min_leaf_rows}
    parameters |= {"max_cat_to_onehot": 4, "nthread": THREAD_COUNT}  # more accurate, up to thousands of categories
    model = xgboost.train(parameters | extra_parameters, dataset, num_boost_round=1)
    return lambda name: model.inplace_predict(reader.read_matrix(name, "C")[0])


def train_xgboost(connection, config, matrix_type, **extra_parameters):
    reader = TableReader(connection, config)
    features, target = reader.read_matrix("train", "C")
    labels = reader.encode_booster_target(target)
    predict_scores = fit_xgboost(reader, config, features, labels, matrix_type, **extra_parameters)
    return lambda name: reader.decode_booster_scores(predict_scores(name))


def train_xgboost_multiclass(connection, config):
    """Grow one tree with a vector in each leaf. Squared error on one-hot labels is Gini impurity."""
    reader = TableReader(connection, config)
    features, target = reader.read_matrix("train", "C")
    encoded = target.dictionary_encode().combine_chunks()
    labels = np.eye(len(encoded.dictionary), dtype=np.float32)[encoded.indices.to_numpy()]
    predict_scores = fit_xgboost(
        reader, config, features, labels, "QuantileDMatrix", multi_strategy="multi_output_tree"
    )
    return lambda name: encoded.dictionary.take(predict_scores(name).argmax(axis=1))


def train_sklearn_exact(connection, config, create_estimator=None):
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    reader = TableReader(connection, config)
    features, target = reader.read_matrix("train")
    create_estimator = create_estimator or (DecisionTreeRegressor if config.is_regression else DecisionTreeClassifier)
    model = create_estimator(max_depth=config.max_depth, min_samples_leaf=config.min_leaf_rows, random_state=0)
    if config.is_regression:
        model.fit(features, target.to_numpy())
        return lambda name: model.predict(reader.read_matrix(name)[0])
    encoded = target.dictionary_encode().combine_chunks()
    model.fit(features, encoded.indices.to_numpy())
    return lambda name: encoded.dictionary.take(model.predict(reader.read_matrix(name)[0]))


def train_sklearn_binned(connection, config):
    from sklearn.ensemble import HistGradientBoostingRegressor

    reader = TableReader(connection, config)
    features, target = reader.read_matrix("train")
    # scikit-learn accepts at most 255 categories.
    categorical_indices = [index for index in reader.categorical_indices if np.nanmax(features[:, index]) < 255]
    model = HistGradientBoostingRegressor(
        learning_rate=1,
        max_iter=1,
        max_leaf_nodes=None,
        max_depth=config.max_depth,
        min_samples_leaf=config.min_leaf_rows,
        categorical_features=categorical_indices or None,
        early_stopping=False,
    ).fit(features, reader.encode_booster_target(target))
    return lambda name: reader.decode_booster_scores(model.predict(reader.read_matrix(name)[0]))


def read_ydf_columns(connection, name):
    """YDF's fastest input is a dict of NumPy arrays, with text as fixed-width bytes."""
    table = connection.sql(f"FROM {name}").to_arrow_table()

    def convert_column(column):
        if not pa.types.is_string(column.type):
            return column.to_numpy()
        encoded = column.fill_null("").dictionary_encode().combine_chunks()
        return np.array([text.encode() for text in encoded.dictionary.to_pylist()])[encoded.indices.to_numpy()]

    return {column_name: convert_column(table[column_name]) for column_name in table.column_names}


def predict_ydf(connection, model, is_regression, name):
    columns = read_ydf_columns(connection, name)
    return model.predict(columns) if is_regression else model.predict_class(columns)


def train_ydf(connection, config, is_binned, create_learner=None):
    import ydf

    learner = (create_learner or partial(ydf.CartLearner, validation_ratio=0.0, sorting_strategy="PRESORT"))(
        label="y",
        task=ydf.Task.REGRESSION if config.is_regression else ydf.Task.CLASSIFICATION,
        max_depth=config.max_depth + 1,  # YDF's root has depth 1
        min_examples=config.min_leaf_rows,
        discretize_numerical_columns=is_binned,
        num_threads=THREAD_COUNT,
    )
    model = learner.train(read_ydf_columns(connection, "train"), verbose=0)
    return partial(predict_ydf, connection, model, config.is_regression)


# Each library's variants, of which the fastest is reported.
BINNED_BASELINES = {
    "LightGBM": [
        partial(train_lightgbm, input_format=input_format, layout=layout)
        for input_format in ("arrow", "numpy")
        for layout in ("col", "row")
    ],
    "XGBoost": [partial(train_xgboost, matrix_type=matrix_type) for matrix_type in ("QuantileDMatrix", "DMatrix")],
    "scikit-learn": [train_sklearn_binned],
}
EXACT_BASELINES = {"scikit-learn": [train_sklearn_exact], "YDF": [partial(train_ydf, is_binned=False)]}
