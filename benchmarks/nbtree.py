"""NBTree's accuracy and speed compared with Weka's, and its scaling with the row count."""

import csv
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks import tables
from benchmarks.harness import (
    ACCURACY,
    Result,
    compare_results,
    format_duration,
    measure_warm_time,
    open_connection,
    print_table,
)
from benchmarks.recording import record_comparison

WEKA_JAR = Path(os.environ.get("WEKA_JAR", "/usr/share/java/weka.jar"))  # the default is that of Debian's package


def find_dataset(name):
    """Return a public table or None. The suffix "-no-unknowns" drops the rows that have missing values."""
    table = tables.find_public_table(name.removesuffix("-no-unknowns"))
    if table and name.endswith("-no-unknowns"):
        queries = (f"FROM ({query}) WHERE COLUMNS(*) IS NOT NULL" for query in (table.train_sql, table.test_sql))
        return tables.BenchmarkTable(name, *queries)
    return table


def train_nbtree(connection, options=""):
    connection.execute(f"CREATE OR REPLACE TABLE model AS FROM train_nbtree('train', 'y'{options})")


def fetch_accuracy(connection):
    return connection.sql("SELECT accuracy FROM tree_evaluate('model', 'test')").fetchall()[0][0]


def compare_accuracy():
    with Path(tables.DATA_DIRECTORY, "weka_reference.csv").open() as file:
        reference = {(row["dataset"], row["classifier"]): float(row["test_accuracy"]) for row in csv.DictReader(file)}
    scores = {}
    for name in dict.fromkeys(name for name, _ in reference):
        with open_connection(find_dataset(name)) as connection:
            train_nbtree(connection, ", max_depth := 0")
            naive_bayes_scores = fetch_accuracy(connection), reference[name, "NaiveBayes-D"]
            train_nbtree(connection)
            scores[name] = fetch_accuracy(connection), reference[name, "NBTree"], *naive_bayes_scores
    scores["**mean**"] = list(map(statistics.mean, zip(*scores.values(), strict=True)))
    for name, (accuracy, weka_accuracy, *_) in scores.items():
        record_comparison(f"NBTree: {name.strip('*')}", ACCURACY, 100 * accuracy, {"Weka": 100 * weka_accuracy})
    rows = ([name, *(f"{100 * score:.2f}" for score in row)] for name, row in scores.items())
    print_table([ACCURACY, "NBTree", "Weka's", "`max_depth := 0`", "Weka's naive Bayes"], rows, "accuracy")


def measure_weka_time(connection):
    """Return the training seconds that Weka reports, which exclude starting Java and reading the file."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "train.arff")
        _write_arff(connection, path)
        # A test file (-T) disables cross-validation.
        command = ["java", "-Xmx4g", "-cp", WEKA_JAR, "weka.classifiers.trees.NBTree", "-t", path, "-T", path]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.search(r"Time taken to build model: ([\d.]+) seconds", output)[1])


def _write_arff(connection, path):
    """Categories are ordinal-encoded, so that they need no quoting."""
    source = connection.table("train")
    header = ["@relation train"]
    columns = []
    for name, sql_type in zip(source.columns, source.types, strict=True):
        arff_type = "numeric"
        column = f'"{name}"'
        if sql_type == "VARCHAR" or name == "y":
            [(category_count,)] = source.aggregate(f"count(DISTINCT {column})").fetchall()
            arff_type = "{" + ",".join(str(index + 1) for index in range(category_count)) + "}"
            column = f"if({column} IS NULL, NULL, dense_rank() OVER (ORDER BY {column} NULLS LAST))"
        header.append(f"@attribute a{len(columns)} {arff_type}")
        columns.append(f"{column} AS a{len(columns)}")
    rows = connection.sql(f"SELECT {', '.join(columns)} FROM train ORDER BY rowid").fetchall()
    lines = (",".join("?" if value is None else str(value) for value in row) for row in rows)
    path.write_text("\n".join([*header, "@data", *lines]))


def compare_speed(table):
    with open_connection(table) as connection:
        result = Result(measure_warm_time(lambda: train_nbtree(connection)))
        cells = compare_results(f"NBTree: {table.title}", result, {"Weka": Result(measure_weka_time(connection))})
    print_table(["table", "ours", "Weka", "ratio"], [[table.title, *cells]], "speed")


def measure_scaling(row_count):
    table = tables.generate_double_table(row_count, 20)
    with open_connection(table) as connection:
        seconds = measure_warm_time(lambda: train_nbtree(connection))
        rate = seconds / len(connection.table("train")) * 1e6
        node_count = len(connection.table("model"))
    return table.title, format_duration(seconds), f"{rate:.2f}", f"{node_count:,}"


def main():
    header = ["table", "time", "seconds per million rows", "nodes"]
    print_table(header, map(measure_scaling, (100_000, 1_000_000)), "scaling")
    if tables.DATA_DIRECTORY:
        compare_accuracy()
        if WEKA_JAR.exists():
            compare_speed(find_dataset("adult"))
