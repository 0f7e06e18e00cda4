"""Features that tell whether a document contains one of the most frequent elements.

They are chosen without the target, so that validation rows have no part in the choice.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_store import ColumnStore
from duckdb_tree.features.lists import ListElements, encode_lists
from duckdb_tree.features.vocabulary import Vocabulary
from duckdb_tree.limits import MIN_ELEMENT_ROWS
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array, jit_kernel
from duckdb_tree.training.binning.feature_binning import FeatureBinning
from duckdb_tree.training.binning.partitioned_store import PartitionedColumnStore
from duckdb_tree.training.derivation.documents import DocumentColumn

_MISSING_BIN = 2  # after false and true


@dataclass(frozen=True)
class Indicators:
    """Those of one document column."""

    documents: DocumentColumn
    elements: pa.Array
    binnings: list[FeatureBinning]

    def bin_rows(self, rows: PartitionedColumnStore, column_index: int, out: Array, context: ExecutionContext) -> None:
        """Fill `out`, which is (len(binnings), row_count) bin indices."""
        vocabulary = Vocabulary(self.elements)

        def bin_store(store: ColumnStore, first_row: int) -> None:
            texts = store.get_categories(column_index)
            bitmaps = context.allocate_array((len(texts), -(-len(self.elements) // 8)), np.uint8, random_access=True)
            for batch, lists in self.documents.iter_lists(texts):
                context.raise_if_cancelled()
                _set_bits(*encode_lists(lists, vocabulary), bitmaps[batch])
            for text_indices in store.iter_batches(column_index):
                _gather_bits(bitmaps, text_indices, first_row, out)
                first_row += len(text_indices)

        context.parallel_map(lambda item: bin_store(*item), rows.list_stores(), out.size)


def select_indicators(
    documents_by_index: Mapping[int, DocumentColumn], missing_counts: Array, row_count: int, max_count: int
) -> dict[int, Indicators]:
    """Divide `max_count` indicators among the columns. `missing_counts` has an entry for each index.

    An element ranks by the rows on its rarer side. That is discounted by its rank in its column, or the common words of
    one long text would take the whole budget.
    """
    candidates = []
    for index, documents in documents_by_index.items():
        minority_counts = np.minimum(documents.row_counts, row_count - missing_counts[index] - documents.row_counts)
        ranked = np.argsort(-minority_counts, kind="stable")[:max_count].tolist()
        for rank, element in enumerate(ranked):
            if minority_counts[element] >= MIN_ELEMENT_ROWS:
                candidates.append((-(minority_counts[element] ** 0.5) / (rank + 1), index, element))
    elements_by_index: dict[int, list[int]] = {}
    for _, index, element in sorted(candidates)[:max_count]:
        elements_by_index.setdefault(index, []).append(element)
    return {
        index: _create_indicators(documents_by_index[index], elements, missing_counts.item(index), row_count)
        for index, elements in sorted(elements_by_index.items())
    }


def _create_indicators(documents: DocumentColumn, indices: list[int], missing_count: int, row_count: int) -> Indicators:
    transform = ListElements((documents.list_column,))
    elements = documents.elements.take(indices)
    binnings = [
        FeatureBinning(
            column=transform.create_feature(element),
            has_nan=False,
            row_counts=np.array([row_count - missing_count - true_count, true_count]),
            missing_count=missing_count,
            categories=["false", "true"],
        )
        for element, true_count in zip(elements.to_pylist(), documents.row_counts[indices].tolist(), strict=True)
    ]
    return Indicators(documents, elements, binnings)


@jit_kernel
def _set_bits(offsets: Array, indices: Array, bitmaps: Array) -> None:
    for text in range(len(bitmaps)):
        for byte in range(bitmaps.shape[1]):
            bitmaps[text, byte] = 0
        for index in indices[offsets[text] : offsets[text + 1]]:
            bitmaps[text, index >> 3] |= 1 << (index & 7)


@jit_kernel
def _gather_bits(bitmaps: Array, text_indices: Array, first_row: int, out: Array) -> None:
    for index in range(len(out)):
        bins = out[index, first_row:]
        for row in range(len(text_indices)):
            if np.isnan(text_indices[row]):
                bins[row] = _MISSING_BIN
            else:
                bins[row] = bitmaps[int(text_indices[row]), index >> 3] >> (index & 7) & 1
