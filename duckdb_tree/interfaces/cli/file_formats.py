"""The format of an input or output file, which its suffix determines, as in SQL."""

from pathlib import PurePath

from duckdb_tree.errors import TreeError

_COMPRESSION_SUFFIXES = (".gz", ".zst")
_FORMAT_BY_SUFFIX = {".parquet": "parquet", ".pq": "parquet", ".tsv": "tsv"}
_FORMAT_BY_SUFFIX |= {".json": "json", ".jsonl": "ndjson", ".ndjson": "ndjson"}
_UNSUPPORTED_SUFFIXES = (".arrow", ".avro", ".db", ".duckdb", ".feather", ".ods", ".orc", ".sqlite", ".xls", ".xlsx")


def get_file_format(path: str | PurePath) -> str:
    """Return 'parquet', 'json', 'ndjson', 'tsv' or, for any other suffix that is not a binary format's, 'csv'."""
    name = PurePath(str(path).lower())
    suffix = (PurePath(name.stem) if name.suffix in _COMPRESSION_SUFFIXES else name).suffix
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise TreeError(f"the format of {str(path)!r} is not supported", "pass a Parquet, CSV or JSON file")
    return _FORMAT_BY_SUFFIX.get(suffix, "csv")


def is_parquet(path: str | PurePath) -> bool:
    return get_file_format(path) == "parquet"
