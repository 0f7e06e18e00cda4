"""Sizes the sample, the pool of conditions and the search to a fixed amount of work, and runs the search."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from duckdb_tree.learners.lookahead.conditions import (
    Condition,
    Plan,
    estimate_condition_count,
    interleave_items,
    iter_feature_conditions,
    iter_neighbors,
)
from duckdb_tree.learners.lookahead.refinement import EvaluatedPlan, PlanRefiner
from duckdb_tree.learners.lookahead.sample import Sample
from duckdb_tree.learners.lookahead.search import run_chain
from duckdb_tree.learners.lookahead.working_tree import CONDITION_DTYPE, LEAF_NODE, SearchSettings
from duckdb_tree.training.splitting.categorical import MAX_EXHAUSTIVE_CATEGORIES
from duckdb_tree.training.splitting.types import count_value_bins

_MIN_CONDITIONS = 384
_MAX_CONDITIONS = 2048
_MIN_CONDITIONS_PER_FEATURE = 4
_MAX_SAMPLE_BITS = 1 << 22  # rows times conditions
_MAX_SAMPLE_ROWS = 1 << 17
_MIN_PRECISION = 6  # bits of a weight or a target
_WORK_PER_LEAF = 3 << 23  # of one chain, in the units of `score_branches`
_MAX_WORK = 1 << 29
_FINE_EFFORT = 0.25  # of the last search, relative to the main one
_TRIALS_PER_ROW = 0.5
_TEMPERATURE = 0.05  # as a fraction of the root's loss, divided by the number of leaves
_MIN_SPLIT_COST = 1e-10  # as a fraction of the root's loss; it exceeds rounding errors


@dataclass(frozen=True, kw_only=True)
class Planner:
    refiner: PlanRefiner
    row_count: int
    max_leaves: int
    split_cost: float  # the fraction of the root's loss that a split must remove

    @property
    def max_depth(self) -> int:
        return min(self.refiner.grower.max_depth, self.max_leaves - 1)

    def find_plan(self, greedy_plan: Plan) -> EvaluatedPlan | None:
        """Return None if the best plan is a leaf. `greedy_plan` must be within the limits on size.

        A search spends splits on correcting coarse thresholds, so each one gets the refined conditions of the last.
        """
        sample, pool = self._draw_inputs(greedy_plan)
        best = self._search_plan(sample, pool, [[None]], 2, effort=1)
        if self.max_depth > 2:
            shallow_plan: Plan = best.plan if best else [None]
            pool = _take_distinct([*filter(None, shallow_plan), *pool], len(pool) + 3)
            best = self._search_plan(sample, pool, [greedy_plan, shallow_plan], self.max_depth, effort=1)
        if not best:
            return None
        conditions = list(filter(None, best.plan))
        thresholds = filter(self._is_threshold, conditions)
        neighbors = interleave_items(iter_neighbors(item, sample.bins[item.feature]) for item in thresholds)
        fine_pool = _take_distinct(itertools.chain(conditions, neighbors, pool), max(len(pool), _MIN_CONDITIONS))
        if set(fine_pool) <= set(pool):
            return best
        return self._search_plan(sample, fine_pool, [best.plan] * 2, self.max_depth, effort=_FINE_EFFORT)

    def _draw_inputs(self, greedy_plan: Plan) -> tuple[Sample, list[Condition]]:
        """Return the sample and the pool. The smaller either is, the larger the other can be."""
        layout = self.refiner.feature_layout
        greedy_conditions = list(filter(None, greedy_plan))
        count = max(_MIN_CONDITIONS, _MIN_CONDITIONS_PER_FEATURE * len(layout))
        if self.max_depth == 2:
            count = max(count, _MAX_SAMPLE_BITS // self.row_count)
        count = min(count, _MAX_CONDITIONS, estimate_condition_count(layout) + len(greedy_conditions) + 1)
        features = [*(condition.feature for condition in greedy_conditions), *range(len(layout))]
        features = _take_distinct(features, _MAX_CONDITIONS)
        size = min(_MAX_SAMPLE_BITS // count, _MAX_SAMPLE_ROWS)
        sample = Sample.draw_rows(self.refiner.query, self.refiner.target, features, size)
        arrays = sample.labels, sample.targets, sample.weights
        by_feature = (iter_feature_conditions(index, layout[index], sample.bins[index], *arrays) for index in features)
        return sample, _take_distinct(itertools.chain(greedy_conditions, interleave_items(by_feature)), count)

    def _search_plan(
        self, sample: Sample, pool: list[Condition], initial_plans: list[Plan], max_depth: int, *, effort: float
    ) -> EvaluatedPlan | None:
        """Run a chain from each initial plan, and refine the best result."""
        refiner = self.refiner
        grower = self.refiner.grower
        sample_size = len(sample.labels)
        max_work = int(effort * min(_WORK_PER_LEAF * self.max_leaves, _MAX_WORK))
        precision = _MIN_PRECISION
        max_trials = 2 + int(effort * min(_TRIALS_PER_ROW * sample_size, len(pool) * self.max_leaves))
        if max_depth == 2:  # one exhaustive trial suffices
            initial_plans = initial_plans[:1]
            max_trials = 2
            max_work = _MAX_WORK
        if self.max_depth == 2:  # precision gets the work that this leaves
            precision = max(8 * max_work // (sample_size * (len(pool) + 1) ** 2), precision)
        bitmaps = sample.build_bitmaps(pool, grower.parameters, refiner.error_weight, precision)
        loss = sample.compute_loss(grower.parameters.is_entropy)
        descriptions = [self._describe_condition(condition, sample_size) for condition in pool]
        conditions = np.array([(0, 0), *descriptions], CONDITION_DTYPE)
        conditions["cost"] = loss * (conditions["cost"] + self.split_cost + _MIN_SPLIT_COST)
        temperature = _TEMPERATURE * loss / self.max_leaves
        is_monotone = len(grower.directions) > 0
        settings = SearchSettings(max_depth, self.max_leaves, max_work, max_trials, temperature, is_monotone)

        def search_chain(chain: int) -> Plan:
            tree = [pool.index(condition) + 1 if condition else LEAF_NODE for condition in initial_plans[chain]]
            return _create_plan(iter(run_chain(bitmaps, conditions, settings, tree, grower.seed ^ chain)), pool)

        plans = grower.context.parallel_map(search_chain, range(len(initial_plans)), max_work)
        if effort == _FINE_EFFORT:  # the initial plan is refined, and may be better on all rows
            plans.append(initial_plans[0])
        plans = [plan for plan in plans if plan[0]]
        return refiner.refine_best_plan(plans) if plans else None

    def _is_threshold(self, condition: Condition) -> bool:
        layout = self.refiner.feature_layout[condition.feature]
        return not layout["category_count"] and 0 <= condition.max_left_bin < count_value_bins(layout) - 1

    def _describe_condition(self, condition: Condition, sample_size: int) -> tuple[float, int]:
        """Return its cardinality penalty, as a fraction of the root's loss, and its monotone direction."""
        category_count = self.refiner.feature_layout["category_count"].item(condition.feature)
        if category_count > MAX_EXHAUSTIVE_CATEGORIES and len(condition.left_bins) > 1:
            return min(category_count / sample_size, 1), 0
        directions = self.refiner.grower.directions
        return 0, directions[condition.feature] if len(directions) and self._is_threshold(condition) else 0


def _take_distinct[Item](items: Iterable[Item], count: int) -> list[Item]:
    distinct: dict[Item, None] = {}
    for item in items:
        distinct[item] = None
        if len(distinct) == count:
            break
    return list(distinct)


def _create_plan(branches: Iterator[int], conditions: list[Condition]) -> Plan:
    """Convert the next subtree of a tree from the search."""
    if (branch := next(branches)) == LEAF_NODE:
        return [None]
    is_swapped, index = divmod(branch, len(conditions) + 1)
    first = _create_plan(branches, conditions)
    second = _create_plan(branches, conditions)
    return [conditions[index - 1], *(second + first if is_swapped else first + second)]
