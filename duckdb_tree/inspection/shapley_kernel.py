"""The kernel of exact, path-dependent Shapley values.

Let each feature be in the coalition with probability t. A Shapley value is the integral, over t from 0 to 1, of the
derivative of the expected output by that feature's probability (Owen, 1972). The integrand is a polynomial of lower
degree than the number of distinct features on a path, so Gauss-Legendre quadrature with half as many points is exact.

At a given t, a row that has reached a split goes left with the probability

    left_fraction + deviation * t / (t + (1 - t) * cover)

`left_fraction` is the left child's fraction of the split's weight, and `cover` the product of such fractions on the
branches above it that test the same feature. `deviation` is `goes_left - left_fraction`, or 0 if the row's value
contradicts one of those branches. One depth-first traversal passes the probability of reaching each node down, and its
expected output up. Both are convex combinations, so rounding errors do not grow exponentially with depth.

The traversal is the same for all rows. They occupy the lanes of vectors, and the bits of one word for each tile.
"""

from typing import NamedTuple

import numpy as np

from duckdb_tree.inspection.leaf_sums import get_node_value
from duckdb_tree.prediction.traversal import BITMASK, COMPARISON, TERMINAL
from duckdb_tree.runtime.intrinsics import count_trailing_zeros, float_to_bits
from duckdb_tree.runtime.jit import TRUE, Array, Record, jit_inline, jit_internal, jit_kernel, to_int64, to_uint64
from duckdb_tree.runtime.simd import (
    LANE_COUNT,
    allocate_aligned,
    broadcast_scalar,
    compare_greater,
    create_aligned_dtype,
    load_vector,
    multiply_add_vectors,
    multiply_vectors,
    select_lanes,
    store_vector,
    subtract_vectors,
)

TILE_SIZE = 64
_VECTOR_COUNT = TILE_SIZE // LANE_COUNT
_MAX_POINTS = 16  # a tree that needs more is traversed several times, which bounds the size of a frame

# Scratch is in records, whose constant strides save the kernel much address arithmetic.
_INPUT_DTYPE = create_aligned_dtype(
    [
        ("values", "f8", (_VECTOR_COUNT, LANE_COUNT)),
        ("sums", "f8", (_VECTOR_COUNT, LANE_COUNT)),  # the Shapley values so far
        ("missing_mask", "i8"),
        ("consistent_mask", "i8"),  # the rows whose value contradicts no branch of the current path
        ("cover", "f8"),  # on the current path
    ]
)
# A split on the current path.
_FRAME_DTYPE = create_aligned_dtype(
    [
        # For each child, the probability of reaching it, and its expected output once the traversal has left it.
        ("children", "f8", (_MAX_POINTS, _VECTOR_COUNT, 2, LANE_COUNT)),
        ("deviations", "f8", (_VECTOR_COUNT, LANE_COUNT)),
        ("factors", "f8", (_MAX_POINTS,)),  # of the deviation, at each point
        ("derivatives", "f8", (_MAX_POINTS,)),  # of the factors, times the points' weights
        ("left_fraction", "f8"),
        ("right_mask", "i8"),
        ("consistent_mask", "i8"),  # of its input, above the split
        ("cover", "f8"),  # likewise
        ("node", "u8"),
        ("side", "u8"),  # of the child that the traversal is in: 0 for the left, 1 for the right
    ]
)


class ShapleyModel(NamedTuple):
    nodes: Array  # as in CompiledModel, like the next, and without multiway splits
    left_categories: Array
    tree_offsets: Array  # int64 (tree_count + 1,): the range of each tree's nodes
    trees: Array  # as in LeafSums
    category_offsets: Array  # int64 (input_count + 1,): the range of each input's category ids in `category_masks`
    max_depth: int
    left_fractions: Array  # float64 (node_count,); see analyze_paths, as for the next
    leaf_probabilities: Array
    point_ranges: Array  # int64 (tree_count, 2): the start and stop of each tree's quadrature rule in `points`
    points: Array  # float64 (point_count, 2): t and its weight


class ShapleyScratch(NamedTuple):
    """One thread's buffers."""

    inputs: Array  # _INPUT_DTYPE (input_count,)
    category_masks: Array  # int64 (category_count,): the rows that have each category
    frames: Array  # _FRAME_DTYPE (max_depth + 1,); the root is the left child of the first

    @classmethod
    def allocate_buffers(cls, model: ShapleyModel) -> ShapleyScratch:
        return cls(
            inputs=allocate_aligned(len(model.category_offsets) - 1, _INPUT_DTYPE),
            category_masks=np.empty(model.category_offsets[-1], np.int64),
            frames=allocate_aligned(model.max_depth + 1, _FRAME_DTYPE),
        )


