"""The test for a word as a regular expression. ONNX has RE2's syntax, as DuckDB does, but cannot lower the case."""

import functools

from duckdb_tree.data.casts import run_query
from duckdb_tree.features.words import Words


def format_word_pattern(transform: Words, word: str) -> str:
    """Return a pattern for a whole text that contains `word`. `transform` must not split unspaced scripts."""
    separator = "[^" + transform.pattern.removeprefix("[").removesuffix("+")
    upper_case = _get_upper_case()
    characters = "".join(f"[{character}{upper_case.get(character, '')}]" for character in word)
    return f"(?s)(?:.*{separator})?{characters}(?:{separator}.*)?"


@functools.cache
def _get_upper_case() -> dict[str, str]:
    """Return the other characters that DuckDB's `lower` changes to each one. RE2's case folding differs from that."""
    code_point = "if(range BETWEEN 55296 AND 57343, 32, range)::INTEGER"  # with a space for each surrogate
    characters = f"(SELECT chr({code_point}) AS letter FROM range(131072))"  # later planes have no letter case
    pairs = "[lower(letter), string_agg(letter, '' ORDER BY letter)]"
    query = f"SELECT {pairs} FROM {characters} WHERE lower(letter) <> letter GROUP BY lower(letter)"
    return dict(run_query(query).to_pylist())
