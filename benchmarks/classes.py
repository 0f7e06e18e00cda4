"""Training one tree on a target of many classes, against libraries that also grow one tree for all of them."""

from functools import partial

from benchmarks import contenders, tables
from benchmarks.training import TrainingCase, compare_training

BASELINES = {
    "XGBoost": [contenders.train_xgboost_multiclass],
    "YDF": [partial(contenders.train_ydf, is_binned=True)],
    "scikit-learn": [contenders.train_sklearn_exact],
}


def main():
    config = contenders.TrainingConfig(is_one_vs_rest=False)
    cases = [
        TrainingCase(tables.generate_mixed_table(1_000_000), config, {"YDF": None}),
        TrainingCase(tables.find_public_table("covertype"), config, remark="7 classes"),
        TrainingCase(tables.generate_many_class_table(500_000), config, {"XGBoost": None}),
    ]
    compare_training("one tree for all classes", cases, BASELINES)
