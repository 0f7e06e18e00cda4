"""The benchmark tables. Each is deterministic SQL for rows with a target column `y`."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import duckdb

from benchmarks.harness import scale_count
from benchmarks.recording import SCALE

DATA_DIRECTORY = os.environ.get("DUCKDB_TREE_DATA")
MIN_ROW_COUNT = 1_000  # at a reduced scale
TEST_ROW_COUNT = scale_count(100_000, MIN_ROW_COUNT)


@dataclass(frozen=True)
class BenchmarkTable:
    title: str
    train_sql: str
    test_sql: str

    def create_tables(self, connection):
        connection.execute(f"CREATE TABLE train AS {self.train_sql}; CREATE TABLE test AS {self.test_sql}")


def store_table(table):
    """Return the table as read from a file, which is generated once for all suites and processes of a run."""
    path = Path(tempfile.gettempdir(), f"{table.title}.duckdb")
    if not path.exists():
        with duckdb.connect(partial_path := path.with_suffix(".partial")) as connection:
            connection.execute("SET enable_progress_bar = false; SET force_compression = 'uncompressed'")
            table.create_tables(connection)
        partial_path.rename(path)
    queries = (f"FROM read_duckdb('{path}', table_name = '{name}')" for name in ("train", "test"))
    return BenchmarkTable(table.title, *queries)


def format_uniform_sql(seed):
    """Return SQL for a pseudorandom number in [0, 1) that depends only on the row index `i` and `seed`."""
    return f"((hash(hash(i * 1000003 + {seed})) >> 11) / 9007199254740992)"


def format_normal_sql(seed):
    """Return SQL for a standard normal variate (Box and Muller, 1958)."""
    return f"(sqrt(-2 * ln(1 - {format_uniform_sql(seed)})) * cos(2 * pi() * {format_uniform_sql(seed + 50_000)}))"


NOISE_SQL = format_normal_sql(9999)
SIGNAL_SQL = f"x0 + x1 * x2 + sin(2 * x3) + 0.5 * x4 - 0.3 * x5 + 0.5 * {NOISE_SQL}"


def generate_table(description, row_count, sql_by_feature, target_sql):
    row_count = scale_count(row_count, MIN_ROW_COUNT)

    def format_query(start, stop):
        columns = ", ".join(f"{sql} AS {name}" for name, sql in sql_by_feature.items())
        features = f"SELECT i, {columns} FROM range({start}, {stop}) AS numbers(i)"
        return f"SELECT * EXCLUDE (i), {target_sql} AS y FROM ({features})"

    title = f"{row_count:,} × {len(sql_by_feature):,} {description}"
    return BenchmarkTable(title, format_query(0, row_count), format_query(row_count, row_count + TEST_ROW_COUNT))


def format_normal_features(feature_count):
    return {f"x{j}": format_normal_sql(j) for j in range(feature_count)}


def generate_double_table(row_count, feature_count):
    return generate_table("doubles", row_count, format_normal_features(feature_count), f"({SIGNAL_SQL} > 0)::INTEGER")


def store_double_table(row_count):
    """Several suites share the tables of 20 doubles."""
    return store_table(generate_double_table(row_count, 20))


def generate_regression_table(row_count, feature_count):
    return generate_table("doubles, regression", row_count, format_normal_features(feature_count), SIGNAL_SQL)


def generate_integer_table(row_count, feature_count):
    features = {f"x{j}": f"floor({2 + j % 7} * {format_uniform_sql(j)})::INTEGER" for j in range(feature_count)}
    signal = f"2 * x0 + x1 * x2 - x3 + (x4 % 3) * x7 + 0.5 * x5 - 0.4 * x6 + {NOISE_SQL}"
    return generate_table("small integers", row_count, features, f"({signal} > 1)::INTEGER")


def generate_mixed_table(row_count):
    """Text, double and integer features, of which every second one is 10% NULL, and five classes."""
    features = {}
    for j, cardinality in enumerate([3, 8, 20, 50, 200, 1000]):
        features[f"c{j}"] = f"'value ' || floor({cardinality} * {format_uniform_sql(j)} ** 2)::INTEGER"
    features |= {f"x{j}": format_normal_sql(j + 10) for j in range(4)}
    features |= {f"n{j}": f"floor(exp(1 + {j} + {format_normal_sql(j + 20)}))::INTEGER" for j in range(4)}
    for j, name in list(enumerate(features))[1::2]:
        features[name] = f"CASE WHEN {format_uniform_sql(j + 100)} > 0.1 THEN {features[name]} END"
    signal = (
        f"x0 + coalesce(x1, 1) * (c0 = 'value 0')::INTEGER + hash(c2) % 3 * 0.7 + hash(c3) % 2 + ln(1 + n2) / 2"
        f" + 0.4 * {NOISE_SQL}"
    )
    target_sql = f"'class ' || least(greatest(floor({signal}) - 1, 0), 4)::INT"
    return generate_table("with text, 5 classes", row_count, features, target_sql)


def generate_many_class_table(row_count):
    target_sql = f"'class ' || (floor(40 * (x0 + x1 * x2 + 0.5 * {NOISE_SQL}))::INT + 9000) % 200"
    return generate_table("doubles, 200 classes", row_count, format_normal_features(10), target_sql)


def list_public_tables():
    return sorted(path.stem for path in Path(DATA_DIRECTORY).glob("*.parquet")) if DATA_DIRECTORY else []


def find_public_table(name):
    """Return a Parquet file in DUCKDB_TREE_DATA, or None. It has the columns `class` or `target`, and `is_test`."""
    if not DATA_DIRECTORY or not (path := Path(DATA_DIRECTORY, f"{name}.parquet")).exists():
        return None
    escaped_path = str(path).replace("'", "''")
    target = "COLUMNS(lambda name: name IN ('class', 'target'))"
    features = "COLUMNS(lambda name: name NOT IN ('class', 'target', 'is_test')) AS 'x_\\0'"  # one file has a feature y
    sample = "" if SCALE == 1 else f"TABLESAMPLE {scale_count(1_000_000, MIN_ROW_COUNT)} ROWS (reservoir, 0)"
    query = f"SELECT {features}, {target} AS y FROM '{escaped_path}' {sample}"
    return BenchmarkTable(name, f"{query} WHERE NOT is_test", f"{query} WHERE is_test")
