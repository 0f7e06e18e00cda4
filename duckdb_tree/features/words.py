"""The words of a text: its runs of letters and digits, in lower case."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.features.base import Part, Transform
from duckdb_tree.runtime.jit import Array, jit_inline, jit_kernel

_WORD_CHARACTER = r"[\pL\pM\pN]"
# Scripts that have no spaces between words. Where a column has them, each of their characters is a word.
UNSPACED_CHARACTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
SEPARATOR, LETTER, UNSPACED = range(3)
_CODE_POINT_COUNT = 0x110000
_SURROGATES = range(0xD800, 0xE000)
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
    def get_type(self, part: Part) -> str:
        return "VARCHAR[]"

    @override
    def compute_arrays(self, arrays: Sequence[pa.Array], parts: Sequence[Part]) -> list[pa.Array]:
        """The regular expression gives the same, but ten times more slowly."""
        texts = pc.utf8_lower(arrays[0].cast(pa.large_string()))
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
    """Ask the regular expression itself, so that the kernel agrees with it."""
    code_points = range(block * _BLOCK_SIZE, (block + 1) * _BLOCK_SIZE)
    characters = [" " if code_point in _SURROGATES else chr(code_point) for code_point in code_points]
    counts = pc.count_substring_regex(pa.array([2 * character for character in characters]), pattern)
    get_character_classes(pattern)[code_points.start : code_points.stop] = counts  # 0, 1 or 2 words are its class


@jit_inline
def _decode_character(text: Array, start: int) -> tuple[int, int]:
    """Return the code point at `start` of valid UTF-8, and its length in bytes."""
    first_byte = np.int64(text[start])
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
            character_class = np.int64(classes[code_point])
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
