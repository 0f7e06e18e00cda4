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
    errors_by_effort = {}

    def measure_effort(effort):
        results = [
            measure_learner(load_split("tabarena", name, "fold", "fold = 0"), metric, effort=effort)
            for name, metric in metric_by_set.items()
        ]
        errors, cpu_seconds, prediction_seconds, node_counts = zip(*results, strict=True)
        errors_by_effort[effort] = dict(zip(metric_by_set, errors, strict=True))
        ratios = (format_mean_ratio(errors, map(peer.get, metric_by_set), 3) for peer in errors_by_peer.values())
        durations = (format_duration(geometric_mean(seconds)) for seconds in (cpu_seconds, prediction_seconds))
        return effort, *ratios, *durations, f"{geometric_mean(node_counts):,.0f}"

    def compare_set(name):
        peer_errors = {peer: errors[name] for peer, errors in errors_by_peer.items()}
        record_comparison(f"TabArena: {name}", "error", errors_by_effort["medium"][name], peer_errors)
        return name, *(f"{errors[name]:.4g}" for errors in (errors_by_effort | errors_by_peer).values())

    load_kernels()
    header = ["effort", *(f"error over {peer}'s" for peer in METHOD_BY_PEER), "training", "prediction", "nodes"]
    print_table(header, map(measure_effort, EFFORTS), "means")
    print_table(["set", *EFFORTS, *METHOD_BY_PEER], map(compare_set, metric_by_set), "sets")
