"""The fixed cost of a call from SQL."""

import sys

from benchmarks.harness import (
    find_checkouts,
    format_duration,
    format_ratio,
    measure_min_time,
    measure_warm_time,
    open_connection,
    print_table,
    run_in_subprocess,
    scale_count,
)


def measure_calls(checkout):
    """Return each measurement's seconds by its name."""
    sys.path.insert(0, str(checkout))
    connection = open_connection()
    seconds = {}

    def create_table(name, row_count, column_count):
        columns = ", ".join(f"hash(i, {index}) % 10000 / 10000 AS x{index}" for index in range(column_count))
        target = "(x0 + x1 + hash(i) % 100 / 100 > 1.5)::INTEGER"
        connection.execute(
            f"CREATE OR REPLACE TABLE {name} AS SELECT {columns}, {target} AS y FROM range({row_count}) r(i)"
        )

    def measure_query(query):
        return measure_warm_time(lambda: connection.execute(query).fetchall(), 1.0)

    create_table("t", 2000, 20)
    seconds["`train_tree`, 2,000 × 20"] = measure_query("SELECT count(*) FROM train_tree('t', 'y')")
    seconds["the same with `max_depth := 0`"] = measure_query("FROM train_tree('t', 'y', max_depth := 0)")
    connection.execute(
        "CREATE TABLE one AS FROM t LIMIT 1; CREATE TABLE m AS FROM train_tree('t', 'y', max_depth := 4)"
    )
    seconds["`predict`, one row, small tree"] = measure_query("SELECT predict('m', one) FROM one")

    create_table("large", scale_count(41_000, 200), 4)
    connection.execute("CREATE TABLE forest AS FROM train_forest('large', 'y', min_leaf_rows := 1)")
    [(node_count,)] = connection.execute("SELECT count(*) FROM forest").fetchall()
    name = f"`predict`, one row, {node_count / 1e6:.1f} million nodes"
    query = "SELECT predict('forest', one) FROM one"
    seconds[f"{name}, first call"] = measure_min_time(lambda: connection.execute(query).fetchall(), max_runs=1)[0]
    seconds[f"{name}, later calls"] = measure_min_time(lambda: connection.execute(query).fetchall(), 1.0)[0]

    for column_count in (scale_count(count, 2) for count in (2_500, 5_000, 10_000)):
        create_table("wide", 1, column_count)
        seconds[f"binding `train_tree`, {column_count:,} columns"] = measure_min_time(
            lambda: connection.execute("DESCRIBE FROM train_tree('wide', 'y')").fetchall(), 1.0
        )[0]
    return seconds


def main():
    results = {version: run_in_subprocess(measure_calls, checkout) for version, checkout in find_checkouts().items()}
    current, *baselines = results.values()
    columns = {version: map(format_duration, seconds.values()) for version, seconds in results.items()}
    for baseline in baselines:
        columns["ratio"] = [
            format_ratio(old / new) for old, new in zip(baseline.values(), current.values(), strict=True)
        ]
    print_table(["call", *columns], zip(current, *columns.values(), strict=True), "calls")
