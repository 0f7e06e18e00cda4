"""Training on tables of unusual shapes with min_leaf_rows 20, compared with the two fastest other libraries."""

from dataclasses import replace
from functools import partial

from benchmarks import tables
from benchmarks.contenders import BINNED_BASELINES, TrainingConfig, train_xgboost
from benchmarks.tables import NOISE_SQL, format_uniform_sql, generate_double_table, generate_table
from benchmarks.training import TrainingCase, compare_training

BASELINES = {library: BINNED_BASELINES[library] for library in ("LightGBM", "XGBoost")}


def iter_cases():
    doubles = tables.format_normal_features(10)
    signal = f"x0 + x1 * x2 + 0.5 * {NOISE_SQL}"
    yield TrainingCase(generate_double_table(10_000, 2000))
    yield TrainingCase(tables.generate_many_class_table(500_000))

    features = doubles | {"code": f"'code ' || floor(100000 * {format_uniform_sql(20)})::INT"}
    table = generate_table("with 100,000 categories", 1_000_000, features, f"({signal} + hash(code) % 2 > 0.5)::INT")
    xgboost = partial(train_xgboost, matrix_type="QuantileDMatrix", max_cat_to_onehot=None)  # subsets overfit here
    yield TrainingCase(table, baselines={"XGBoost": [xgboost]})

    table = generate_double_table(1_000_000, 20)
    yield TrainingCase(replace(table, train_sql=f"{table.train_sql} ORDER BY x0"), remark="sorted")

    features = {
        name: f"CASE WHEN {format_uniform_sql(j + 100)} < 0.05 THEN {sql} END"
        for j, (name, sql) in enumerate(tables.format_normal_features(40).items())
    }
    sparse_signal = " + ".join(f"coalesce(x{j}, 0)" for j in range(8))
    target_sql = f"({sparse_signal} + 0.2 * {NOISE_SQL} > 0)::INT"
    yield TrainingCase(generate_table("doubles, 95% NULL", 1_000_000, features, target_sql))

    texts = {f"t{j}": f"repeat('long text ', 20) || floor(50 * {format_uniform_sql(j + 30)})::INT" for j in range(4)}
    target_sql = f"({signal} + hash(t0) % 2 > 0.5)::INT"
    yield TrainingCase(generate_table("with strings of 200 bytes", 500_000, doubles | texts, target_sql))

    yield TrainingCase(generate_double_table(500_000, 20), TrainingConfig(max_depth=1000), remark="any depth")
    yield TrainingCase(tables.store_double_table(10_000_000), baselines={"XGBoost": None})


def main():
    compare_training("one tree, unusual shapes", iter_cases(), BASELINES)
