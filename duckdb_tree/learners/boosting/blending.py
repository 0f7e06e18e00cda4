"""Chooses the weights of an average of trials, by greedy selection with replacement (Caruana and others, 2004)."""

from collections import Counter
from collections.abc import Sequence

from duckdb_tree.learners.boosting.early_stopping import Trial
from duckdb_tree.learners.boosting.problem import Problem
from duckdb_tree.learners.boosting.shard import BoostingShard


def weigh_trials(problem: Problem, trials: Sequence[Trial], share_count: int) -> list[tuple[Trial, float]]:
    """Return the trials that get a share, the heaviest first. The last trial's runs must still be on the shards."""
    by_loss = sorted(trials, key=lambda trial: trial.loss)
    shares = by_loss[:1]
    while len(shares) < share_count and len(trials) > 1:
        shares.append(min(by_loss, key=lambda trial: _sum_losses(problem, [*shares, trial])))
    return [(trial, count / len(shares)) for trial, count in Counter(shares).most_common()]


def _sum_losses(problem: Problem, shares: Sequence[Trial]) -> int:
    total = 0
    for slot, scores_ids in enumerate(zip(*(trial.scores_ids for trial in shares), strict=True)):
        terms = [(scores_id, 1 / len(shares)) for scores_id in scores_ids]
        total += problem.shards.query_shards(BoostingShard.sum_validation_losses, slot, terms)
    return total
