"""Listing, partitioning and reading of Parquet files. It all runs on the workers, which alone may have access."""

import contextlib
import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import duckdb
import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_matching import find_column
from duckdb_tree.data.column_roles import FOLD_COLUMN, ORDER_COLUMN_NAME
from duckdb_tree.data.column_types import Column
from duckdb_tree.data.literals import quote_identifier
from duckdb_tree.errors import TreeError, format_error, format_list
from duckdb_tree.interfaces.dask.secret import Secret
from duckdb_tree.options import Options

_ROWS_PER_BATCH = 1 << 15


@dataclass(frozen=True)
class FileRange:
    """The rows [start, stop) of one file, which are whole row groups."""

    path: str
    start: int
    stop: int


@dataclass(frozen=True)
class SourceSchema:
    first_path: str
    file_types: dict[str, str]  # the SQL type of each column that is stored in the files
    hive_types: dict[str, str]  # and of each Hive partition column

    @property
    def columns(self) -> list[Column]:
        return [Column.from_description(*column) for column in (self.file_types | self.hive_types).items()]


def partition_files(
    pattern: str, worker_weights: Sequence[int], secret: Secret | None = None
) -> tuple[SourceSchema, list[list[FileRange]]]:
    """Assign consecutive row groups to each worker, with row counts in proportion to `worker_weights`."""
    with _open_connection(pattern, secret) as connection:
        paths = [path for (path,) in connection.execute("FROM glob(?) ORDER BY ALL", [pattern]).fetchall()]
        if not paths:
            raise TreeError(f"no file matches {pattern!r} on the workers", "pass a path that every worker can read")
        escaped_paths = list(map(glob.escape, paths))  # DuckDB expands every path as a pattern
        file_types = _fetch_types(connection, escaped_paths[0])
        all_types = _fetch_types(connection, pattern, True)
        query = "SELECT DISTINCT file_name, row_group_id, row_group_num_rows FROM parquet_metadata(?) ORDER BY ALL"
        row_groups = connection.execute(query, [escaped_paths]).fetchall()
    row_counts = np.array([row_count for *_, row_count in row_groups], np.int64)
    boundaries = np.cumsum(worker_weights) / sum(worker_weights) * row_counts.sum()
    workers = boundaries.searchsorted(row_counts.cumsum() - row_counts / 2).tolist()
    ranges_by_worker: list[list[FileRange]] = [[] for _ in worker_weights]
    stop = 0
    for (path, row_group_id, row_count), worker in zip(row_groups, workers, strict=True):
        start = stop if row_group_id else 0
        ranges = ranges_by_worker[min(worker, len(worker_weights) - 1)]
        stop = start + row_count
        ranges.append(FileRange(path, ranges.pop().start if ranges and ranges[-1].path == path else start, stop))
    hive_types = {name: sql_type for name, sql_type in all_types.items() if name not in file_types}
    return SourceSchema(paths[0], file_types, hive_types), ranges_by_worker


def read_batches(
    file_range: FileRange,
    schema: SourceSchema,
    columns: Sequence[Column],
    options: Options,
    thread_count: int,
    secret: Secret | None = None,
) -> Iterator[pa.RecordBatch]:
    with _open_connection(path := file_range.path, secret) as connection:
        connection.execute(f"SET threads = {thread_count}; SET preserve_insertion_order = false")
        file_types = _fetch_types(connection, escaped_path := glob.escape(path))
        if names := sorted({name for name, _ in file_types.items() ^ schema.file_types.items()}):
            reason = f"the files {schema.first_path!r} and {path!r} differ in the columns {format_list(names)}"
            raise TreeError(reason, "pass files with one schema")
        hive_parameter = "hive_types" if schema.hive_types else "hive_partitioning"
        # Aliases keep a stored column named file_row_number from hiding the virtual one.
        aliases = {name: f"column_{index}" for index, name in enumerate(file_types | schema.hive_types)}
        expressions = aliases.copy()
        if name := options.fold_by or options.order_by:  # as in the macro __tree_add_fold_columns
            expressions[ORDER_COLUMN_NAME] = alias = [*aliases.values()][find_column(name, schema.columns, role="")]
            expressions[FOLD_COLUMN.name] = f"(hash(row({alias}, NULL::BOOLEAN)) >> 11)::DOUBLE"
        selection = ", ".join(f"{expressions[column.name]} AS {quote_identifier(column.name)}" for column in columns)
        query = f"""SELECT {selection}
            FROM read_parquet($path, {hive_parameter} = $hive) AS file({", ".join(aliases.values())})
            WHERE file_row_number >= $start AND file_row_number < $stop"""
        parameters = vars(file_range) | {"path": escaped_path, "hive": schema.hive_types or False}
        row_count = 0
        expected_count = file_range.stop - file_range.start
        for batch in connection.sql(query, params=parameters).to_arrow_reader(_ROWS_PER_BATCH):
            row_count += len(batch)
            yield batch
        if row_count != expected_count:
            reason = f"a worker read {row_count:,} rows of {path!r}, where its metadata had listed {expected_count:,}"
            raise TreeError(reason, "do not change the files during training")


def _fetch_types(connection: duckdb.DuckDBPyConnection, path: str, detect_hive: bool = False) -> dict[str, str]:
    query = f"DESCRIBE FROM read_parquet(?{'' if detect_hive else ', hive_partitioning = false'})"
    return {name: sql_type for name, sql_type, *_ in connection.execute(query, [path]).fetchall()}


@contextlib.contextmanager
def _open_connection(path: str, secret: Secret | None) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open an in-memory database, and report its errors as a failure to read `path`."""
    try:
        with duckdb.connect() as connection:
            if secret:
                secret.register_secret(connection)
            yield connection.execute("SET enable_progress_bar = false")
    except (duckdb.Error, OSError) as error:
        if secret:  # in the error itself, which Dask sends to the client as the context of the next
            error.args = (secret.redact_text(str(error)),)
        reason = f"a worker cannot read {path!r} ({format_error(error)})"
        hint = "pass Parquet files that every worker can read"
        if "://" in path:
            hint += ", and a secret that grants access"
        raise TreeError(reason, hint) from None
