"""The segments and statistics of stored columns."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.data.column_types import Column
from duckdb_tree.options import Options
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.training.dataset import DatasetBuilder


@given(
    base=st.sampled_from([0, -1, -3, -254, 7, -(2**31), 2**31 - 256, 2**53 - 100, -(2**63)]),
    offsets=st.lists(st.integers(0, 4) | st.integers(253, 255), min_size=1, max_size=70),
)
def test_integers_have_the_values_and_statistics_of_their_doubles(base, offsets):
    integers = np.array(offsets, np.int32 if abs(base) <= 2**31 else np.int64) + base
    builder = DatasetBuilder([Column("value", "BIGINT")], None, Options(), ExecutionContext())
    builder.append_chunk(ArrowChunk.from_column(pa.array(integers)))
    store, expected = builder.get_store(), integers.astype(float)
    np.testing.assert_array_equal(store.read_values(0), expected)
    min_magnitude = np.abs(expected[expected != 0]).min(initial=np.inf)
    assert store.get_column_statistics().item() == (expected.min(), expected.max(), min_magnitude, 0, 0, 0)
