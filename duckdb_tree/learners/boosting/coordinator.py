"""The decisions between the row phases: sampling rates, splits and leaf values. See state.py."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.boosting.error_buckets import estimate_quantile
from duckdb_tree.learners.boosting.state import (
    LEAF_BUCKETS,
    LEAF_CURVATURE,
    LEAF_RESIDUAL,
    LEAF_ROW_COUNT,
    LEAF_WEIGHT,
    LEAVES,
    LOSS_HIGH,
    LOSS_HIGH_SCALE,
    LOSS_LOW,
    LOSS_LOW_SCALE,
    ROOT,
    SAMPLE,
    SAMPLE_COUNT,
    SAMPLE_HESSIAN,
    SAMPLE_RESIDUAL,
    SEARCH,
    SPLIT,
    SQUARED_RESIDUAL,
    Objective,
    PartSums,
    Plan,
    get_packing,
    set_packing,
)
from duckdb_tree.model.tree import LEAF, THRESHOLD
from duckdb_tree.runtime.hashing import combine_hash
from duckdb_tree.runtime.jit import Array, Record, jit_inline, jit_internal, jit_kernel, to_int64
from duckdb_tree.training.histogram.packed import choose_packing
from duckdb_tree.training.objective.losses import QUANTILE, compute_step
from duckdb_tree.training.splitting.gradient import (
    GradientScratch,
    GradientSearch,
    find_gradient_split,
    get_part_scratch,
)
from duckdb_tree.training.splitting.monotone import get_direction, split_bounds
from duckdb_tree.training.splitting.types import Constraint

# `parent` is an index among the recorded nodes. The other fields are set for leaves only.
RECORDED_NODE_DTYPE = np.dtype([("parent", np.int64), ("row_count", np.int64), ("weight", np.int64), ("value", float)])
RECORDER_DTYPE = np.dtype([(name, np.int64) for name in ("stop_tree", "node_count", "category_count")])
# Each output's estimated sums over all rows, and a factor that compensates for clipped probabilities.
SAMPLING_DTYPE = np.dtype([(name, np.float64) for name in ("residual_sum", "hessian_sum", "correction")])
_HESSIAN_FRACTION = 0.25  # of the sampling probabilities
_MIN_RELATIVE_PROBABILITY = 1 / 16


class TreeSettings(NamedTuple):
    learning_rate: float
    max_step: float  # of a leaf, before the learning rate
    max_depth: int
    max_leaves: int
    is_best_first: bool
    row_fraction: float
    training_count: int


class Recorder(NamedTuple):
    """Receives the trees before the tree `stop_tree`."""

    status: Array  # RECORDER_DTYPE (1,)
    nodes: Array  # RECORDED_NODE_DTYPE
    splits: Array
    left_categories: Array
    loss_sums: Array  # float64: the scaled validation loss after each number of rounds


class Coordinator(NamedTuple):
    objective: Objective
    settings: TreeSettings
    search: GradientSearch
    scratch: GradientScratch
    histograms: Array  # int64 (max_leaves, plane, global bin)
    sampling: Array  # SAMPLING_DTYPE (output_count,)
    recorder: Recorder


@jit_kernel
def advance_to_row_phase(coordinator: Coordinator, plan: Plan, sums: PartSums) -> bool:
    """As `advance_plan`, including any search."""
    while advance_plan(coordinator, plan, sums):
        if plan.status[0].phase != SEARCH:
            return True
        search_nodes(coordinator, plan, sums, to_int64(0))
    return False


@jit_internal
def advance_plan(coordinator: Coordinator, plan: Plan, sums: PartSums) -> bool:
    """Take the results of the current phase and prepare the next one. Return False if it starts `stop_tree`."""
    status = plan.status[0]
    if status.phase == SAMPLE:
        _start_tree(coordinator, plan, sums.totals)
        return status.tree_index != coordinator.recorder.status[0].stop_tree
    if status.phase == ROOT:
        hessian_sum = _add_parts(sums.totals, SAMPLE_HESSIAN) / coordinator.objective.sum_scale * status.hessian_scale
        status.phase, status.dispersion = SEARCH, _add_parts(sums.totals, SQUARED_RESIDUAL) / hessian_sum
    elif status.phase == SPLIT:
        status.phase = SEARCH
    elif status.phase == SEARCH:
        _choose_splits(coordinator, plan, sums.histograms.shape[1])
    else:
        _compute_leaf_values(coordinator, plan, sums.leaf_sums)
        _record_tree(coordinator.recorder, plan, sums.leaf_sums[0])
        status.phase, status.tree_index = SAMPLE, status.tree_index + 1
        _set_sampling_factors(coordinator, status)
    return True


@jit_internal
def search_nodes(coordinator: Coordinator, plan: Plan, sums: PartSums, part: int) -> None:
    """Complete the histograms of one part's share of the pending nodes and their siblings, and search them."""
    status, scratch, packing = plan.status[0], get_part_scratch(coordinator.scratch, part), get_packing(plan)
    for index in range(part, status.pending_count, len(sums.totals)):
        smaller = plan.pending_nodes[index]
        larger = ((smaller - 1) ^ 1) + 1 if smaller else 0
        for plane in range(status.plane_count):
            built = coordinator.histograms[plan.nodes[smaller].histogram_index, plane]
            derived = coordinator.histograms[plan.nodes[larger].histogram_index, plane]  # still the parent's
            for source_part in range(len(sums.totals)):
                words = sums.histograms[source_part, index, plane]
                for bin_index in range(len(built)):
                    built[bin_index] = words[bin_index] + (built[bin_index] if source_part else 0)
            for bin_index in range(len(built) if smaller else 0):
                derived[bin_index] -= built[bin_index]
        for node_index in range(min(smaller, larger), max(smaller, larger) + 1):
            node, split = plan.nodes[node_index], plan.splits[node_index]
            if not node.is_splittable:
                continue
            search, histogram = coordinator.search, coordinator.histograms[node.histogram_index]
            find_gradient_split(
                search, packing, status.dispersion, histogram, node, scratch, split, plan.left_categories
            )


