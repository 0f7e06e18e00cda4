"""Moves a plan's thresholds and categories on all rows, at the full resolution of the features.

With the leaves' outputs fixed, a row's loss in either subtree of a split is known, and so the best condition on the
split's feature follows from one histogram (Carreira-Perpiñán and Tavallali, 2018).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duckdb_tree.learners.lookahead.conditions import Condition, Plan
from duckdb_tree.learners.lookahead.rows import ROUTE_DTYPE, LookaheadRows, RoutingTable, RowQuery
from duckdb_tree.runtime.elementary import LN_2
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.growth.grower import TreeGrower
from duckdb_tree.training.objective.target import Target
from duckdb_tree.training.splitting.categorical import MAX_EXHAUSTIVE_CATEGORIES
from duckdb_tree.training.splitting.gain import compute_impurities
from duckdb_tree.training.splitting.monotone import is_split_allowed
from duckdb_tree.training.splitting.types import count_value_bins

# Limits on trying moves. There is at least one pass.
_MAX_PASSES = 4
_MAX_ROW_VISITS = 4_000_000
_MAX_WINDOW = 1 << 15  # bins around a threshold
_LOSS_UNITS = 2.0**16  # the mean loss of a row at the root
_MIN_PROBABILITY = 1e-4  # bounds a row's log loss
_NOISE_FACTOR = 2  # a category of a high-cardinality feature moves if it gains this many rows' mean loss


class Buckets(NamedTuple):
    """A split's rows by bin. The last element of each array is for the missing bin."""

    bins: Array  # int64, ascending; the first and the last value bin stand for those beyond them too
    goes_left: Array
    row_counts: Array
    loss_differences: Array  # int64: the loss in the first subtree less that in the second


@dataclass(frozen=True)
class EvaluatedPlan:
    plan: Plan
    second_children: list[int]  # 0 at a leaf
    sums: Array  # int64 (node_count, statistic_count)
    buckets: dict[int, Buckets]  # of the splits that satisfy every constraint, as their ancestors do
    loss: float  # less a constant, with the other splits as leaves


