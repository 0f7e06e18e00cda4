"""The base class of an estimator without a target, with the methods and signs of scikit-learn's outlier detectors."""

import numbers
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.estimators import scoring
from duckdb_tree.interfaces.estimators.base import NodeTableEstimator
from duckdb_tree.runtime.jit import Array

_DEFAULT_OFFSET = -0.6  # typical rows have an anomaly score of about 0.5
_MAX_CONTAMINATION = 0.5


class NodeTableOutlierDetector(OutlierMixin, NodeTableEstimator):
    contamination: Any

    def fit(self, X: Any, y: Any = None) -> Self:
        """`y` is ignored."""
        with self._translate_errors():
            contamination = self._parse_contamination()
            self._fit_columns(X, {})
        self.offset_ = _DEFAULT_OFFSET
        if contamination:
            self.offset_ = float(np.quantile(self.score_samples(X), contamination))
        return self

    def score_samples(self, X: Any) -> Array:
        """Return float64 (row_count,): minus the anomaly score, so lower is more unusual."""
        return -self._score_rows(scoring.predict_numbers, X)

    def decision_function(self, X: Any) -> Array:
        """Return float64 (row_count,), which is negative for outliers."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Array:
        """Return int64 (row_count,): 1 for an inlier, and -1 for an outlier or a row whose group has no model."""
        return np.where(self.decision_function(X) >= 0, 1, -1)

    def _parse_contamination(self) -> float | None:
        if self.contamination in (None, "auto"):
            return None
        if not isinstance(self.contamination, numbers.Real) or not 0 < float(self.contamination) <= _MAX_CONTAMINATION:
            hint = f"pass 'auto', or a fraction above 0 and at most {_MAX_CONTAMINATION}"
            raise TreeError(f"contamination cannot be {self.contamination!r}", hint)
        return float(self.contamination)
