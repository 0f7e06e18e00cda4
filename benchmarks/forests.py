"""Training a forest from a DuckDB table, with max_depth 10, min_leaf_rows 20 and 5 of 20 features per split."""

from functools import partial

from benchmarks import contenders, tables
from benchmarks.contenders import TrainingConfig
from benchmarks.harness import THREAD_COUNT
from benchmarks.training import TrainingCase, compare_training

FEATURE_COUNT = 20
FEATURES_PER_SPLIT = 5
FEATURE_FRACTION = FEATURES_PER_SPLIT / FEATURE_COUNT
ROW_FRACTION = 0.632  # the distinct rows in a bootstrap sample, for libraries that sample without replacement


def train_duckdb_forest(connection, config, features_per_split):
    options = f", trees := {config.tree_count}, features_per_split := {features_per_split}"
    return contenders.train_duckdb_tree(connection, config, function="train_forest", extra_options=options)


def train_lightgbm_forest(connection, config, layout):
    sampling = {"bagging_freq": 1, "bagging_fraction": ROW_FRACTION, "feature_fraction_bynode": FEATURE_FRACTION}
    return contenders.train_lightgbm(connection, config, "numpy", layout, config.tree_count, boosting="rf", **sampling)


def train_sklearn_forest(connection, config):
    from sklearn.ensemble import RandomForestClassifier

    parameters = {"n_estimators": config.tree_count, "max_features": FEATURES_PER_SPLIT, "n_jobs": THREAD_COUNT}
    return contenders.train_sklearn_exact(connection, config, partial(RandomForestClassifier, **parameters))


def train_ydf_forest(connection, config):
    from ydf import RandomForestLearner

    parameters = {"num_trees": config.tree_count, "num_candidate_attributes": FEATURES_PER_SPLIT}
    create_learner = partial(RandomForestLearner, compute_oob_performances=False, **parameters)
    return contenders.train_ydf(connection, config, is_binned=True, create_learner=create_learner)


def main():
    baselines = {
        "LightGBM": [partial(train_lightgbm_forest, layout=layout) for layout in ("row", "col")],
        "YDF": [train_ydf_forest],
        "scikit-learn": [train_sklearn_forest],
    }
    small_table = tables.generate_double_table(100_000, FEATURE_COUNT)
    large_table = tables.store_double_table(2_000_000)
    cases = [
        TrainingCase(small_table, TrainingConfig(tree_count=100), remark="100 trees"),
        TrainingCase(large_table, TrainingConfig(tree_count=10), {"scikit-learn": None}, remark="10 trees"),
    ]
    train_models = {
        f"ours, {count} features": partial(train_duckdb_forest, features_per_split=count)
        for count in (FEATURES_PER_SPLIT, FEATURES_PER_SPLIT + 1)
    }
    compare_training("forest", cases, baselines, train_models)
