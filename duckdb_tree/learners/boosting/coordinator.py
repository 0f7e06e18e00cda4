"""The decisions between the row phases: sampling rates, splits and leaf values. `advance_tree` is the boosting loop."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.boosting.leaf_values import LeafSolver, compute_leaf_values, get_child_bounds
from duckdb_tree.learners.boosting.packed_histogram import choose_packing
from duckdb_tree.learners.boosting.recorder import Recorder, record_tree
from duckdb_tree.learners.boosting.split_search import (
    GradientScratch,
    GradientSearch,
    find_gradient_split,
    get_thread_scratch,
)
from duckdb_tree.learners.boosting.state import (
    LEAVES,
    LOSS_HIGH,
    LOSS_LOW,
    MAX_ROW_LOSS,
    ROOT,
    SAMPLE,
    SAMPLE_COUNT,
    SAMPLE_HESSIAN,
    SAMPLE_RESIDUAL,
    SEARCH,
    SPLIT,
    SQUARED_RESIDUAL,
    BlockSums,
    SumScales,
    TreeState,
    count_nodes,
    get_left_child,
    get_output_index,
    get_packing,
    get_sibling_index,
    set_packing,
)
from duckdb_tree.model.tree import LEAF
from duckdb_tree.runtime.hashing import combine_hash
from duckdb_tree.runtime.jit import Array, jit_inline, jit_internal, jit_kernel, to_int64

# Each output's estimated sums over all rows, and a factor that compensates for probabilities that are clipped at 1.
SAMPLING_DTYPE = np.dtype([(name, np.float64) for name in ("residual_sum", "hessian_sum", "correction")])
_MIN_CORRECTION = 0.5
_MAX_CORRECTION = 1024.0
_HESSIAN_FRACTION = 0.25  # of the sampling probabilities
_MIN_RELATIVE_PROBABILITY = 1 / 16


class TreeSettings(NamedTuple):
    max_depth: int
    max_leaves: int
    is_best_first: bool
    row_fraction: float
    training_count: int
    seed: int


class Coordinator(NamedTuple):
    settings: TreeSettings
    scales: SumScales
    search: GradientSearch
    scratch: GradientScratch
    histograms: Array  # int64 (max_leaves, packed word, global bin)
    sampling: Array  # SAMPLING_DTYPE (output_count,)
    solver: LeafSolver
    recorder: Recorder


@jit_internal
def advance_tree(coordinator: Coordinator, tree: TreeState, sums: BlockSums) -> bool:
    """Take the results of the current phase, and set the next. Return False once the recorder has its last tree."""
    status = tree.status[0]
    if status.phase == SAMPLE:
        if get_output_index(tree) == 0:
            _record_validation_loss(coordinator, tree, sums.totals)
        _start_tree(coordinator, tree, sums.totals)
        status.phase = ROOT if tree.nodes[0].is_splittable else LEAVES
        return status.tree_index != coordinator.recorder.status[0].stop_tree
    if status.phase == ROOT:
        hessian_sum = _sum_blocks(sums.totals, SAMPLE_HESSIAN) / coordinator.scales.integer * status.hessian_scale
        status.dispersion = _sum_blocks(sums.totals, SQUARED_RESIDUAL) / hessian_sum
        status.phase = SEARCH
    elif status.phase == SPLIT:
        status.phase = SEARCH
    elif status.phase == SEARCH:
        _apply_splits(coordinator, tree)
        status.phase = SPLIT if status.pending_count else LEAVES
    elif status.phase == LEAVES:
        compute_leaf_values(coordinator.solver, tree, sums.leaf_sums)
        record_tree(coordinator.recorder, tree, sums.leaf_sums[0])
        status.tree_index += 1
        _set_sampling_factors(coordinator, tree)
        status.phase = SAMPLE
    return True


@jit_kernel
def advance_to_row_phase(coordinator: Coordinator, tree: TreeState, sums: BlockSums) -> bool:
    """As `advance_tree`, including any search."""
    while advance_tree(coordinator, tree, sums):
        if tree.status[0].phase != SEARCH:
            return True
        search_nodes(coordinator, tree, sums, to_int64(0))
    return False


@jit_internal
def search_nodes(coordinator: Coordinator, tree: TreeState, sums: BlockSums, block: int) -> None:
    """Complete the histograms of one thread's share of the pending nodes and their siblings, and search them."""
    status = tree.status[0]
    scratch = get_thread_scratch(coordinator.scratch, block)
    for index in range(block, status.pending_count, len(sums.totals)):
        pending = tree.pending_nodes[index]
        histogram = coordinator.histograms[tree.nodes[pending].histogram_index]
        _sum_histograms(sums.histograms, index, status.word_count, histogram)
        first_node = pending
        last_node = pending
        if pending != 0:
            sibling = get_sibling_index(pending)
            parent_histogram = coordinator.histograms[tree.nodes[sibling].histogram_index]
            _subtract_histogram(histogram, status.word_count, parent_histogram)
            first_node = min(pending, sibling)
            last_node = max(pending, sibling)
        for node_index in range(first_node, last_node + 1):
            node = tree.nodes[node_index]
            if node.is_splittable:
                find_gradient_split(
                    coordinator.search,
                    get_packing(tree),
                    status.dispersion,
                    coordinator.histograms[node.histogram_index],
                    node,
                    scratch,
                    tree.splits[node_index],
                    tree.left_categories,
                )


