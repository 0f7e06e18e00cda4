"""Each `effort` on twelve of TabArena's sets, against that benchmark's published errors on the same split."""

from statistics import geometric_mean

from benchmarks.harness import format_duration, print_table
from benchmarks.real_tables import format_mean_ratio, load_kernels, load_split, measure_learner, read_reference_rows
from benchmarks.recording import record_comparison
from benchmarks.tables import DATA_DIRECTORY

EFFORTS = "low", "medium", "high"
METHOD_BY_PEER = {"tuned XGBoost": "XGB (tuned + ensemble)", "AutoGluon": "AutoGluon 1.5 (extreme, 4h)"}


def main():
    if not DATA_DIRECTORY:
        print("Skipped, because DUCKDB_TREE_DATA is not set.")
        return
    published = read_reference_rows("tabarena", "published_results.csv")
    metric_by_set = {row["dataset"]: row["metric"] for row in published}
    errors_by_peer = {
        peer: {row["dataset"]: float(row["metric_error"]) for row in published if row["method"] == method}
        for peer, method in METHOD_BY_PEER.items()
    }
    results_by_effort = {effort: [] for effort in EFFORTS}

    def measure_set(name):
        connection = load_split("tabarena", name, "fold", "fold = 0")
        for effort, results in results_by_effort.items():
            results.append(measure_learner(connection, metric_by_set[name], effort=effort))
        peer_errors = {peer: errors[name] for peer, errors in errors_by_peer.items()}
        record_comparison(f"TabArena: {name}", "error", results_by_effort["medium"][-1].error, peer_errors)
        errors = [*(results[-1].error for results in results_by_effort.values()), *peer_errors.values()]
        return name, *(f"{error:.4g}" for error in errors)

    def summarize_effort(effort):
        errors, cpu_seconds, prediction_seconds, node_counts = zip(*results_by_effort[effort], strict=True)
        ratios = (format_mean_ratio(errors, map(peer.get, metric_by_set), 3) for peer in errors_by_peer.values())
        durations = (format_duration(geometric_mean(seconds)) for seconds in (cpu_seconds, prediction_seconds))
        return effort, *ratios, *durations, f"{geometric_mean(node_counts):,.0f}"

    load_kernels()
    print_table(["set", *EFFORTS, *METHOD_BY_PEER], map(measure_set, metric_by_set), "sets")
    header = ["effort", *(f"error over {peer}'s" for peer in METHOD_BY_PEER), "training", "prediction", "nodes"]
    print_table(header, map(summarize_effort, EFFORTS), "means")