@dataclass(frozen=True)
class PlanRefiner:
    query: RowQuery
    grower: TreeGrower
    target: Target
    feature_layout: Array
    root_impurity: float  # as `Tree.impurity`
    error_weight: float  # as in `SampleBitmaps`

    def refine_best_plan(self, plans: list[Plan]) -> EvaluatedPlan:
        """Move all splits at once or, if that does not reduce the loss, the more promising half, and so on."""
        distinct_plans = (plan for index, plan in enumerate(plans) if plan not in plans[:index])
        best = min((self._evaluate_plan(plan, None) for plan in distinct_plans), key=lambda evaluated: evaluated.loss)
        best = self._evaluate_plan(best.plan, best)
        moves = sorted(self._iter_moves(best), reverse=True)
        for _ in range(min(max(_MAX_ROW_VISITS // best.sums.item(0, -1), 1), _MAX_PASSES)):
            if not moves:
                break
            conditions = {node: condition for _, node, condition in moves}
            trial = self._evaluate_plan([conditions.get(*item) for item in enumerate(best.plan)], best)
            if trial.loss < best.loss:
                best = trial
                moves = sorted(self._iter_moves(trial), reverse=True)
            else:
                moves = moves[: len(moves) // 2]
        return best

    def _iter_moves(self, evaluated: EvaluatedPlan) -> Iterator[tuple[int, int, Condition]]:
        """Yield the reduction in loss, the node and the new condition of each split that can be improved."""
        for node, buckets in evaluated.buckets.items():
            bins = buckets.bins
            goes_left = buckets.goes_left
            differences = buckets.loss_differences
            condition = evaluated.plan[node]
            assert condition
            layout = self.feature_layout[condition.feature]
            gains = np.where(goes_left, differences, -differences)
            min_gain = _NOISE_FACTOR * _LOSS_UNITS if layout["category_count"] > MAX_EXHAUSTIVE_CATEGORIES else 0
            is_left = goes_left ^ (gains > min_gain)
            if layout["category_count"]:
                condition = Condition(condition.feature, -1, tuple(bins[is_left & (bins >= 0)].tolist()))
            else:
                left_count = int(np.cumsum(np.append(0, differences[:-1])).argmin())
                is_left[:-1] = np.arange(len(bins) - 1) < left_count
                max_left_bin = int(bins[0]) + left_count - 1 if left_count else -1
                if left_count == len(bins) - 1:
                    max_left_bin = count_value_bins(layout) - 1
                condition = Condition(condition.feature, max_left_bin, tuple(bins[-1:][is_left[-1:]].tolist()))
            if (gain := int(gains[is_left != goes_left].sum())) > 0:
                yield gain, node, condition

    def _evaluate_plan(self, plan: Plan, previous: EvaluatedPlan | None) -> EvaluatedPlan:
        """The loss differences are those under the outputs of `previous`, a plan of the same shape."""
        target = self.target
        routes = np.zeros(len(plan), ROUTE_DTYPE)
        offset = 0
        second_children, stops = _link_nodes(plan)
        windows: dict[int, tuple[Array, Array]] = {}  # each split's bins, and which of them go left
        features = sorted({condition.feature for condition in plan if condition})
        for node, condition in enumerate(plan):
            if condition:
                layout = self.feature_layout[condition.feature]
                bin_count = count_value_bins(layout)
                missing_bin = int(layout["missing_bin"])
                count = bin_count if layout["category_count"] else min(bin_count, _MAX_WINDOW)
                first_bin = min(max(condition.max_left_bin - count // 2, 0), bin_count - count)
                bins = np.append(np.arange(first_bin, first_bin + count), missing_bin)
                windows[node] = bins, condition.test_bins(bins) & (bins >= 0)
                column = features.index(condition.feature)
                routes[node] = second_children[node], stops[node], column, missing_bin, first_bin, count, offset
                offset += len(bins)
        factors = np.zeros((len(plan), target.target_count + 1))
        if previous:
            factors = self._compute_loss_factors(previous.sums)
        left_masks = np.concatenate([goes_left for _, goes_left in windows.values()]) * np.uint8(255)
        table = RoutingTable(routes, left_masks, factors)
        results = self.query(LookaheadRows.sum_routes, table, features)

        sums = results[: -2 * offset].reshape(len(plan), -1).copy()
        bucket_sums = results[-2 * offset :].reshape(-1, 2)
        buckets = {}
        for node, (bins, goes_left) in reversed(windows.items()):
            sums[node] = sums[node + 1] + sums[second_children[node]]
            buckets[node] = Buckets(bins, goes_left, *bucket_sums[routes["offset"][node] :][: len(bins)].T)
        valid_splits, leaves = self._apply_constraints(plan, second_children, sums, buckets)
        loss = math.fsum(self.compute_losses(sums)[leaves])
        return EvaluatedPlan(plan, second_children, sums, {node: buckets[node] for node in valid_splits}, loss)

    def _apply_constraints(
        self, plan: Plan, second_children: list[int], sums: Array, buckets: dict[int, Buckets]
    ) -> tuple[list[int], list[int]]:
        """Return the splits and the leaves of the largest subtree that the grower would allow."""
        parameters = self.grower.parameters
        directions = self.grower.directions
        target = self.target
        means = (sums[:, target.target_count - 1] / np.maximum(sums[:, target.weight_index], 1)).tolist()
        splits = []
        leaves = []
        pending = [0]
        while pending:
            node = pending.pop()
            node = skip_empty_splits(node, second_children, sums)
            condition = plan[node]
            children = node + 1, second_children[node]
            if condition and min(sums[children, -1]) >= parameters.min_leaf_rows:
                has_rows = buckets[node].row_counts[:-1] > 0
                is_threshold = len(directions) and len(np.unique(buckets[node].goes_left[:-1][has_rows])) > 1
                direction = int(directions[condition.feature]) if is_threshold else 0
                if is_split_allowed(direction, means[children[0]], means[children[1]]):
                    splits.append(node)
                    pending += children
                    continue
            leaves.append(node)
        return splits, leaves

    def compute_losses(self, sums: Array) -> Array:
        """Return each node's loss as a leaf. For regression, less its squared error about the first node's mean."""
        weights = sums[:, self.target.weight_index]
        outputs = self._compute_outputs(sums)
        if self.target.is_regression:
            return -weights * (outputs[:, 0] - outputs[0, 0]) ** 2
        is_entropy = self.grower.parameters.is_entropy
        impurities = compute_impurities(outputs, is_entropy) * (LN_2 if is_entropy else 1)
        return weights * (impurities + self.error_weight * (1 - outputs.max(axis=1)))

    def _compute_loss_factors(self, sums: Array) -> Array:
        """Return `RoutingTable.loss_factors`."""
        target = self.target
        outputs = self._compute_outputs(sums)
        scale = _LOSS_UNITS * sums[0, -1] / sums[0, target.weight_index] / (self.root_impurity / target.scale**2)
        factors = np.column_stack([-2 * outputs, (outputs**2).sum(axis=1)])
        if self.grower.parameters.is_entropy:
            # Rounding makes the result the same with every math library.
            factors[:, :-1] = -np.log(outputs + _MIN_PROBABILITY).round(6)
            factors[:, -1] = 0
        factors[np.arange(len(sums)), outputs.argmax(axis=1)] -= self.error_weight
        return scale * factors

    def _compute_outputs(self, sums: Array) -> Array:
        """Return each node's class frequencies or quantized mean."""
        return sums[:, : self.target.target_count] / np.maximum(sums[:, self.target.weight_index, None], 1)


def skip_empty_splits(node: int, second_children: list[int], sums: Array) -> int:
    """Return the deepest node that has all the rows of `node`."""
    while second_children[node] and not sums[[node + 1, second_children[node]], -1].all():
        node = node + 1 if sums[node + 1, -1] else second_children[node]
    return node


def _link_nodes(plan: Plan) -> tuple[list[int], list[int]]:
    """Return each node's second child, and the end of its subtree."""
    second_children = [0] * len(plan)
    stops = list(range(1, len(plan) + 1))
    for node in reversed(range(len(plan))):
        if plan[node]:
            second_children[node] = stops[node + 1]
            stops[node] = stops[second_children[node]]
    return second_children, stops
