"""The base classes of the estimators. SQL's functions train, and the kernels behind SQL's `predict` score."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from duckdb_tree.data.casts import format_values
from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.estimators import scoring
from duckdb_tree.interfaces.estimators.frames import (
    Frame,
    convert_column,
    find_categorical_indices,
    read_frame,
    validate_names,
)
from duckdb_tree.interfaces.estimators.parameters import (
    convert_parameter,
    format_python_argument,
    get_parameter_name,
    resolve_thread_count,
)
from duckdb_tree.interfaces.estimators.queries import call_table_function
from duckdb_tree.learners.registry import LearnerSpec
from duckdb_tree.options import Options
from duckdb_tree.runtime.jit import Array


class NodeTableEstimator(BaseEstimator):
    """An estimator with or without a target. Decorate a concrete subclass with `generate_parameters`."""

    _omitted_options: ClassVar[tuple[str, ...]] = ()
    _learner: ClassVar[LearnerSpec]
    _option_names: ClassVar[list[str]]
    n_jobs: int | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "node_table_")

    @property
    def feature_importances_(self) -> Array:
        """float64 (n_features_in_,): the `tree_importance` of each column of X, averaged over any groups."""
        check_is_fitted(self)
        rows = call_table_function("tree_importance", self.node_table_, {}, resolve_thread_count(self.n_jobs))
        indices = pc.index_in(rows["feature"], pa.array(self._column_names))
        importances = np.bincount(indices.to_numpy(), rows["importance"].to_numpy(), self.n_features_in_)
        return importances / (importances.sum() or 1)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """scikit-learn's convention for invalid input is ValueError."""
        try:
            yield
        except TreeError as error:
            raise ValueError(f"{type(self).__name__}: {error.format_message(format_python_argument)}") from None

    def _fit_columns(self, X: Any, columns: dict[str, tuple[str, pa.Array]], **fixed_options: Any) -> None:
        """`columns` has the preferred name and the values of further columns, by the SQL parameter that names them."""
        values = {name: getattr(self, get_parameter_name(name)) for name in self._option_names}
        arguments = {name: convert_parameter(value) for name, value in values.items() if value is not None}
        arguments |= fixed_options
        options = Options.parse_arguments(arguments)

        frame = read_frame(X)
        if not frame.column_count:
            raise TreeError("X has no columns", "pass at least one")
        names = frame.names or [f"x{index}" for index in range(frame.column_count)]
        validate_names(names)
        if categorical_names := [names[index] for index in find_categorical_indices(X)]:
            arguments["categorical"] = [*options.categorical, *categorical_names]
        named_by_options = {fold_case(value) for value in arguments.values() if isinstance(value, str)}
        unread_names = set(map(fold_case, options.exclude)) - named_by_options
        table = frame.convert_table(names, lambda name: fold_case(name) not in unread_names)

        for parameter, (preferred_name, array) in columns.items():
            if len(array) != frame.row_count:
                reason = f"X has {frame.row_count:,} rows, but the {parameter} has {len(array):,}"
                raise TreeError(reason, "pass one value for each row")
            arguments[parameter] = _choose_unused_name(preferred_name, table.column_names)
            table = table.append_column(arguments[parameter], array)

        thread_count = resolve_thread_count(self.n_jobs)
        node_table = call_table_function(self._learner.train_function, table, arguments, thread_count)
        self._scorer = scoring.TableScorer(node_table)
        self._column_names = names
        self.node_table_ = node_table
        self.n_features_in_ = frame.column_count
        if frame.names:
            self.feature_names_in_ = np.array(names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_

    def _score_rows(self, function: scoring.ChunkFunction, X: Any) -> Array:
        check_is_fitted(self)
        with self._translate_errors():
            frame = read_frame(X)
            if not frame.row_count:
                raise TreeError("X has no rows", "pass at least one")
            is_read = self._scorer.is_numeric_input if _is_probe_row(X) else self._scorer.is_input
            table = frame.convert_table(self._name_columns(frame), is_read)
            return self._scorer.score_table(function, table, resolve_thread_count(self.n_jobs))

    def _name_columns(self, frame: Frame) -> list[str]:
        """Columns are matched by name if they have names here and had them in `fit`, and otherwise by position."""
        if frame.names and hasattr(self, "feature_names_in_"):
            return frame.names
        if frame.column_count != self.n_features_in_:
            expectation = f"{type(self).__name__} is expecting {self.n_features_in_} features as input"
            raise TreeError(f"X has {frame.column_count} features, but {expectation}", "pass the columns of fit")
        return self._column_names


class SupervisedEstimator(NodeTableEstimator):
    weight: str | None

    def _read_target(self, y: Any) -> Array:
        """Return (row_count,) values. As elsewhere in scikit-learn, none may be missing."""
        if y is None:
            raise TreeError("fit requires y to be passed, but the target y is None", "pass a value for each row")
        return column_or_1d(check_array(y, dtype=None, ensure_2d=False, input_name="y"), warn=True)

    def _fit_target(self, X: Any, y: Any, target: pa.Array, sample_weight: Any, task: str) -> None:
        """The target keeps the name of a Series `y`, under which `tree_evaluate` looks for it."""
        name = getattr(y, "name", None)
        columns = {"target": (name if name and isinstance(name, str) else "target", target)}
        if sample_weight is not None:
            if self.weight is not None:
                raise TreeError(f"sample_weight and weight={self.weight!r} exclude each other", "omit one of them")
            columns["weight"] = "sample_weight", _convert_weights(sample_weight)
        self._fit_columns(X, columns, task=task)


class NodeTableClassifier(ClassifierMixin, SupervisedEstimator):
    _omitted_options = ("task", "quantile", "tweedie_power", "exposure")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        with self._translate_errors():
            labels = self._read_target(y)
            target = convert_column(labels, "y")
            if target.null_count:
                raise TreeError(f"y has {target.null_count:,} missing values", "omit those rows")
            classes = np.sort(pc.unique(target).to_numpy(zero_copy_only=False).astype(labels.dtype))
            if classes.dtype.kind == "f" and type_of_target(classes) == "continuous":
                raise TreeError("Unknown label type: y is continuous", "pass classes, or use a regressor")
            self._fit_target(X, y, target, sample_weight, "classification")

        # The model orders its classes as text, and lacks those whose rows all have weight 0.
        signature = self._scorer.signature
        texts = format_values(convert_column(classes, "y"), signature.target)
        index_by_text = {text: index for index, text in enumerate(texts)}
        self._class_indices = np.array([index_by_text[text] for text in signature.classes])
        self.classes_ = classes
        return self

    def predict(self, X: Any) -> Array:
        """Return (row_count,) members of `classes_`."""
        model_indices = self._score_rows(scoring.predict_class_indices, X)
        return self.classes_[self._class_indices][model_indices]

    def predict_proba(self, X: Any) -> Array:
        """Return float64 (row_count, class_count) probabilities, in the order of `classes_`."""
        model_probabilities = self._score_rows(scoring.predict_probabilities, X)
        if np.array_equal(self._class_indices, np.arange(len(self.classes_))):
            return model_probabilities
        probabilities = np.zeros((len(model_probabilities), len(self.classes_)))
        probabilities[:, self._class_indices] = model_probabilities
        return probabilities


class NodeTableRegressor(RegressorMixin, SupervisedEstimator):
    _omitted_options = ("task", "class_weight", "criterion", "label")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        with self._translate_errors():
            target = check_array(self._read_target(y), dtype=np.float64, ensure_2d=False, input_name="y")
            self._fit_target(X, y, pa.array(target), sample_weight, "regression")
        return self

    def predict(self, X: Any) -> Array:
        """Return float64 (row_count,)."""
        return self._score_rows(scoring.predict_numbers, X)


def _is_probe_row(X: Any) -> bool:
    """MAPIE tests whether an estimator is fitted by predicting one row of zeros, also in columns of text and dates."""
    return isinstance(X, np.ndarray) and X.dtype == np.float64 and len(X) == 1 and not X.any()


def _convert_weights(sample_weight: Any) -> pa.Array:
    weights = check_array(sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.ndim != 1:
        raise TreeError(f"sample_weight has shape {weights.shape}", "pass one weight for each row")
    return pa.array(weights)


def _choose_unused_name(name: str, used_names: Sequence[str]) -> str:
    folded_names = set(map(fold_case, used_names))
    while fold_case(name) in folded_names:
        name += "_"
    return name
