"""Ridge regression on the elements of documents, for several sets of rows and several targets at once."""

import numpy as np

from duckdb_tree.features.lists import EncodedLists
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array, jit_kernel

_PENALTY = 2.0  # in rows, for documents whose vectors have a length of about 1
_ITERATION_COUNT = 12


def fit_element_weights(
    lists: EncodedLists, element_count: int, row_weights: Array, residual_sums: Array, context: ExecutionContext
) -> Array:
    """Return float64 (element_count, problem_count) weights for `compute_scores`, by conjugate gradients.

    `row_weights` and `residual_sums` are C-contiguous float64 (list_count, problem_count): the weight of each
    document's rows, and their weighted sum of the centered target.
    """
    lengths = np.maximum(np.diff(lists.offsets), 1)[:, None]
    document_counts = np.bincount(lists.indices, minlength=element_count)
    # A rare element may have a larger weight. That equals scaling it by its inverse document frequency.
    squared_idf = np.square(1 + np.log((1 + len(lengths)) / (1 + document_counts))).round(3)
    mean_squared_idf = (squared_idf * document_counts).sum() / max(len(lists.indices), 1)
    penalties = (_PENALTY * round(mean_squared_idf or 1, 3) / squared_idf)[:, None]
    document_factors = row_weights / lengths

    def sum_by_element(document_values: Array) -> Array:
        sums = np.zeros((element_count, document_values.shape[1]))
        _scatter_documents(lists, document_values, sums)
        return sums

    residuals = sum_by_element(residual_sums / np.sqrt(lengths))
    diagonal = sum_by_element(document_factors) + penalties  # the preconditioner
    weights = np.zeros_like(residuals)
    direction = residuals / diagonal
    alignment = (residuals * direction).sum(axis=0)
    for _ in range(_ITERATION_COUNT):
        context.raise_if_cancelled()
        product = penalties * direction
        _accumulate_normal_product(lists, document_factors, direction, np.empty(len(alignment)), product)
        step = _divide_or_zero(alignment, (direction * product).sum(axis=0))
        weights += step * direction
        residuals -= step * product
        previous_alignment = alignment
        alignment = (residuals * residuals / diagonal).sum(axis=0)
        direction = residuals / diagonal + _divide_or_zero(alignment, previous_alignment) * direction
    return weights


def _divide_or_zero(numerators: Array, denominators: Array) -> Array:
    return np.divide(numerators, denominators, out=np.zeros_like(numerators), where=denominators > 0)


@jit_kernel
def _scatter_documents(lists: EncodedLists, document_values: Array, out: Array) -> None:
    for document in range(len(document_values)):
        values = document_values[document]
        for element in lists.indices[lists.offsets[document] : lists.offsets[document + 1]]:
            for problem in range(len(values)):
                out[element, problem] += values[problem]


@jit_kernel
def _accumulate_normal_product(
    lists: EncodedLists, document_factors: Array, vectors: Array, scratch: Array, out: Array
) -> None:
    """Add Xᵀ diag(document_factors) X `vectors` to `out`, where X has a 1 for each element of each document."""
    for document in range(len(document_factors)):
        elements = lists.indices[lists.offsets[document] : lists.offsets[document + 1]]
        for problem in range(len(scratch)):
            scratch[problem] = 0.0
        for element in elements:
            for problem in range(len(scratch)):
                scratch[problem] += vectors[element, problem]
        for problem in range(len(scratch)):
            scratch[problem] *= document_factors[document, problem]
        for element in elements:
            for problem in range(len(scratch)):
                out[element, problem] += scratch[problem]