@jit_kernel
def fill_shapley_values(
    model: ShapleyModel,
    sums: Array,
    node_values: Array,
    inputs: Array,
    rows: Array,
    scratch: ShapleyScratch,
    baselines: Array,
    out: Array,
) -> None:
    """Explain the int64 `rows`, each of which has an element of SUM_DTYPE `sums`. Equal sums should be adjacent.

    `inputs` is float64 (input_count, row_count), `baselines` (row_count,), and `out` (row_count, input_count).
    """
    stop = to_int64(0)
    while stop < len(rows):
        start = stop
        leaf_sum = sums[stop]
        baseline = 0.0
        while stop < min(start + TILE_SIZE, len(rows)) and _is_same_sum(sums[stop], leaf_sum):
            stop += 1
        tile_rows = rows[start:stop]
        for index in range(len(inputs)):
            category_masks = scratch.category_masks[model.category_offsets[index] : model.category_offsets[index + 1]]
            _reset_input(scratch.inputs[index], category_masks, inputs[index], tile_rows)
        for tree in model.trees[leaf_sum.tree_start : leaf_sum.tree_stop]:
            root = model.tree_offsets[tree]
            rule = model.points[model.point_ranges[tree, 0] : model.point_ranges[tree, 1]]
            for node in range(root, model.tree_offsets[tree + 1]):
                baseline += model.leaf_probabilities[node] * get_node_value(leaf_sum, node_values, node)
            for first_point in range(0, len(rule), _MAX_POINTS):
                points = rule[first_point : first_point + _MAX_POINTS]
                _traverse_tree(model, root, leaf_sum, node_values, points, len(tile_rows), scratch)
        for row in range(len(tile_rows)):
            baselines[tile_rows[row]] = baseline
            for index in range(len(inputs)):
                out[tile_rows[row], index] = scratch.inputs[index].sums[row // LANE_COUNT, row % LANE_COUNT]


@jit_inline
def _is_same_sum(first: Record, second: Record) -> bool:
    has_same_trees = (first.tree_start == second.tree_start) & (first.tree_stop == second.tree_stop)
    return has_same_trees & (first.column == second.column)


@jit_inline
def _reset_input(state: Record, category_masks: Array, values: Array, rows: Array) -> None:
    state.cover = 1.0
    state.consistent_mask = -1
    state.missing_mask = 0
    for category in range(len(category_masks)):
        category_masks[category] = 0
    for row in range(len(rows)):
        state.values[row // LANE_COUNT, row % LANE_COUNT] = value = values[rows[row]]
        state.missing_mask |= to_int64(np.isnan(value)) << row
        if 0 <= value < len(category_masks):
            category_masks[to_int64(value)] |= 1 << row
    for vector in range(_VECTOR_COUNT):
        store_vector(state.sums[vector], 0.0)


@jit_internal
def _traverse_tree(
    model: ShapleyModel,
    root: int,
    leaf_sum: Record,
    node_values: Array,
    points: Array,
    row_count: int,
    scratch: ShapleyScratch,
) -> None:
    frames = scratch.frames
    point_count = len(points)
    vector_count = (row_count + LANE_COUNT - 1) // LANE_COUNT
    for point in range(point_count):
        for vector in range(vector_count):
            store_vector(frames[0].children[point, vector, 0], 1.0)
    frames[0].side = 0
    frames[1].node = root
    depth = 1
    is_descending = TRUE
    while depth:
        frame = frames[to_uint64(depth)]
        parent = frames[to_uint64(depth - 1)]
        split = model.nodes[frame.node]
        state = scratch.inputs[split.input]
        left = split.left_child
        right = split.left_child + np.uint32(1)
        is_leaf = model.nodes[left].kind == TERMINAL, model.nodes[right].kind == TERMINAL
        if is_descending:
            frame.left_fraction = model.left_fractions[frame.node]
            frame.right_mask = _route_rows(split, model, scratch, vector_count)
            _prepare_split(frame, state, points, vector_count)
            is_descending = not (is_leaf[0] & is_leaf[1])
            if is_descending:
                _pass_probabilities_down(frame, parent, point_count, vector_count)
                frame.side = is_leaf[0]
        elif frame.side == 0 and not is_leaf[1]:
            frame.side = 1
            is_descending = TRUE
        if is_descending:
            state.cover = frame.cover * (1 - frame.left_fraction if frame.side else frame.left_fraction)
            state.consistent_mask = frame.consistent_mask & (frame.right_mask if frame.side else ~frame.right_mask)
            depth += 1
            frames[to_uint64(depth)].node = left + frame.side
        else:
            leaf_values = get_node_value(leaf_sum, node_values, left), get_node_value(leaf_sum, node_values, right)
            _pass_outputs_up(frame, parent, is_leaf, leaf_values, point_count, vector_count, state.sums)
            state.cover = frame.cover
            state.consistent_mask = frame.consistent_mask
            depth -= 1


@jit_inline
def _route_rows(split: Record, model: ShapleyModel, scratch: ShapleyScratch, vector_count: int) -> int:
    """Return the mask of the rows that go right. Joining categories' masks is faster than searching for each row's."""
    state = scratch.inputs[split.input]
    mask = 0
    if split.kind == COMPARISON:
        for vector in range(vector_count):
            mask |= compare_greater(load_vector(state.values[vector]), split.threshold) << vector * LANE_COUNT
    else:
        category_masks = scratch.category_masks[model.category_offsets[split.input] :]
        operand = float_to_bits(split.threshold)  # see PREDICTOR_NODE_DTYPE
        if split.kind == BITMASK:
            while operand:
                mask |= category_masks[count_trailing_zeros(operand)]
                operand &= operand - 1
        else:
            for category in model.left_categories[operand >> 32 :][: operand & 0xFFFFFFFF]:
                if category < np.inf:  # otherwise the rows' type has no such value
                    mask |= category_masks[to_uint64(to_int64(category))]
        mask = ~(mask | state.missing_mask)
    return mask | state.missing_mask if split.missing_right else mask


@jit_inline
def _prepare_split(frame: Record, state: Record, points: Array, vector_count: int) -> None:
    frame.cover, frame.consistent_mask = cover, consistent_mask = state.cover, state.consistent_mask
    for point in range(len(points)):
        t = points[point, 0]
        weight = points[point, 1]
        reciprocal = 1 / (t + (1 - t) * cover)
        frame.factors[point] = t * reciprocal
        frame.derivatives[point] = weight * cover * reciprocal * reciprocal
    left_fraction = frame.left_fraction
    right_mask = frame.right_mask
    for vector in range(vector_count):
        deviations = select_lanes(right_mask >> vector * LANE_COUNT, -left_fraction, 1 - left_fraction)
        store_vector(frame.deviations[vector], select_lanes(consistent_mask >> vector * LANE_COUNT, deviations, 0.0))


@jit_inline
def _pass_probabilities_down(frame: Record, parent: Record, point_count: int, vector_count: int) -> None:
    left_fraction = frame.left_fraction
    side = parent.side
    for vector in range(vector_count):
        deviations = load_vector(frame.deviations[vector])
        for point in range(point_count):
            reach = load_vector(parent.children[point, vector, side])
            left_reach = multiply_vectors(reach, multiply_add_vectors(deviations, frame.factors[point], left_fraction))
            store_vector(frame.children[point, vector, 0], left_reach)
            store_vector(frame.children[point, vector, 1], subtract_vectors(reach, left_reach))


@jit_inline
def _pass_outputs_up(
    frame: Record,
    parent: Record,
    is_leaf: tuple[bool, bool],
    leaf_values: tuple[float, float],
    point_count: int,
    vector_count: int,
    sums: Array,
) -> None:
    """Also add the split's term to the `sums` of its input."""
    left_fraction = frame.left_fraction
    side = parent.side
    for vector in range(vector_count):
        deviations = load_vector(frame.deviations[vector])
        integral = broadcast_scalar(0.0)
        for point in range(point_count):
            own = parent.children[point, vector, side]
            children = frame.children[point, vector]
            left = broadcast_scalar(leaf_values[0]) if is_leaf[0] else load_vector(children[0])
            right = broadcast_scalar(leaf_values[1]) if is_leaf[1] else load_vector(children[1])
            difference = subtract_vectors(left, right)
            effect = multiply_vectors(load_vector(own), difference)
            integral = multiply_add_vectors(effect, frame.derivatives[point], integral)
            left_probability = multiply_add_vectors(deviations, frame.factors[point], left_fraction)
            store_vector(own, multiply_add_vectors(left_probability, difference, right))
        store_vector(sums[vector], multiply_add_vectors(deviations, integral, load_vector(sums[vector])))


@jit_kernel
def analyze_paths(
    nodes: Array, parent: Array, weight: Array, left_fractions: Array, probabilities: Array, input_counts: Array
) -> None:
    """Fill three (node_count,) arrays. Children without weight count as equal.

    `probabilities` gets each leaf's product of fractions from the root, and 0 at splits. `input_counts` gets the number
    of distinct inputs that the splits above a node test.
    """
    for node in range(len(nodes)):
        if parent[node] < 0:
            probabilities[node] = 1.0
            input_counts[node] = 0
        if nodes[node].kind == TERMINAL:
            continue
        left = nodes[node].left_child
        ancestor = parent[node]
        total = weight[left] + weight[left + 1]
        left_fractions[node] = fraction = weight[left] / total if total > 0 else 0.5
        probability = probabilities[node]
        probabilities[node] = 0.0
        probabilities[left] = probability * fraction
        probabilities[left + 1] = probability * (1 - fraction)
        while ancestor >= 0 and nodes[ancestor].input != nodes[node].input:
            ancestor = parent[ancestor]
        input_counts[left] = input_counts[left + 1] = input_counts[node] + (ancestor < 0)
