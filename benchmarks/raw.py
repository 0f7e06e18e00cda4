"""Default models on tables with dates, text, keys and lists, against skrub's pipeline and peers' stored errors."""

from threadpoolctl import threadpool_limits

from benchmarks.harness import format_duration, format_ratio, print_table
from benchmarks.real_tables import (
    format_mean_ratio,
    load_kernels,
    load_split,
    measure_cpu_time,
    measure_learner,
    read_reference_rows,
)
from benchmarks.recording import record_comparison
from benchmarks.tables import DATA_DIRECTORY

OPTIONS_BY_FUNCTION = {"train_tree": {}, "train_forest": {"trees": 10}}  # a default forest here takes minutes
PEER_NAMES = {"catboost": "CatBoost", "lightgbm": "LightGBM", "skrub": "skrub"}
# In this set a repeated combination of features nearly always has the opposite target, an artifact that CatBoost uses.
LEAKING_RESULTS = {("open_payments", "catboost")}


def read_frame(connection, table):
    """Return the features and the target. skrub takes a list as text."""
    relation = connection.table(table)
    columns = (
        f'array_to_string("{name}", \', \') AS "{name}"' if column_type.id == "list" else f'"{name}"'
        for name, column_type in zip(relation.columns, relation.types, strict=True)
    )
    frame = relation.select(", ".join(columns)).df()
    return frame, frame.pop("target")


def measure_skrub(connection, metric):
    """Return the CPU seconds of training and of prediction."""
    import skrub

    pipeline = skrub.tabular_pipeline("regressor" if metric == "rmse" else "classifier")
    with threadpool_limits(1):
        training_seconds, _ = measure_cpu_time(lambda: pipeline.fit(*read_frame(connection, "train")))
        prediction_seconds, _ = measure_cpu_time(lambda: pipeline.predict(read_frame(connection, "test")[0]))
    return training_seconds, prediction_seconds


def compare_boosting(metric_by_set, peer_errors_by_set):
    errors = []
    best_errors = []
    totals = [0, 0, 0, 0]
    for name, metric in metric_by_set.items():
        connection = load_split("raw", name, "is_test", "is_test")
        result = measure_learner(connection, metric)
        skrub_training, skrub_prediction = measure_skrub(connection, metric)
        peer_errors = peer_errors_by_set[name]
        record_comparison(f"raw tables: {name}", "error", result.error, peer_errors)
        peer = min(peer_errors, key=peer_errors.get)
        errors.append(result.error)
        best_errors.append(peer_errors[peer])
        seconds = result.cpu_seconds, skrub_training, result.prediction_seconds, skrub_prediction
        totals = [total + value for total, value in zip(totals, seconds, strict=True)]
        error_cells = (
            f"{result.error:.4g}",
            f"{peer_errors[peer]:.4g} ({peer})",
            format_ratio(errors[-1] / best_errors[-1]),
        )
        yield name, *error_cells, *map(format_duration, seconds)
    yield "geometric mean; total", "", "", format_mean_ratio(errors, best_errors, 3), *map(format_duration, totals)


def compare_derived_features(metric_by_set, function, options):
    errors = {False: [], True: []}
    for name, metric in metric_by_set.items():
        connection = load_split("raw", name, "is_test", "is_test")
        for is_derived, own_errors in errors.items():
            own_errors.append(
                measure_learner(connection, metric, function, derived_features=is_derived, **options).error
            )
    ratios = [derived / plain for derived, plain in zip(errors[True], errors[False], strict=True)]
    return (
        f"`{function}`",
        format_mean_ratio(errors[True], errors[False], 3),
        f"{min(ratios):.3f}",
        f"{max(ratios):.3f}",
    )


def main():
    if not DATA_DIRECTORY:
        print("Skipped, because DUCKDB_TREE_DATA is not set.")
        return
    rows = read_reference_rows("raw", "peer_results.csv")
    metric_by_set = {row["set"]: row["metric"] for row in rows}
    peer_errors_by_set = {name: {} for name in metric_by_set}
    for row in rows:
        if row["learner"] in PEER_NAMES and (row["set"], row["learner"]) not in LEAKING_RESULTS:
            peer_errors_by_set[row["set"]][PEER_NAMES[row["learner"]]] = float(row["error"])

    load_kernels()
    header = ["set", "our error", "best peer's", "ratio", "training", "skrub's", "prediction", "skrub's"]
    print_table(header, compare_boosting(metric_by_set, peer_errors_by_set), "boosting")
    rows = (compare_derived_features(metric_by_set, *learner) for learner in OPTIONS_BY_FUNCTION.items())
    print_table(["learner", "error with derived features over without", "least", "greatest"], rows, "other learners")
