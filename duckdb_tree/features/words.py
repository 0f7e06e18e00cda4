"""The words of a text: its runs of letters and digits, in lower case."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.casts import run_query
from duckdb_tree.data.postgres_literals import format_postgres_text
from duckdb_tree.features.base import Part, Transform
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel, to_int64

_WORD_CHARACTER = r"[\pL\pM\pN]"
# Scripts that have no spaces between words. Where a column has them, each of their characters is a word.
UNSPACED_CHARACTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
SEPARATOR, LETTER, UNSPACED = range(3)
_CODE_POINT_COUNT = 0x110000
_CHARACTER = "chr(if(range BETWEEN 55296 AND 57343, 32, range)::INTEGER)"  # with a space for each surrogate
_BLOCK_SIZE = 1 << 12  # code points are classified a block at a time, as texts need them
_UNCLASSIFIED = 255


@dataclass(frozen=True)
class Words(Transform):
    splits_unspaced: bool

    @property
    def pattern(self) -> str:
        if not self.splits_unspaced:
            return f"{_WORD_CHARACTER}+"
        return rf"{UNSPACED_CHARACTER}|[^\pP\pS\pZ\pC{UNSPACED_CHARACTER[1:]}+"

    @override
    def format_name(self, part: Part) -> str:
        return f"regexp_extract_all(lower({self.format_input()}), '{self.pattern}')"

    @override
    def format_duckdb(self, part: Part) -> str:
        """Text loses its collation as a BLOB."""
        return f"regexp_extract_all(lower(decode(encode({self.format_input()}::VARCHAR))), '{self.pattern}')"

    @override
    def format_postgres(self, part: Part) -> str:
        """Letter case and character classes are spelled out, since PostgreSQL's depend on its locale."""
        upper_case, lower_case = map(format_postgres_text, _get_case_mapping())
        is_ascii = "octet_length(x) = length(x)"
        text = f"CASE WHEN {is_ascii} THEN lower(x) ELSE translate(lower(x), {upper_case}, {lower_case}) END"
        pattern = format_postgres_text(_spell_out_pattern(self.pattern))
        words = f"ARRAY(SELECT word[1] FROM regexp_matches({text}, {pattern}, 'g') AS words(word))"
        texts = f'unnest(ARRAY[{self.format_input()}::text COLLATE "C"]) AS texts(x)'
        return f"(SELECT {words} FROM {texts} WHERE x IS NOT NULL)"

    @override
    def get_type(self, part: Part) -> str:
        return "VARCHAR[]"

    @override
    def compute_arrays(self, arrays: Sequence[pa.Array], parts: Sequence[Part]) -> list[pa.Array]:
        """The regular expression gives the same, but ten times more slowly."""
        texts = _convert_to_lower_case(arrays[0].cast(pa.large_string()))
        offsets = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset : texts.offset + len(texts) + 1]
        text = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
        classes = get_character_classes(self.pattern)
        list_offsets = np.zeros(len(texts) + 1, np.int64)
        word_offsets = np.zeros((offsets[-1] - offsets[0] + len(texts)) // 2 + 1, np.int64)
        word_text = np.empty(offsets[-1] - offsets[0], np.uint8)
        while (code_point := _split_words(text, offsets, classes, list_offsets, word_offsets, word_text)) >= 0:
            classify_block(self.pattern, code_point // _BLOCK_SIZE)
        word_count = list_offsets.item(-1)
        buffers = [None, pa.py_buffer(word_offsets[: word_count + 1].copy()), pa.py_buffer(word_text)]
        words = pa.Array.from_buffers(pa.large_string(), word_count, buffers)
        return [pa.LargeListArray.from_arrays(list_offsets, words, mask=texts.is_null())]


@functools.cache
def get_character_classes(pattern: str) -> Array:
    """Return uint8 (_CODE_POINT_COUNT,), which `classify_block` fills."""
    return np.full(_CODE_POINT_COUNT, _UNCLASSIFIED, np.uint8)


def classify_block(pattern: str, block: int) -> None:
    """Ask DuckDB's regular expression, so that the kernel agrees with it. Arrow has another version of Unicode."""
    start = block * _BLOCK_SIZE
    get_character_classes(pattern)[start : start + _BLOCK_SIZE] = _query_classes(pattern, start, start + _BLOCK_SIZE)


def _query_classes(pattern: str, start: int, stop: int) -> Array:
    """A character's class is the number of words in two copies of it."""
    query = f"SELECT len(regexp_extract_all(repeat({_CHARACTER}, 2), '{pattern}')) FROM range({start}, {stop})"
    return run_query(query).to_numpy()


def _convert_to_lower_case(texts: pa.Array) -> pa.Array:
    if not pc.string_is_ascii(texts).false_count:
        return pc.utf8_lower(
            texts
        )  # ascii_lower corrupts an array whose first offset is not 0, as after a slice's cast
    return run_query("SELECT lower(value) FROM input", value=texts).cast(pa.large_string())


@functools.cache
def _get_case_mapping() -> tuple[str, str]:
    """Return the characters beyond ASCII that DuckDB's `lower` changes, and what it changes each to."""
    characters = f"(SELECT {_CHARACTER} AS letter FROM range(128, {_CODE_POINT_COUNT}))"
    upper_case = run_query(f"FROM {characters} WHERE lower(letter) <> letter")
    return "".join(upper_case.to_pylist()), "".join(_convert_to_lower_case(upper_case).to_pylist())


@functools.cache
def _spell_out_pattern(pattern: str) -> str:
    """Return an equivalent regular expression that has only ranges of code points."""
    classes = _query_classes(pattern, 0, _CODE_POINT_COUNT)

    def format_ranges(character_class: int) -> str:
        bounds = np.flatnonzero(np.diff(classes == character_class, prepend=False, append=False)).reshape(-1, 2)
        return "".join(f"{chr(start)}-{chr(stop - 1)}" for start, stop in bounds.tolist())

    letters = f"[{format_ranges(LETTER)}]+"
    return f"[{format_ranges(UNSPACED)}]|{letters}" if UNSPACED in classes else letters


@jit_inline
def _decode_character(text: Array, start: int) -> tuple[int, int]:
    """Return the code point at `start` of valid UTF-8, and its length in bytes."""
    first_byte = to_int64(text[start])
    if first_byte < 0x80:
        return first_byte, 1
    length = 2 if first_byte < 0xE0 else 3 if first_byte < 0xF0 else 4
    code_point = first_byte & (0x7F >> length)
    for index in range(start + 1, start + length):
        code_point = code_point << 6 | (text[index] & 0x3F)
    return code_point, length


@jit_kernel
def _split_words(
    text: Array, offsets: Array, classes: Array, list_offsets: Array, word_offsets: Array, word_text: Array
) -> int:
    """Fill the buffers of a list<string> array, and return -1. Stop at an unclassified code point, and return that."""
    word_count = 0
    byte_count = 0
    for row in range(len(offsets) - 1):
        previous_class = SEPARATOR
        position = offsets[row]
        while position < offsets[row + 1]:
            code_point, length = _decode_character(text, position)
            character_class = to_int64(classes[code_point])
            if character_class == _UNCLASSIFIED:
                return code_point
            if character_class != SEPARATOR:
                if character_class == UNSPACED or previous_class != LETTER:
                    word_count += 1
                for index in range(length):
                    word_text[byte_count + index] = text[position + index]
                byte_count += length
                word_offsets[word_count] = byte_count
            previous_class = character_class
            position += length
        list_offsets[row + 1] = word_count
    return -1
