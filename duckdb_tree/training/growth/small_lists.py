"""The attribute lists of small_table.py, which are searched one node at a time and partitioned as in SPRINT."""

from typing import NamedTuple

import numpy as np

from duckdb_tree.runtime.jit import FALSE, Array, jit_inline, jit_internal, to_int64, to_uint64
from duckdb_tree.runtime.sorting import MISSING_RANK, ROW_INDEX_MASK
from duckdb_tree.training.growth.histogram_splitter import HistogramSplitter
from duckdb_tree.training.growth.list_intervals import get_rank
from duckdb_tree.training.growth.partition import Cursors, append_to_side
from duckdb_tree.training.growth.presorted_splitter import (
    AttributeList,
    AttributeListScratch,
    ListSearch,
    copy_row_statistics,
    search_list,
)
from duckdb_tree.training.objective.target import RowStatistics, has_quantized_values
from duckdb_tree.training.splitting.gain import NO_GAIN, create_search_node, find_best_candidate
from duckdb_tree.training.splitting.monotone import constrain_node, create_order_constraint, get_direction

_MIN_CANDIDATE_COUNT = 256  # that are evaluated together, to share the fixed cost


class SmallLists(NamedTuple):
    keys: Array  # int64 (2, list_count, max_sample_size): those of the nodes at even depths, and at odd ones
    terms: Array  # int64 (stored_count, row_count): what each row adds to each statistic
    goes_left: Array  # uint8 (row_count,)
    has_ties: Array  # bool (list_count,): whether two of the current tree's rows have the same value
    candidate_sums: Array  # as in SplitScratch, for whole lists of a node
    candidate_stops: Array  # int64 (list_count,): where each list's candidates end
    scratch: AttributeListScratch

    @classmethod
    def allocate_buffers(cls, splitter: HistogramSplitter, list_count: int, max_sample_size: int) -> SmallLists:
        layout = splitter.layout
        row_count = splitter.dataset.row_count
        statistic_count = layout.row_count_index + 1
        return cls(
            keys=np.empty((2, list_count, max_sample_size), np.int64),
            terms=np.zeros((layout.stored_count, row_count), np.int64),
            goes_left=np.empty(row_count, np.uint8),
            has_ties=np.empty(list_count, np.bool_),
            candidate_sums=np.empty((statistic_count + 1, _MIN_CANDIDATE_COUNT + max_sample_size)),
            candidate_stops=np.empty(list_count, np.int64),
            scratch=AttributeListScratch.allocate_buffers(splitter),
        )


@jit_inline
def initialize_list(lists: SmallLists, list_index: int, sort_keys: Array) -> None:
    """Copy the `sort_keys` of a tree's rows to the list of its root."""
    keys = lists.keys[0, list_index]
    previous_rank = MISSING_RANK
    lists.has_ties[list_index] = False
    for position in range(len(sort_keys)):
        keys[position] = sort_keys[position]
        rank = get_rank(sort_keys[position])
        if rank == previous_rank and rank != MISSING_RANK:
            lists.has_ties[list_index] = True
        previous_rank = rank


@jit_inline
def search_node_lists(search: ListSearch, keys: Array, statistics: RowStatistics, lists: SmallLists) -> None:
    """Search one node's lists that have missing values and, of the others, only the first with the greatest gain.

    To find that one, the candidates of consecutive lists are evaluated together.
    """
    node = search.nodes[0]
    buffer = lists.scratch.split_scratch.active_statistics
    stops = lists.candidate_stops
    search_node = create_search_node(search.node_sums[0], search.layout, search.parameters, buffer)
    # Without constraints, the best threshold lies between rows of different classes (Fayyad and Irani, 1992).
    is_monotone = len(search.directions) > 0
    is_constrained = is_monotone or search.parameters.min_leaf_rows > 1
    is_convex = not is_constrained and not has_quantized_values(statistics.quantized_values)
    best_gain = NO_GAIN
    best_list = -1
    first_list = 0
    count = 0
    for list_index in range(len(keys)):
        node_keys = keys[list_index, node.start : node.start + node.row_count]
        if get_rank(node_keys[-1]) == MISSING_RANK:
            _search_list(search, keys, list_index, statistics, lists.scratch)
        else:
            by_class = is_convex and not lists.has_ties[list_index]
            count = _append_candidates(
                node_keys, search_node.active_statistics, statistics.labels, by_class, lists, count
            )
        stops[list_index] = count
        if count >= _MIN_CANDIDATE_COUNT or is_monotone or list_index == len(keys) - 1:
            constraint = create_order_constraint(get_direction(search.directions, search.features[list_index]))
            gain, position = find_best_candidate(
                lists.candidate_sums, count, constrain_node(search_node, constraint, 0), FALSE
            )
            if gain > best_gain:
                best_gain = gain
                best_list = first_list
                while stops[best_list] <= position:
                    best_list += 1
            first_list = list_index + 1
            count = 0
    if best_list >= 0:
        _search_list(search, keys, best_list, statistics, lists.scratch)


@jit_inline
def _append_candidates(
    keys: Array, statistics: Array, labels: Array, by_class: bool, lists: SmallLists, start: int
) -> int:
    """Write the left sums at each change of the rank, or `by_class` of the label, from `start` on. Return their end."""
    count = to_uint64(start)
    for index in range(0, len(statistics), 2):  # two at a time, which is all that most targets have
        first = statistics[index]
        second = statistics[min(index + 1, len(statistics) - 1)]
        first_terms = lists.terms[first]
        second_terms = lists.terms[second]
        first_total = 0
        second_total = 0
        first_sums = lists.candidate_sums[first]
        second_sums = lists.candidate_sums[second]
        count = to_uint64(start)
        previous = to_int64(labels[keys[0] & ROW_INDEX_MASK]) if by_class else get_rank(keys[0])
        for position in range(len(keys)):
            row = to_uint64(keys[position] & ROW_INDEX_MASK)
            current = to_int64(labels[row]) if by_class else get_rank(keys[position])
            first_sums[count] = first_total
            second_sums[count] = second_total
            count = count + to_uint64(current != previous)  # without a branch, which would be mispredicted
            previous = current
            first_total = first_total + first_terms[row]
            second_total = second_total + second_terms[row]
    return to_int64(count)


@jit_internal
def _search_list(
    search: ListSearch, keys: Array, list_index: int, statistics: RowStatistics, scratch: AttributeListScratch
) -> None:
    node = search.nodes[0]
    entries = AttributeList(keys[list_index], scratch.entries.labels, scratch.entries.quantized_values)
    for position in range(node.start, node.start + node.row_count):
        copy_row_statistics(statistics, entries.keys[position] & ROW_INDEX_MASK, entries, position)
    search_list(entries, list_index, search, scratch, None)


@jit_inline
def partition_lists(lists: SmallLists, parity: int, start: int, boundary: int, stop: int) -> None:
    for list_index in range(lists.keys.shape[1]):
        out = lists.keys[1 - parity, list_index]
        cursors = Cursors(start, boundary, to_int64(1))
        for key in lists.keys[parity, list_index, start:stop]:
            cursors = append_to_side(out, cursors, lists.goes_left[to_uint64(key & ROW_INDEX_MASK)], key)
