"""The bounded sample of a source, against exact counts."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.data.column_types import Column
from duckdb_tree.training.row_sample import RowSample
from tests.support.sql import fetch_nodes
from tests.support.tables import create_mixed_table

COLUMNS = [Column("number", "BIGINT"), Column("text", "VARCHAR", is_categorical=True)]


def fill_sample(numbers, capacity, chunk_size=2048):
    sample = RowSample(COLUMNS, capacity, seed=0)
    rows = pa.StructArray.from_arrays([pa.array(numbers), pa.array(numbers % 7).cast(pa.string())], ["number", "text"])
    for start in range(0, len(rows), chunk_size):
        sample.append_chunk(ArrowChunk(rows[start : start + chunk_size]))
    return sample


def count_numbers(sample):
    return Counter(number for chunk in sample.iter_chunks() for number in chunk.rows.field("number").to_pylist())


@settings(max_examples=15)
@given(exponent=st.floats(1.01, 3), row_count=st.integers(1, 20_000), chunk_size=st.integers(100, 3000))
def test_sample_is_a_subset_that_does_not_depend_on_row_order(exponent, row_count, chunk_size):
    numbers = np.random.default_rng(0).zipf(exponent, row_count)
    counts = count_numbers(fill_sample(numbers, 500))
    assert counts <= Counter(numbers.tolist())
    assert counts.total() == pytest.approx(min(row_count, 500), rel=0.02)
    for ordered_numbers in (np.sort(numbers), np.sort(numbers)[::-1].copy()):
        assert count_numbers(fill_sample(ordered_numbers, 500, chunk_size)) == counts


def test_frequent_rows_keep_their_fraction_among_distinct_ones():
    numbers = np.concatenate([np.full(30_000, -1), np.arange(68_000), np.full(2000, -2)])
    counts = count_numbers(fill_sample(numbers, 1000))
    assert counts.pop(-1) == pytest.approx(300, abs=2)
    assert counts.pop(-2) == pytest.approx(20, abs=2)
    assert set(counts.values()) == {1}
    assert np.mean(list(counts)) == pytest.approx(34_000, rel=0.08)


def test_memory_does_not_grow_with_the_rows():
    numbers = np.arange(200_000)
    initial_bytes = pa.total_allocated_bytes()
    sample = fill_sample(numbers, 1000)
    assert sample.source_row_count == len(numbers)
    assert pa.total_allocated_bytes() - initial_bytes < numbers.nbytes / 10


def test_vectors_and_arrow_arrays_give_the_same_sample(connection, udf_connection):
    models = []
    for each_connection, order in ((connection, "ASC"), (udf_connection, "DESC")):
        create_mixed_table(each_connection, 70_000)
        each_connection.execute(f"CREATE TABLE ordered AS FROM t ORDER BY amount {order}")
        each_connection.execute("CREATE TABLE m AS FROM train_isolation_forest('ordered', trees := 2)")
        models.append(repr(fetch_nodes(each_connection)))
    assert models[0] == models[1]
