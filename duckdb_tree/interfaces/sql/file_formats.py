"""The suffixes that make a source's name a path, in SQL and on the command line, and the format of each."""

import re

_SUFFIXES_BY_FORMAT = {
    "csv": ("csv", "txt"),
    "tsv": ("tsv",),
    "json": ("json",),
    "ndjson": ("jsonl", "ndjson"),
    "parquet": ("parquet", "pq"),
    # SQL passes these to DuckDB, which may have an extension that reads them. The command line rejects them.
    "other": ("arrow", "arrows", "avro", "db", "duckdb", "feather", "ods", "orc", "sqlite", "xls", "xlsx"),
}


def format_path_pattern(file_format: str) -> str:
    """Return a pattern, for Python and DuckDB, that finds the format's suffix before any compression or URL query."""
    return rf"(?i)\.({'|'.join(_SUFFIXES_BY_FORMAT[file_format])})(\.gz|\.zst)?(\?|$)"


def find_file_format(path: str) -> str | None:
    return next((name for name in _SUFFIXES_BY_FORMAT if re.search(format_path_pattern(name), path)), None)
