"""The columns from which boosting learns scores. Each row has a code, which is the index of its value."""

import functools
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckdb_tree.data.column_types import Column, TypeCategory
from duckdb_tree.features.base import Feature
from duckdb_tree.features.key_statistics import get_key_type
from duckdb_tree.features.lists import EncodedLists, encode_lists
from duckdb_tree.features.vocabulary import UNKNOWN
from duckdb_tree.limits import MAX_LOOKUP_KEYS, MAX_SCORED_DOCUMENT_BYTES, MAX_SCORED_DOCUMENTS
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.column_checks import has_identifier_name
from duckdb_tree.training.derivation.documents import DocumentColumn

MAX_PLAIN_VALUES = 100  # with so few, a tree's own subsets of the values do as well as a score
_MIN_REPEATED_FRACTION = 0.02  # of the rows, whose value must occur in another row
_KEY_NAME = re.compile(r"(?i:(.*[_ ])?(key|code|number|no|nr|hash|sku|zip|zip_?code))|.*[a-z](Key|Code|Number|No)")


@dataclass(frozen=True)
class CodedColumn:
    column: Column  # the input of the learned transform
    values: pa.Array  # the distinct stored values that have a code, ascending
    documents: DocumentColumn | None = None  # None for a key

    def decode_values(self, codes: Array) -> pa.Array:
        """Return the values of `column`, with NULL for UNKNOWN."""
        values = self.values.take(pa.array(codes, mask=codes == UNKNOWN))
        return self.documents.split_texts(values) if self.documents else values

    @functools.cached_property
    def encoded_documents(self) -> tuple[EncodedLists, Array]:
        """Each document's known elements, and the int64 length of its whole list."""
        assert self.documents
        known_counts = []
        indices = []
        lengths = []
        for _, lists in self.documents.iter_lists(self.values):
            encoded = encode_lists(lists, self.documents.vocabulary)
            known_counts.append(np.diff(encoded.offsets))
            indices.append(encoded.indices)
            lengths.append(pc.list_value_length(lists).to_numpy())
        offsets = np.concatenate([[0], *known_counts]).cumsum()
        return EncodedLists(offsets, np.concatenate(indices)), np.concatenate(lengths)


def may_be_key(column: Column) -> bool:
    """Return whether the column's type and name allow it to be a key."""
    if column.type_category is TypeCategory.TEXT or (column.is_integer and column.is_categorical):
        return True
    own_name = str(column.part) if isinstance(column, Feature) else column.name
    return column.is_integer and (
        has_identifier_name(Column(own_name, column.sql_type)) or bool(_KEY_NAME.fullmatch(own_name))
    )


def find_key_column(column: Column, values: pa.Array, row_counts: Array, row_count: int) -> CodedColumn | None:
    """Return None unless the distinct `values` are many, and repeat. Those with a row count of 0 get no code."""
    if np.count_nonzero(row_counts) <= MAX_PLAIN_VALUES:
        return None
    if row_counts[row_counts > 1].sum() < _MIN_REPEATED_FRACTION * row_count:
        return None
    # Values of the same row count are kept or dropped together, which no order of the rows can change.
    min_row_count = 1
    if len(values) > MAX_LOOKUP_KEYS:
        min_row_count = max(np.partition(row_counts, -MAX_LOOKUP_KEYS - 1)[-MAX_LOOKUP_KEYS - 1] + 1, 1)
    keys = values.filter(row_counts >= min_row_count).cast(get_key_type(column), safe=False).unique()
    return CodedColumn(column, keys.sort()) if len(keys) else None


def create_document_codes(documents: DocumentColumn, texts: pa.Array) -> CodedColumn | None:
    """Return None if there is nothing to score, or too much."""
    if not len(documents.elements) or len(texts) > MAX_SCORED_DOCUMENTS:
        return None
    if pc.sum(pc.binary_length(texts)).as_py() > MAX_SCORED_DOCUMENT_BYTES:
        return None
    return CodedColumn(documents.list_column, texts.sort(), documents)
