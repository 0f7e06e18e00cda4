"""Training with exact split search from a DuckDB table, with max_depth 10 and min_leaf_rows 20."""

from functools import partial

from benchmarks.contenders import EXACT_BASELINES, TrainingConfig, train_duckdb_tree
from benchmarks.tables import find_public_table, generate_double_table, store_double_table
from benchmarks.training import TrainingCase, compare_training


def main():
    config = TrainingConfig(is_one_vs_rest=False)
    cases = [
        TrainingCase(generate_double_table(300_000, 20), config),
        TrainingCase(store_double_table(2_000_000), config, {"scikit-learn": None}),
        TrainingCase(find_public_table("covertype"), config),
    ]
    train_models = {name: partial(train_duckdb_tree, algorithm=name.lower()) for name in ("SLIQ", "SPRINT")}
    compare_training("exact tree", cases, EXACT_BASELINES, train_models)