@jit_inline
def _sum_histograms(block_histograms: Array, index: int, word_count: int, out: Array) -> None:
    for word in range(word_count):
        total = out[word]
        first = block_histograms[0, index, word]
        for bin_index in range(len(total)):
            total[bin_index] = first[bin_index]
        for block in range(1, len(block_histograms)):
            addend = block_histograms[block, index, word]
            for bin_index in range(len(total)):
                total[bin_index] += addend[bin_index]


@jit_inline
def _subtract_histogram(histogram: Array, word_count: int, out: Array) -> None:
    for word in range(word_count):
        subtrahend = histogram[word]
        difference = out[word]
        for bin_index in range(len(difference)):
            difference[bin_index] -= subtrahend[bin_index]


@jit_inline
def _sum_blocks(totals: Array, column: int) -> int:
    total = 0
    for block in range(len(totals)):
        total += totals[block, column]
    return total


@jit_inline
def _record_validation_loss(coordinator: Coordinator, tree: TreeState, totals: Array) -> None:
    scale = coordinator.scales.integer
    round_count = tree.status[0].tree_index // len(tree.leaf_values)
    loss_sum = _sum_blocks(totals, LOSS_HIGH) + _sum_blocks(totals, LOSS_LOW) / scale
    coordinator.recorder.loss_sums[round_count] = loss_sum / scale * MAX_ROW_LOSS


@jit_inline
def _start_tree(coordinator: Coordinator, tree: TreeState, totals: Array) -> None:
    status = tree.status[0]
    settings = coordinator.settings
    sample_count = _sum_blocks(totals, SAMPLE_COUNT)

    sampling = coordinator.sampling[get_output_index(tree)]
    sampling.residual_sum = max(_sum_blocks(totals, SAMPLE_RESIDUAL), 1) / coordinator.scales.integer
    sampling.hessian_sum = max(_sum_blocks(totals, SAMPLE_HESSIAN), 1) / coordinator.scales.integer
    correction = sampling.correction * settings.row_fraction * settings.training_count / max(sample_count, 1)
    sampling.correction = min(max(correction, _MIN_CORRECTION), _MAX_CORRECTION)
    set_packing(tree, choose_packing(sample_count, sampling.residual_sum, sampling.hessian_sum))

    status.split_count = 0
    status.pending_count = 1
    tree.pending_nodes[0] = 0
    root = tree.nodes[0]
    root.parent = -1
    root.depth = 0
    root.leaf = 0
    root.histogram_index = 0
    root.sample_count = sample_count
    root.lower = -np.inf
    root.upper = np.inf
    root.seed = combine_hash(~settings.seed, status.tree_index)
    _open_node(coordinator, tree, 0)


