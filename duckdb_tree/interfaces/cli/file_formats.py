"""The format of an input or output file, which its suffix determines, as in SQL."""

from pathlib import PurePath

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.sql.file_formats import find_file_format


def get_file_format(path: str | PurePath) -> str:
    """Return 'parquet', 'json', 'ndjson', 'tsv' or, for any other suffix that is not a binary format's, 'csv'."""
    file_format = find_file_format(str(path))
    if file_format == "other":
        raise TreeError(f"the format of {str(path)!r} is not supported", "pass a Parquet, CSV or JSON file")
    return file_format or "csv"


def is_parquet(path: str | PurePath) -> bool:
    return get_file_format(path) == "parquet"
