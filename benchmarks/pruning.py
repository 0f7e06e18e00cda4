"""The overhead of pruning and of cross-validation for one tree."""

from benchmarks import tables
from benchmarks.harness import format_duration, format_ratio, measure_warm_time, open_connection, print_table

DEPTH_10_OPTIONS = ", max_depth := 10, min_leaf_rows := 20"


def measure_overhead(table, options):
    connection = open_connection(table)

    def measure_call(function, extra_options=""):
        query = f"CREATE OR REPLACE TABLE result AS FROM {function}('train', 'y'{options}{extra_options})"
        return measure_warm_time(lambda: connection.execute(query), 1)

    unpruned_seconds = measure_call("train_tree", ", prune := 'none'")
    pruned_seconds = measure_call("train_tree")
    ratios = pruned_seconds / unpruned_seconds, measure_call("tree_cross_validate") / pruned_seconds
    return table.title, 10 if options else "any", format_duration(unpruned_seconds), *map(format_ratio, ratios)


def main():
    cases = [
        (tables.store_double_table(2_000_000), DEPTH_10_OPTIONS),
        (tables.generate_mixed_table(500_000), ""),
        (tables.generate_double_table(50_000, 20), ""),
    ]
    header = ["table", "depth", "unpruned", "pruned, over unpruned", "5 folds, over pruned"]
    print_table(header, (measure_overhead(table, options) for table, options in cases), "overhead")