@jit_inline
def _set_sampling_factors(coordinator: Coordinator, tree: TreeState) -> None:
    """The factors follow from the previous round. The first round keeps its uniform sampling."""
    status = tree.status[0]
    settings = coordinator.settings
    if settings.row_fraction < 1 and status.tree_index >= len(coordinator.sampling):
        sampling = coordinator.sampling[get_output_index(tree)]
        sample_size = sampling.correction * settings.row_fraction * settings.training_count
        status.residual_factor = (1 - _HESSIAN_FRACTION) * sample_size / sampling.residual_sum
        status.hessian_factor = _HESSIAN_FRACTION * sample_size / sampling.hessian_sum
        status.min_probability = _MIN_RELATIVE_PROBABILITY * settings.row_fraction


@jit_inline
def _may_add_leaf(coordinator: Coordinator, tree: TreeState) -> bool:
    return tree.status[0].split_count + 1 < coordinator.settings.max_leaves


@jit_inline
def _open_node(coordinator: Coordinator, tree: TreeState, node_index: int) -> None:
    node = tree.nodes[node_index]
    has_rows = node.sample_count >= 2 * coordinator.search.parameters.min_leaf_rows
    has_depth = node.depth < coordinator.settings.max_depth
    node.is_splittable = has_rows and has_depth and _may_add_leaf(coordinator, tree)
    node.is_split = False
    tree.splits[node_index].kind = LEAF


@jit_inline
def _apply_splits(coordinator: Coordinator, tree: TreeState) -> None:
    """Apply the splits that were found, in breadth-first order or by gain, until histograms are needed."""
    status = tree.status[0]
    status.pending_count = 0
    first_candidate = 0
    while status.pending_count < len(tree.pending_nodes) and _may_add_leaf(coordinator, tree):
        parent = _select_node(tree, first_candidate, coordinator.settings.is_best_first)
        if parent < 0:
            break
        if not coordinator.settings.is_best_first:
            first_candidate = parent
        smaller_child = _split_node(coordinator, tree, parent)
        if tree.nodes[smaller_child].is_splittable or tree.nodes[get_sibling_index(smaller_child)].is_splittable:
            tree.pending_nodes[status.pending_count] = smaller_child
            status.pending_count += 1


@jit_inline
def _select_node(tree: TreeState, first_candidate: int, is_best_first: bool) -> int:
    """Return the first or the best node whose split is not yet applied, or -1."""
    best = -1
    for index in range(first_candidate, count_nodes(tree)):
        if tree.splits[index].kind == LEAF or tree.nodes[index].is_split:
            continue
        if not is_best_first:
            return index
        if best < 0 or tree.splits[index].gain > tree.splits[best].gain:
            best = index
    return best


@jit_inline
def _split_node(coordinator: Coordinator, tree: TreeState, parent_index: int) -> int:
    """Create a node's children, and return the one with fewer rows. The other takes over the parent's histogram."""
    status = tree.status[0]
    parent = tree.nodes[parent_index]
    left_index = get_left_child(status.split_count)
    parent.is_split = True
    status.split_count += 1

    left = tree.nodes[left_index]
    right = tree.nodes[left_index + 1]
    left.leaf = status.split_count
    right.leaf = parent.leaf
    left.sample_count = parent.left_sample_count
    right.sample_count = parent.sample_count - parent.left_sample_count
    smaller_index = left_index if left.sample_count <= right.sample_count else left_index + 1
    for side in range(2):
        child = tree.nodes[left_index + side]
        child.parent = parent_index
        child.depth = parent.depth + 1
        child.seed = combine_hash(parent.seed, side)
        child.lower, child.upper = get_child_bounds(coordinator.search.directions, tree, parent_index, side)
        child.histogram_index = status.split_count if left_index + side == smaller_index else parent.histogram_index
        _open_node(coordinator, tree, left_index + side)
    return smaller_index
