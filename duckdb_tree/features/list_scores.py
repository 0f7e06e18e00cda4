"""A linear model of the target on the distinct words of a text, or the distinct elements of a list."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, override

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.column_types import Column
from duckdb_tree.features.base import Feature, LearnedTransform, Lookup, Part
from duckdb_tree.features.lists import EncodedLists, encode_lists
from duckdb_tree.features.vocabulary import Vocabulary
from duckdb_tree.features.words import Words
from duckdb_tree.runtime.jit import Array, jit_kernel

COUNT = "count"  # the part that is the length of the list; the others are indices of scores


@dataclass(frozen=True, eq=False)
class ListScores(LearnedTransform):
    """A score is the sum of the known elements' weights, over the square root of their number. NULL gives NULL.

    The weights are multiples of one power of two, so their sum is exact in any order.
    """

    elements: pa.Array  # string (element_count,)
    row_counts: Array  # int64 (element_count,)
    weights: Array  # float64 (element_count, score_count)

    lookup_field_names = ("elements", "row_counts", "weights")

    @override
    def format_name(self, part: Part) -> str:
        lists = self.inputs[0]
        is_text = isinstance(lists, Feature) and isinstance(lists.transform, Words)
        prefix = "word" if is_text else "element"
        argument = lists.transform.format_input() if isinstance(lists, Feature) and is_text else self.format_input()
        if part == COUNT:
            return f"{prefix}_count({argument})"
        return self.format_score_name(f"{prefix}_score", [argument], int(part))

    @override
    def get_type(self, part: Part) -> str:
        return "BIGINT" if part == COUNT else "DOUBLE"

    @override
    def compute_arrays(self, arrays: Sequence[pa.Array], parts: Sequence[Part]) -> list[pa.Array]:
        lists = arrays[0]
        scores = compute_scores(encode_lists(lists, self._vocabulary), self.weights)
        is_null = lists.is_null().to_numpy(zero_copy_only=False)
        lengths = pc.list_value_length(lists).cast(pa.int64())
        return [lengths if part == COUNT else pa.array(scores[:, int(part)], mask=is_null) for part in parts]

    @override
    def export_lookup(self) -> Lookup:
        return Lookup((self.elements.cast(pa.string()),), self.row_counts, self.weights.T)

    @classmethod
    @override
    def import_lookup(cls, lookup: Lookup, inputs: tuple[Column, ...]) -> dict[str, Any]:
        elements = lookup.keys[0].cast(pa.large_string())
        if len(elements.unique()) < len(elements):
            raise ValueError("the elements are not distinct")
        return {"elements": elements, "row_counts": lookup.row_counts, "weights": lookup.scores.T.copy()}

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.elements)


def compute_scores(lists: EncodedLists, weights: Array) -> Array:
    """Return float64 (list_count, score_count), from C-contiguous (element_count, score_count) `weights`."""
    scores = np.zeros((len(lists.offsets) - 1, weights.shape[1]))
    _accumulate_scores(lists, weights, scores)
    return scores


@jit_kernel
def _accumulate_scores(lists: EncodedLists, weights: Array, out: Array) -> None:
    for list_index in range(len(out)):
        indices = lists.indices[lists.offsets[list_index] : lists.offsets[list_index + 1]]
        scores = out[list_index]
        for index in indices:
            element_weights = weights[index]
            for score_index in range(len(scores)):
                scores[score_index] += element_weights[score_index]
        divisor = np.sqrt(max(len(indices), 1))
        for score_index in range(len(scores)):
            scores[score_index] /= divisor