@jit_inline
def _add_parts(totals: Array, column: int) -> int:
    total = 0
    for part in range(len(totals)):
        total += totals[part, column]
    return total


@jit_inline
def _start_tree(coordinator: Coordinator, plan: Plan, totals: Array) -> None:
    status, settings, sum_scale = plan.status[0], coordinator.settings, coordinator.objective.sum_scale
    round_index, output = divmod(status.tree_index, len(coordinator.sampling))
    if output == 0:
        loss_sum = _add_parts(totals, LOSS_HIGH) + _add_parts(totals, LOSS_LOW) / LOSS_LOW_SCALE
        coordinator.recorder.loss_sums[round_index] = loss_sum / LOSS_HIGH_SCALE
    sample_count, sampling = _add_parts(totals, SAMPLE_COUNT), coordinator.sampling[output]
    sampling.residual_sum = max(_add_parts(totals, SAMPLE_RESIDUAL), 1) / sum_scale
    sampling.hessian_sum = max(_add_parts(totals, SAMPLE_HESSIAN), 1) / sum_scale
    correction = sampling.correction * settings.row_fraction * settings.training_count / max(sample_count, 1)
    sampling.correction = min(max(correction, 0.5), 1024.0)
    set_packing(plan, choose_packing(sample_count, sampling.residual_sum, sampling.hessian_sum))
    status.phase, status.split_count = ROOT, 0
    status.pending_count, plan.pending_nodes[0] = 1, 0
    root = plan.nodes[0]
    root.depth = root.leaf = root.histogram_index = 0
    root.parent, root.sample_count = -1, sample_count
    root.lower, root.upper = -np.inf, np.inf
    root.seed = combine_hash(~coordinator.objective.seed, status.tree_index)
    _open_node(coordinator, root, plan.splits[0], settings.max_leaves > 1)
    if not root.is_splittable:
        status.phase = LEAVES


@jit_inline
def _set_sampling_factors(coordinator: Coordinator, status: Record) -> None:
    """The factors follow from the previous round. The first round keeps its uniform sampling."""
    settings, output_count = coordinator.settings, len(coordinator.sampling)
    if settings.row_fraction < 1 and status.tree_index >= output_count:
        sampling = coordinator.sampling[status.tree_index % output_count]
        sample_size = sampling.correction * settings.row_fraction * settings.training_count
        status.residual_factor = (1 - _HESSIAN_FRACTION) * sample_size / sampling.residual_sum
        status.hessian_factor = _HESSIAN_FRACTION * sample_size / sampling.hessian_sum
        status.min_probability = _MIN_RELATIVE_PROBABILITY * settings.row_fraction


@jit_inline
def _open_node(coordinator: Coordinator, node: Record, split: Record, may_add_leaf: bool) -> None:
    has_rows = node.sample_count >= 2 * coordinator.search.parameters.min_leaf_rows
    node.is_splittable = may_add_leaf and has_rows and node.depth < coordinator.settings.max_depth
    node.is_split, split.kind = False, LEAF


@jit_inline
def _choose_splits(coordinator: Coordinator, plan: Plan, max_pending_count: int) -> None:
    """Apply the splits that were found, in breadth-first order or by gain, until histograms are needed."""
    status, settings, nodes, splits = plan.status[0], coordinator.settings, plan.nodes, plan.splits
    status.pending_count = first_candidate = 0
    while status.pending_count < max_pending_count and status.split_count + 1 < settings.max_leaves:
        best = -1
        for index in range(first_candidate, 2 * status.split_count + 1):
            if splits[index].kind != LEAF and not nodes[index].is_split:
                best = index if best < 0 or splits[index].gain > splits[best].gain else best
                if not settings.is_best_first:
                    first_candidate = index
                    break
        if best < 0:
            break
        parent, left = nodes[best], 2 * status.split_count + 1
        parent.is_split, status.split_count = True, status.split_count + 1
        smaller = left + (2 * parent.left_sample_count > parent.sample_count)
        for side in range(2):
            child = nodes[left + side]
            child.parent, child.depth, child.seed = best, parent.depth + 1, combine_hash(parent.seed, side)
            child.lower, child.upper = _bound_child(coordinator, parent, splits[best], side)
            child.leaf = parent.leaf if side else status.split_count
            child.histogram_index = status.split_count if left + side == smaller else parent.histogram_index
            child.sample_count = parent.sample_count - parent.left_sample_count if side else parent.left_sample_count
            _open_node(coordinator, child, splits[left + side], status.split_count + 1 < settings.max_leaves)
        if nodes[left].is_splittable or nodes[left + 1].is_splittable:
            plan.pending_nodes[status.pending_count] = smaller
            status.pending_count += 1
    status.phase = SPLIT if status.pending_count else LEAVES


