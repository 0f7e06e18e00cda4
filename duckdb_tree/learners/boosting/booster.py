"""One run of boosting, on one selection of rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from duckdb_tree.learners.boosting.coordinator import (
    RECORDED_NODE_DTYPE,
    RECORDER_DTYPE,
    SAMPLING_DTYPE,
    Coordinator,
    Recorder,
    TreeSettings,
    advance_plan,
    advance_to_row_phase,
    search_nodes,
)
from duckdb_tree.learners.boosting.partition import NO_VALIDATION, BoostingPartition, PartitionAccess, RunSpec
from duckdb_tree.learners.boosting.row_phases import Rows, run_row_phase
from duckdb_tree.learners.boosting.state import NODE_DTYPE, SAMPLE, SEARCH, STATUS_DTYPE, PartSums, Plan
from duckdb_tree.limits import MAX_TREES
from duckdb_tree.runtime import fork_join
from duckdb_tree.runtime.arrays import concatenate_records
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.fork_join import STOPPED, claim_task, complete_task, start_step, wait_for_step
from duckdb_tree.runtime.jit import Array, jit_kernel, to_int64
from duckdb_tree.training.splitting.gradient import GradientScratch, GradientSearch
from duckdb_tree.training.splitting.types import SPLIT_INFO_DTYPE, SplitBatch, count_global_bins

_MAX_COST_PER_CALL = 100_000_000  # a job can only be cancelled between calls of the kernel
_MAX_RECORDED_SIZE = 1 << 22


class RecordedTrees(NamedTuple):
    nodes: Array  # RECORDED_NODE_DTYPE
    splits: Array  # SPLIT_INFO_DTYPE
    left_categories: Array


class Booster:
    def __init__(
        self,
        partitions: PartitionAccess,
        run: RunSpec,
        settings: TreeSettings,
        search: GradientSearch,
        context: ExecutionContext,
    ) -> None:
        self._partitions, self._run, self._context = partitions, run, context
        layout, leaf_count = search.feature_layout, settings.max_leaves
        node_count, bin_count = 2 * leaf_count - 1, count_global_bins(layout)
        category_count = int(layout["category_count"].max(initial=0))
        if isinstance(partitions, BoostingPartition):
            self._rows, self._sums = partitions.create_rows(run)
        else:
            partitions.update_partitions(BoostingPartition.start_run, run)
            self._sums = run.create_sums(1, bin_count, context)

        self._plan = plan = Plan(
            status=np.zeros(1, STATUS_DTYPE),
            nodes=np.zeros(node_count, NODE_DTYPE),
            splits=np.zeros(node_count, SPLIT_INFO_DTYPE),
            left_categories=context.allocate_array(node_count * category_count, np.uint16),
            pending_nodes=np.zeros(run.max_pending_count, np.int64),
            leaf_values=np.zeros((run.output_count, leaf_count)),
        )
        plan.status["phase"], plan.status["min_probability"] = SAMPLE, settings.row_fraction
        plan.splits["category_offset"] = np.arange(node_count) * category_count

        tree_cost = settings.training_count * (10 + 2 * len(layout)) + 2 * node_count * bin_count
        tree_size = 16 * node_count + leaf_count * category_count
        self._trees_per_call = max(1, min(_MAX_COST_PER_CALL // tree_cost, _MAX_RECORDED_SIZE // tree_size))
        self.loss_sums = np.zeros(MAX_TREES + 1)
        recorder = Recorder(
            status=np.zeros(1, RECORDER_DTYPE),
            nodes=np.empty(self._trees_per_call * node_count, RECORDED_NODE_DTYPE),
            splits=np.empty(self._trees_per_call * node_count, SPLIT_INFO_DTYPE),
            left_categories=np.empty(self._trees_per_call * leaf_count * category_count, np.uint16),
            loss_sums=self.loss_sums,
        )
        self._coordinator = Coordinator(
            objective=run.objective,
            settings=settings,
            search=search,
            scratch=GradientScratch.allocate_buffers(len(self._sums.totals), int(layout["bin_count"].max(initial=1))),
            histograms=context.allocate_array((leaf_count, run.plane_count, bin_count), np.int64, random_access=True),
            sampling=np.ones(run.output_count, SAMPLING_DTYPE),
            recorder=recorder,
        )
        self._batches: list[RecordedTrees] = []

    def grow_rounds(self, round_count: int, report_rounds: Callable[[float], Any]) -> None:
        """Continue until there are `round_count` rounds."""
        recorder, final_tree = self._coordinator.recorder, round_count * self._run.output_count
        while (tree_index := self._plan.status["tree_index"].item()) < final_tree:
            recorder.status[0] = min(tree_index + self._trees_per_call, final_tree), 0, 0
            if isinstance(self._partitions, BoostingPartition):
                self._run_threads()
            else:
                self._run_workers()
            tree_count, node_count, category_count = recorder.status.item()
            report_rounds(tree_count / self._run.output_count)
            if self._run.validation_keys == NO_VALIDATION:  # other runs only select the number of rounds
                nodes, splits = (array[:node_count].copy() for array in (recorder.nodes, recorder.splits))
                self._batches.append(RecordedTrees(nodes, splits, recorder.left_categories[:category_count].copy()))

    def collect_trees(self) -> RecordedTrees:
        node_count = category_count = 0
        for batch in self._batches:
            batch.nodes["parent"] += node_count * (batch.nodes["parent"] >= 0)
            batch.splits["category_offset"] += category_count
            node_count, category_count = node_count + len(batch.nodes), category_count + len(batch.left_categories)
        return RecordedTrees(*map(concatenate_records, zip(*self._batches, strict=True)))

    def _run_threads(self) -> None:
        part_count = len(self._sums.totals)
        arguments = self._rows, self._coordinator, self._plan, self._sums, fork_join.create_counters(part_count)
        self._context.parallel_map(lambda part: _grow_trees(*arguments, part), range(part_count), 1e6 * part_count)

    def _run_workers(self) -> None:
        is_running = True
        while is_running:
            self._context.raise_if_cancelled()
            plan = _copy_used_parts(self._plan)
            results = self._partitions.update_partitions(BoostingPartition.run_phase, self._run.run_id, plan)
            for sums, values in zip(self._sums, results.arrays, strict=True):
                sums[0][tuple(map(slice, values.shape))] = values
            is_running = advance_to_row_phase(self._coordinator, self._plan, self._sums)


def _copy_used_parts(plan: Plan) -> Plan:
    """A cluster logs each plan for replay, so it must be a small copy."""
    node_count = 2 * plan.status["split_count"].item() + 1
    batch = SplitBatch(plan.splits[:node_count], plan.splits[:0], plan.left_categories).compact_categories()
    used_parts = plan._replace(
        nodes=plan.nodes[:node_count],
        splits=batch.best_splits,
        left_categories=batch.left_categories,
        leaf_values=plan.leaf_values if plan.status["phase"].item() == SAMPLE else plan.leaf_values[:0],
    )
    return Plan(*map(np.copy, used_parts))


@jit_kernel
def _grow_trees(
    rows: Rows, coordinator: Coordinator, plan: Plan, sums: PartSums, counters: Array, own_part: int
) -> None:
    """Run phases until the recorder's `stop_tree`. A thread prefers its own part, whose rows are in its cache."""
    part_count, step = len(sums.totals), wait_for_step(counters, to_int64(0))
    while step != STOPPED:
        for offset in range(part_count):
            part = (own_part + offset) % part_count
            if not claim_task(counters, step, part):
                continue
            if plan.status[0].phase == SEARCH:
                search_nodes(coordinator, plan, sums, part)
            else:
                run_row_phase(rows, plan, sums, part)
            if complete_task(counters, step, part_count):
                start_step(counters, step + 1 if advance_plan(coordinator, plan, sums) else STOPPED)
        step = wait_for_step(counters, step)
