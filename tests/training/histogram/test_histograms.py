import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.training.histogram import builder
from duckdb_tree.training.histogram.bitmaps import BitmapIndex
from duckdb_tree.training.histogram.bundles import Bundles
from duckdb_tree.training.histogram.row_major import RowMajorBins
from duckdb_tree.training.histogram.stripes import HISTOGRAM_TASK_DTYPE, allocate_stripes, run_histogram_tasks
from duckdb_tree.training.objective.target import RowStatistics
from duckdb_tree.training.splitting.types import FEATURE_LAYOUT_DTYPE
from tests.support.sql import train_unpruned_tree
from tests.support.tables import format_uniform_sql


@given(
    row_count=st.sampled_from([1, 63, 64, 65, 16_384, 70_001]),
    bin_counts=st.lists(st.integers(1, 17) | st.sampled_from([2, 256]), min_size=1, max_size=10),
    class_count=st.integers(1, 20),
    node_count=st.integers(1, 3),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    thread_count=st.sampled_from([1, 3]),
)
def test_bitmaps_and_row_scans_match_numpy(row_count, bin_counts, class_count, node_count, dtype, thread_count):
    generator, context = np.random.default_rng(row_count), ExecutionContext(thread_count)
    padded_row_count = -(-row_count // 64) * 64
    binned = np.array([generator.integers(bin_count, size=padded_row_count) for bin_count in bin_counts], dtype)
    labels = generator.integers(class_count, size=padded_row_count).astype(dtype)
    node_by_row = generator.integers(node_count, size=row_count)
    layout = np.zeros(len(bin_counts), FEATURE_LAYOUT_DTYPE)
    layout["bin_count"], layout["bin_offset"] = bin_counts, np.cumsum(bin_counts) - bin_counts

    expected = np.zeros((node_count, class_count, sum(bin_counts)), np.int64)
    for bins, bin_offset in zip(binned, layout["bin_offset"], strict=True):
        np.add.at(expected, (node_by_row, labels[:row_count], bin_offset + bins[:row_count]), 1)
    class_counts = expected[:, :, : bin_counts[0]].sum(axis=2)
    node_sums = np.column_stack([class_counts, class_counts.sum(axis=1)])
    partition, stops = node_by_row.argsort(kind="stable").astype(np.uint32), node_sums[:, -1].cumsum()
    starts, features, nodes = stops - node_sums[:, -1], np.arange(len(bin_counts)), np.arange(node_count)

    from_bitmaps, from_rows = np.full_like(expected, -1), np.full_like(expected, -1)
    bitmaps = BitmapIndex(binned, labels, class_count, features, layout, context)
    bitmaps.fill_histograms(partition, starts, node_sums, from_bitmaps, nodes)
    statistics = RowStatistics(labels, np.empty((row_count, 0), np.int64), np.empty(0))
    bundles = Bundles.from_layout(layout, row_count)
    row_major = RowMajorBins.from_bundles(binned, statistics, bundles, context)
    tasks = np.array([(starts[node], stops[node], node, 0) for node in nodes], HISTOGRAM_TASK_DTYPE)
    run_histogram_tasks(row_major, bundles, partition, tasks, allocate_stripes(row_major, class_count), from_rows)
    np.testing.assert_array_equal(from_bitmaps, expected)
    np.testing.assert_array_equal(from_rows, expected)


def test_training_uses_bitmaps_and_grows_the_same_tree_as_row_scans(connection, monkeypatch):
    flags = ", ".join(f"{format_uniform_sql(seed)} < 0.5 AS f{seed}" for seed in range(100))
    features = f"SELECT {flags}, {format_uniform_sql(100)} AS x FROM range(40_000) AS numbers(i)"
    connection.execute(f"CREATE TABLE t AS SELECT *, f0::INT + (f1 AND f2)::INT + x > 1.2 AS y FROM ({features})")
    node_starts, fill_histograms = [], BitmapIndex.fill_histograms

    def record_nodes(self, partition, starts, *arguments):
        node_starts.extend(starts)
        fill_histograms(self, partition, starts, *arguments)

    monkeypatch.setattr(BitmapIndex, "fill_histograms", record_nodes)
    tree_from_bitmaps = train_unpruned_tree(connection, "algorithm := 'bitmap', max_depth := 8")
    assert len(node_starts) > 1
    monkeypatch.setattr(builder, "count_bitmap_columns", lambda *_: 0)
    assert train_unpruned_tree(connection, "algorithm := 'bitmap', max_depth := 8") == tree_from_bitmaps
