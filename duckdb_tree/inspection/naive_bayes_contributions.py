"""Feature attribution in naive Bayes leaves."""

import numpy as np

from duckdb_tree.model.naive_bayes import NaiveBayesLeaves
from duckdb_tree.runtime.jit import Array

_MIN_LOG_ODDS_CHANGE = 1e-6  # below it, the sigmoid's derivative replaces the difference quotient


def compute_contributions(log_priors: Array, log_likelihoods: Array, entries: Array, classes: Array) -> Array:
    """Apportion each row's posterior minus its prior among the features, by their terms in the change of log odds.

    `log_priors` is (row_count, class_count), and `classes` (row_count,) has the class to explain. `entries` and the
    result are (row_count, input_count); an entry is a row of `log_likelihoods`, or -1 if the leaf ignores the value.
    """

    def get_log_likelihoods(input_index: int) -> Array:
        return np.where(entries[:, input_index, None] >= 0, log_likelihoods[entries[:, input_index]], 0)

    log_joint = log_priors + sum(map(get_log_likelihoods, range(entries.shape[1])))
    is_explained = np.arange(log_joint.shape[1]) == classes[:, None]
    # Weighting each other class by the logarithmic mean of its prior and posterior probability among the other
    # classes makes the terms sum exactly to the change of log odds.
    before, after = (log_softmax(np.where(is_explained, -np.inf, scores)) for scores in (log_priors, log_joint))
    log_ratios = np.maximum(np.abs(np.where(is_explained, 0, after) - np.where(is_explained, 0, before)), 1e-300)
    logarithmic_means = np.exp(np.maximum(before, after)) * -np.expm1(-log_ratios) / log_ratios
    class_coefficients = is_explained - logarithmic_means / logarithmic_means.sum(axis=1, keepdims=True)
    log_odds_terms = np.zeros(entries.shape)
    for input_index in range(entries.shape[1]):
        log_odds_terms[:, input_index] = (get_log_likelihoods(input_index) * class_coefficients).sum(axis=1)

    prior, posterior = (np.exp(log_softmax(scores)[is_explained]) for scores in (log_priors, log_joint))
    change = log_odds_terms.sum(axis=1)
    slope = np.divide(posterior - prior, change, out=prior * (1 - prior), where=np.abs(change) > _MIN_LOG_ODDS_CHANGE)
    return log_odds_terms * slope[:, None]


def compute_mutual_information(leaves: NaiveBayesLeaves, class_probabilities: Array) -> Array:
    """Return (table_count,) bits between feature and class. `class_probabilities` is (leaf_count, class_count)."""
    table_offsets = leaves.entry_counts.cumsum() - leaves.entry_counts
    leaf_by_entry = np.arange(len(class_probabilities)).repeat(leaves.table_counts).repeat(leaves.entry_counts)
    log_totals = np.logaddexp.reduceat(leaves.log_likelihoods, table_offsets)  # tempered tables do not sum to 1
    log_likelihoods = leaves.log_likelihoods - log_totals.repeat(leaves.entry_counts, axis=0)
    joint = class_probabilities[leaf_by_entry] * np.exp(log_likelihoods)
    log_marginals = np.log(np.maximum(joint.sum(axis=1, keepdims=True), 1e-300))
    entry_terms = (joint * (log_likelihoods - log_marginals)).sum(axis=1)
    return np.add.reduceat(entry_terms, table_offsets).clip(0) / np.log(2)


def log_softmax(scores: Array) -> Array:
    """Normalize each row of (row_count, class_count) `scores` to log probabilities."""
    shifted = scores - scores.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
