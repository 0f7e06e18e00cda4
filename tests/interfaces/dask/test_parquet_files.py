"""Every row of every file is read exactly once."""

import itertools

import pyarrow as pa
import pytest

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.dask.parquet_files import partition_files, read_batches
from duckdb_tree.options import Options


def read_ranges(schema, ranges_by_worker):
    ranges = [file_range for ranges in ranges_by_worker for file_range in ranges]
    batches = (read_batches(item, schema, schema.columns, Options(), thread_count=1) for item in ranges)
    return pa.Table.from_batches(itertools.chain.from_iterable(batches))


def write_file(connection, directory, query):
    directory.mkdir(exist_ok=True)
    connection.execute(f"COPY ({query}) TO '{directory}/rows.parquet' (ROW_GROUP_SIZE 2048)")


@pytest.mark.parametrize(
    ("directory_names", "column_name"),
    [
        (["run"], "file_row_number"),
        (["part=1", "part=2"], "FILE_ROW_NUMBER"),
        (["file_row_number=1", "file_row_number=2"], "x"),
        (["run1", "run[1]", "run*", "run?"], "x"),
    ],
)
def test_special_names_lose_no_rows(connection, tmp_path, directory_names, column_name):
    for index, name in enumerate(directory_names):
        query = f"SELECT 2 * (i + 5000 * {index}) AS {column_name}, 'a' AS y FROM range(5000) r(i)"
        write_file(connection, tmp_path / name, query)
    table = read_ranges(*partition_files(f"{tmp_path}/*/*.parquet", [1, 1, 1]))
    assert sorted(table[column_name].to_pylist()) == list(range(0, 10_000 * len(directory_names), 2))


def test_a_file_that_shrinks_after_listing_is_an_error(connection, tmp_path):
    write_file(connection, tmp_path, "FROM range(100)")
    partitions = partition_files(f"{tmp_path}/*.parquet", [1])
    write_file(connection, tmp_path, "FROM range(60)")
    with pytest.raises(TreeError, match=r"read 60 rows .* listed 100"):
        read_ranges(*partitions)
