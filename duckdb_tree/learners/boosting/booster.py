"""Runs the phases of state.py: inside one kernel on this process's threads, or one at a time on a cluster."""

from collections.abc import Callable

import numpy as np

from duckdb_tree.learners.boosting import fork_join
from duckdb_tree.learners.boosting.coordinator import (
    SAMPLING_DTYPE,
    Coordinator,
    TreeSettings,
    advance_to_row_phase,
    advance_tree,
    search_nodes,
)
from duckdb_tree.learners.boosting.fork_join import STOPPED, claim_task, complete_task, start_step, wait_for_step
from duckdb_tree.learners.boosting.leaf_values import LeafSolver
from duckdb_tree.learners.boosting.recorder import RecordedTrees, Recorder, concatenate_batches
from duckdb_tree.learners.boosting.row_phases import run_row_phase
from duckdb_tree.learners.boosting.row_state import BoostingRowState
from duckdb_tree.learners.boosting.run_setup import RunSpec
from duckdb_tree.learners.boosting.shard import BoostingShard, Shards
from duckdb_tree.learners.boosting.split_search import GradientScratch, GradientSearch
from duckdb_tree.learners.boosting.state import NODE_DTYPE, SAMPLE, SEARCH, STATUS_DTYPE, BlockSums, TreeState
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array, jit_kernel, to_int64
from duckdb_tree.training.splitting.types import SPLIT_INFO_DTYPE, SplitBatch, count_global_bins

_MAX_COST_PER_CALL = 100_000_000  # a job can only be cancelled between calls of the kernel
_MAX_RECORDED_SIZE = 1 << 22


class Booster:
    def __init__(
        self,
        shards: Shards,
        spec: RunSpec,
        settings: TreeSettings,
        search: GradientSearch,
        solver: LeafSolver,
        context: ExecutionContext,
    ) -> None:
        self._shards = shards
        self._spec = spec
        self._context = context
        self._batches: list[RecordedTrees] = []
        layout = search.feature_layout
        leaf_count = settings.max_leaves
        node_count = 2 * leaf_count - 1
        bin_count = count_global_bins(layout)
        category_count = int(layout["category_count"].max(initial=0))

        shards.update_shards(BoostingShard.start_run, spec)
        self._rows: BoostingRowState | None = None  # on a cluster, the workers have them
        if isinstance(shards, BoostingShard):
            self._rows, self._sums = shards.get_run_state(spec.slot)
        else:
            self._sums = spec.allocate_sums(1, bin_count, context)

        self._tree = TreeState(
            status=np.zeros(1, STATUS_DTYPE),
            nodes=np.zeros(node_count, NODE_DTYPE),
            splits=np.zeros(node_count, SPLIT_INFO_DTYPE),
            left_categories=context.allocate_array(node_count * category_count, np.uint16),
            pending_nodes=np.zeros(spec.max_pending_count, np.int64),
            leaf_values=np.zeros((spec.output_count, leaf_count)),
        )
        self._tree.status["phase"] = SAMPLE
        self._tree.status["min_probability"] = settings.row_fraction
        self._tree.splits["category_offset"] = np.arange(node_count) * category_count

        tree_cost = settings.training_count * (10 + 2 * len(layout)) + 2 * node_count * bin_count
        tree_size = 16 * node_count + leaf_count * category_count
        self._batch_size = max(1, min(_MAX_COST_PER_CALL // tree_cost, _MAX_RECORDED_SIZE // tree_size))
        self._coordinator = Coordinator(
            settings=settings,
            scales=spec.scales,
            search=search,
            scratch=GradientScratch.allocate_buffers(len(self._sums.totals), int(layout["bin_count"].max(initial=1))),
            histograms=context.allocate_array((leaf_count, spec.word_count, bin_count), np.int64, random_access=True),
            sampling=np.ones(spec.output_count, SAMPLING_DTYPE),
            solver=solver,
            recorder=Recorder.allocate_buffers(
                self._batch_size * node_count, self._batch_size * leaf_count * category_count
            ),
        )

    @property
    def round_count(self) -> int:
        return self._tree.status["tree_index"].item() // self._spec.output_count

    @property
    def loss_sums(self) -> Array:
        """float64 (round_count + 1,): the scaled validation loss after each number of rounds."""
        return self._coordinator.recorder.loss_sums[: self.round_count + 1]

    def grow_rounds(self, round_count: int, report_rounds: Callable[[float], None]) -> None:
        """Continue until there are `round_count` rounds. `report_rounds` takes the rounds that each batch adds."""
        recorder = self._coordinator.recorder
        tree_count = round_count * self._spec.output_count
        for first_tree in range(self._tree.status["tree_index"].item(), tree_count, self._batch_size):
            stop_tree = min(first_tree + self._batch_size, tree_count)
            recorder.start_batch(stop_tree)
            if self._rows is None:
                self._run_workers()
            else:
                self._run_threads(self._rows)
            self._batches.append(recorder.copy_batch())
            report_rounds((stop_tree - first_tree) / self._spec.output_count)

    def collect_trees(self) -> RecordedTrees:
        return concatenate_batches(self._batches)

    def _run_threads(self, rows: BoostingRowState) -> None:
        block_count = len(self._sums.totals)
        counters = fork_join.create_counters(block_count)

        def run_thread(thread_index: int) -> None:
            _grow_trees(rows, self._coordinator, self._tree, self._sums, counters, thread_index)

        self._context.parallel_map(run_thread, range(block_count), 1e6 * block_count)

    def _run_workers(self) -> None:
        is_running = True
        while is_running:
            self._context.raise_if_cancelled()
            tree = _copy_used_entries(self._tree)
            results = self._shards.update_shards(BoostingShard.run_phase, self._spec.slot, tree)
            for sums, values in zip(self._sums, results.arrays, strict=True):
                used_corner = tuple(map(slice, values.shape))
                sums[0][used_corner] = values
            is_running = advance_to_row_phase(self._coordinator, self._tree, self._sums)


def _copy_used_entries(tree: TreeState) -> TreeState:
    """A cluster logs each state for replay, so it must be a small copy."""
    node_count = 2 * tree.status["split_count"].item() + 1
    batch = SplitBatch(tree.splits[:node_count], tree.splits[:0], tree.left_categories).compact_categories()
    used_entries = tree._replace(
        nodes=tree.nodes[:node_count],
        splits=batch.best_splits,
        left_categories=batch.left_categories,
        leaf_values=tree.leaf_values if tree.status["phase"].item() == SAMPLE else tree.leaf_values[:, :0],
    )
    return TreeState(*map(np.copy, used_entries))


@jit_kernel
def _grow_trees(
    rows: BoostingRowState,
    coordinator: Coordinator,
    tree: TreeState,
    sums: BlockSums,
    counters: Array,
    thread_index: int,
) -> None:
    """Run phases until the recorder's `stop_tree`. A thread starts with the block whose rows are in its cache."""
    block_count = len(sums.totals)
    step = wait_for_step(counters, to_int64(0))
    while step != STOPPED:
        for offset in range(block_count):
            block = (thread_index + offset) % block_count
            if not claim_task(counters, step, block):
                continue
            if tree.status[0].phase == SEARCH:
                search_nodes(coordinator, tree, sums, block)
            else:
                run_row_phase(rows, tree, sums, block)
            if complete_task(counters, step, block_count):
                is_running = advance_tree(coordinator, tree, sums)
                start_step(counters, step + 1 if is_running else STOPPED)
        step = wait_for_step(counters, step)
