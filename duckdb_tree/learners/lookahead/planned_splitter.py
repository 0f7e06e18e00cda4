"""Passes a plan through the one grower, which thereby computes the tree's statistics and thresholds as for any tree."""

from collections.abc import Sequence

import numpy as np

from duckdb_tree.learners.lookahead.refinement import Buckets, EvaluatedPlan, PlanRefiner, skip_empty_splits
from duckdb_tree.model.tree import CATEGORICAL, IS_MISSING, LEAF, THRESHOLD
from duckdb_tree.runtime.jit import Array, Record
from duckdb_tree.training.growth.grower import NodeBatch, Splitter
from duckdb_tree.training.splitting.types import SplitBatch


class PlannedSplitter:
    """A Splitter that imposes a plan's splits, but lets `splitter` improve on the last one of each path.

    With `extends_leaves`, it also splits the plan's leaves. `distinct_values` has those of the presorted features.
    """

    def __init__(
        self,
        splitter: Splitter,
        evaluated: EvaluatedPlan,
        refiner: PlanRefiner,
        distinct_values: dict[int, Array],
        extends_leaves: bool,
    ) -> None:
        self.max_category_count = splitter.max_category_count
        self.split_into_batches = splitter.split_into_batches
        self.compute_node_statistics = splitter.compute_node_statistics
        self.apply_splits = splitter.apply_splits
        self._splitter = splitter
        self._evaluated = evaluated
        self._extends_leaves = extends_leaves
        self._refiner = refiner
        self._distinct_values = distinct_values
        # The plan's node at a depth and a start in the partition.
        self._node_by_position = {(0, 0): self._skip_empty_splits(0)}

    def find_splits(self, batch: NodeBatch, splits: SplitBatch) -> None:
        evaluated = self._evaluated
        starts = batch.nodes["start"].tolist()
        nodes = [self._node_by_position.get((batch.depth, start)) for start in starts]
        if not self._extends_leaves:
            batch.nodes["is_splittable"] &= [node is not None and bool(evaluated.plan[node]) for node in nodes]
        self._splitter.find_splits(batch, splits)
        for index, node in enumerate(nodes):
            if node not in evaluated.buckets or not batch.nodes["is_splittable"][index]:
                continue
            children = [self._skip_empty_splits(child) for child in (node + 1, evaluated.second_children[node])]
            if not any(evaluated.plan[child] for child in children) and splits.best_splits[index]["kind"] != LEAF:
                sums = batch.sums[index]
                left_sums = splits.left_sums[index]
                all_sums = np.array([sums, left_sums, sums - left_sums, *evaluated.sums[children]])
                losses = self._refiner.compute_losses(all_sums)
                if losses[1] + losses[2] <= losses[3] + losses[4]:
                    continue
            if self._write_split(node, children, splits.best_splits[index], splits.left_categories):
                children.reverse()
            splits.left_sums[index] = evaluated.sums[children[0]]
            child_starts = starts[index], starts[index] + evaluated.sums.item(children[0], -1)
            for start, child in zip(child_starts, children, strict=True):
                self._node_by_position[batch.depth + 1, start] = child

    def _skip_empty_splits(self, node: int) -> int:
        return skip_empty_splits(node, self._evaluated.second_children, self._evaluated.sums)

    def _write_split(self, node: int, children: Sequence[int], split: Record, left_categories: Array) -> bool:
        """Follow the conventions of `search_feature`. Return whether they require swapping the children."""
        condition = self._evaluated.plan[node]
        buckets = self._evaluated.buckets[node]
        assert condition
        layout = self._refiner.feature_layout[condition.feature]
        left_bins, right_bins = _find_nonempty_bins(buckets)
        left_weight, right_weight = self._evaluated.sums[children, self._refiner.target.weight_index]
        saw_missing = buckets.row_counts[-1] > 0
        missing_goes_left = buckets.goes_left[-1]
        split["feature"] = condition.feature
        split["saw_missing"] = saw_missing
        split["left_bin"] = -1
        split["category_count"] = 0
        if not len(left_bins) or not len(right_bins):
            split["kind"] = IS_MISSING
            split["missing_goes_left"] = False
            return not len(left_bins)
        if layout["category_count"]:
            infrequent_bin = layout["infrequent_bin"]  # it goes right, as the heavier side otherwise does
            belongs_right = infrequent_bin in left_bins or left_weight > right_weight
            is_swapped = belongs_right and infrequent_bin not in right_bins
            categories = right_bins if is_swapped else left_bins
            left_categories[split["category_offset"] :][: len(categories)] = categories
            split["kind"] = CATEGORICAL
            split["category_count"] = len(categories)
            split["missing_goes_left"] = saw_missing and missing_goes_left != is_swapped
            return bool(is_swapped)
        gap = np.array([left_bins[-1], right_bins[0]])
        if condition.feature in self._distinct_values:
            gap = self._distinct_values[condition.feature][gap].view(np.int64)
        split["kind"] = THRESHOLD
        split["left_bin"], split["right_bin"] = gap
        split["missing_goes_left"] = missing_goes_left if saw_missing else left_weight > right_weight
        return False


def _find_nonempty_bins(buckets: Buckets) -> tuple[Array, Array]:
    """Return the value bins on the left and on the right."""
    bins = buckets.bins[:-1]
    goes_left = buckets.goes_left[:-1]
    has_rows = buckets.row_counts[:-1] > 0
    return bins[has_rows & goes_left], bins[has_rows & ~goes_left]