@jit_inline
def _bound_child(coordinator: Coordinator, parent: Record, split: Record, side: int) -> tuple[float, float]:
    direction = get_direction(coordinator.search.directions, split.feature) * (split.kind == THRESHOLD)
    return split_bounds(Constraint(direction, parent.lower, parent.upper), parent.left_value, parent.right_value, side)


@jit_inline
def _clip_to_monotone(coordinator: Coordinator, plan: Plan, leaf_sums: Array, values: Array) -> None:
    """Derive the bounds again from the leaves' final values, which differ from those on the sample, and apply them."""
    nodes, node_count = plan.nodes, 2 * plan.status[0].split_count + 1
    for node in nodes[:node_count]:
        node.value, node.weight = values[node.leaf], leaf_sums[node.leaf, LEAF_CURVATURE] + 1.0
    for index in range(node_count - 2, 0, -2):
        parent, left, right = nodes[nodes[index].parent], nodes[index], nodes[index + 1]
        parent.weight = left.weight + right.weight
        parent.value = (left.weight * left.value + right.weight * right.value) / parent.weight
    for index in range(1, node_count, 2):
        parent = nodes[nodes[index].parent]
        parent.left_value = min(max(nodes[index].value, parent.lower), parent.upper)
        parent.right_value = min(max(nodes[index + 1].value, parent.lower), parent.upper)
        for side in range(2):
            child = nodes[index + side]
            child.lower, child.upper = _bound_child(coordinator, parent, plan.splits[child.parent], side)
            if not child.is_split:
                values[child.leaf] = min(max(child.value, child.lower), child.upper)


@jit_inline
def _compute_leaf_values(coordinator: Coordinator, plan: Plan, leaf_sums: Array) -> None:
    """Take a step on all training rows, whether sampled or not. Leaves the totals in `leaf_sums[0]`."""
    status, settings = plan.status[0], coordinator.settings
    loss, sum_scale = coordinator.objective.loss, coordinator.objective.sum_scale
    values = plan.leaf_values[status.tree_index % len(plan.leaf_values)]
    for leaf in range(status.split_count + 1):
        sums = leaf_sums[0, leaf]
        for part in range(1, len(leaf_sums)):
            for column in range(len(sums)):
                sums[column] += leaf_sums[part, leaf, column]
        sums[LEAF_WEIGHT] = sums[LEAF_WEIGHT] or sums[LEAF_ROW_COUNT]
        residual, curvature = float(sums[LEAF_RESIDUAL]), float(sums[LEAF_CURVATURE])
        if loss.kind == QUANTILE:
            residual = curvature * estimate_quantile(sums[LEAF_BUCKETS:], loss.parameter * sums[LEAF_WEIGHT])
        step = compute_step(loss, residual, curvature, max(coordinator.search.l2_regularization * sum_scale, 1.0))
        values[leaf] = settings.learning_rate * min(max(step, -settings.max_step), settings.max_step)
    if len(coordinator.search.directions):
        _clip_to_monotone(coordinator, plan, leaf_sums[0], values)


@jit_inline
def _record_tree(recorder: Recorder, plan: Plan, leaf_sums: Array) -> None:
    status, counts = plan.status[0], recorder.status[0]
    first_node, values = counts.node_count, plan.leaf_values[status.tree_index % len(plan.leaf_values)]
    for index in range(2 * status.split_count + 1):
        node, recorded = plan.nodes[index], recorder.nodes[counts.node_count]
        recorded.parent, recorded.value = first_node + node.parent if index else -1, values[node.leaf]
        recorded.row_count, recorded.weight = leaf_sums[node.leaf, LEAF_ROW_COUNT], leaf_sums[node.leaf, LEAF_WEIGHT]
        recorder.splits[counts.node_count] = plan.splits[index]
        split = recorder.splits[counts.node_count]
        counts.node_count += 1
        if not node.is_split:
            split.kind, split.category_count = LEAF, 0
        first_category, split.category_offset = split.category_offset, counts.category_count
        for bin_index in plan.left_categories[first_category : first_category + split.category_count]:
            recorder.left_categories[counts.category_count] = bin_index
            counts.category_count += 1
