"""Cross-validation of any batch learner, on a dataset that is read and binned once."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from duckdb_tree.data.arrow import ArrowChunk
from duckdb_tree.data.casts import canonicalize_label
from duckdb_tree.data.column_roles import EXPOSURE, ORDER
from duckdb_tree.data.column_types import Column
from duckdb_tree.evaluation.decoded_rows import accept_decoded_numbers, create_chunk, encode_numbers, split_into_batches
from duckdb_tree.evaluation.folds import assign_periods
from duckdb_tree.evaluation.metrics import ClassificationMetrics, RegressionMetrics, Targets, choose_positive_class
from duckdb_tree.evaluation.schemas import FOLD_METRICS_SCHEMA
from duckdb_tree.features.base import Feature
from duckdb_tree.features.lists import ListElements
from duckdb_tree.learners.base import BatchLearner
from duckdb_tree.learners.child_context import ChildContext
from duckdb_tree.learners.registry import BATCH_LEARNERS, DEFAULT_KIND, FOLD_OPTIONS, parse_learner
from duckdb_tree.model.model import Model
from duckdb_tree.options import Options
from duckdb_tree.prediction.intervals import IntervalPredictor
from duckdb_tree.prediction.predictor import Predictor
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.dataset import BinnedDataset
from duckdb_tree.training.growth.sampling import assign_folds, find_selected_rows
from duckdb_tree.training.subset import select_rows

_EMPTY = np.empty(0)
_MAX_CONCURRENT_CELLS = 2_000_000  # rows times features, up to which one model does not keep several threads busy


class CrossValidator:
    """`arguments` are the user's: `kind`, the options of the folds, and those of that learner."""

    def __init__(self, arguments: Mapping[str, Any], session_time_zone: str) -> None:
        self._spec, self.options = parse_learner(arguments, BATCH_LEARNERS, DEFAULT_KIND, session_time_zone)
        # An NBTree has folds of its own. Boosting validates by fold_by or order_by within its training rows.
        reset_names = {"folds", *set(FOLD_OPTIONS).difference(self._spec.option_names)}
        learner_options = replace(self.options, **Options().select_values([*reset_names]))
        self.learner: BatchLearner = self._spec.load_class()(learner_options)
        self.requirements = replace(
            self.learner.requirements, needs_row_hashes=True, needs_observations=True, needs_codes=True
        )

    def validate_dataset(
        self, dataset: BinnedDataset, context: ExecutionContext, source_class_counts: Sequence[int] = ()
    ) -> pa.RecordBatch:
        """Return a row of FOLD_METRICS_SCHEMA for each fold. The dataset must meet `requirements`.

        For a group that has all classes of its source, `source_class_counts` selects the positive class.
        """
        class_counts = dataset.target_summary.get("class_counts", ())
        has_all_classes = len(class_counts) == len(source_class_counts)
        positive_class = choose_positive_class(source_class_counts if has_all_classes else class_counts)
        assert dataset.target
        if self.options.label and (label := canonicalize_label(self.options.label, dataset.target.column)):
            positive_class = dataset.target.classes.index(label) if label in dataset.target.classes else None
        options = self.options
        context.progress = 0.0
        parts = _assign_parts(dataset, options, context)
        has_replicas = not dataset.source_row_counts.all()
        is_weighted = options.weighted_metrics or has_replicas
        test_dataset = _restore_exposed_targets(dataset, context)
        if not is_weighted:
            test_dataset = replace(test_dataset, weights=dataset.source_row_counts)
        if has_replicas:  # a fold's model cannot count source rows whose replicas are in several folds
            dataset = replace(dataset, source_row_counts=dataset.source_row_counts[:0])

        def validate_fold(fold: int, thread_count: int = 1) -> dict[str, Any]:
            fold_context = ChildContext(context, thread_count, progress_share=1 / options.folds)
            row_mask = context.allocate_array(len(parts), np.bool_)
            if options.order_by:  # the first period is never tested
                test_part = fold + 1
                np.less(parts, test_part, out=row_mask)
            else:
                test_part = fold
                np.not_equal(parts, test_part, out=row_mask)
            model = self._fit_fold(dataset, find_selected_rows(row_mask, context), fold_context)
            test_rows = find_selected_rows(np.equal(parts, test_part, out=row_mask), context)
            metrics = _evaluate_fold(model, test_dataset, test_rows, positive_class, fold_context)
            if len(test_dataset.source_row_counts):
                metrics["row_count"] = int(test_dataset.source_row_counts[test_rows].sum())
            return {"fold": fold + 1, **metrics}

        # The folds of a small dataset get a thread each, except for a last one that would run alone.
        folds = range(options.folds)
        cell_count = dataset.binned_features.size
        concurrent_count = len(folds)
        if cell_count > _MAX_CONCURRENT_CELLS:
            concurrent_count = 0
        elif len(folds) % context.thread_count == 1:
            concurrent_count -= 1
        results = context.parallel_map(validate_fold, folds[:concurrent_count], 50 * cell_count)
        results += [validate_fold(fold, context.thread_count) for fold in folds[concurrent_count:]]
        return pa.RecordBatch.from_pylist(results, FOLD_METRICS_SCHEMA)

    def _fit_fold(self, dataset: BinnedDataset, rows: Array, context: ExecutionContext) -> Model:
        learner = self.learner
        if not learner.needs_row_hashes:
            dataset = replace(dataset, row_hashes=_EMPTY)
        return learner.fit_subset(select_rows(dataset, rows, learner.options, context), context)


def _restore_exposed_targets(dataset: BinnedDataset, context: ExecutionContext) -> BinnedDataset:
    """Return a dataset for evaluation, with the source's targets and weights instead of rates."""
    if (exposures := dataset.auxiliary_values.get(EXPOSURE)) is None:
        return dataset
    statistics = dataset.row_statistics
    targets = np.multiply(statistics.target_values, exposures, out=context.allocate_array(len(exposures), np.float64))
    weights = np.divide(dataset.weights, exposures, out=context.allocate_array(len(exposures), np.float64))
    return replace(dataset, row_statistics=statistics._replace(target_values=targets), weights=weights)


def _assign_parts(dataset: BinnedDataset, options: Options, context: ExecutionContext) -> Array:
    """Return uint8 (row_count,): each row's period with `order_by`, and otherwise its fold."""
    if not options.order_by:
        source_values = _select_source_values(dataset, context)
        return assign_folds(source_values, options.folds, options.seed, context, by_group=bool(options.fold_by))
    periods, scratch = (context.allocate_array(dataset.row_count, dtype) for dtype in (np.uint8, np.float64))
    assign_periods(scratch, dataset.auxiliary_values[ORDER], options.folds, periods)
    return periods


def _select_source_values(dataset: BinnedDataset, context: ExecutionContext) -> BinnedDataset:
    """Return a dataset without numerical bins and quantized values, so that no learner's options affect its folds."""
    statistics = dataset.row_statistics
    # `row_hashes` stands for the numerical features, and a presorted feature's bins are not read.
    binnings = [replace(binning, is_presorted=not _decides_folds(binning.column)) for binning in dataset.binnings]
    columns = [values for values in (statistics.target_values, dataset.weights) if len(values)]
    stacked = context.allocate_array((len(columns), dataset.row_count), np.float64)
    for index, values in enumerate(columns):
        stacked[index] = values
    statistics = statistics._replace(quantized_values=np.empty((dataset.row_count, 0), np.int64))
    return replace(dataset, binnings=binnings, presorted_values=stacked, row_statistics=statistics)


def _decides_folds(column: Column) -> bool:
    """Learners differ in their indicators of words and elements, for which the codes in `row_hashes` stand."""
    return column.is_categorical and not (isinstance(column, Feature) and isinstance(column.transform, ListElements))


def _evaluate_fold(
    model: Model, dataset: BinnedDataset, rows: Array, positive_class: int | None, context: ExecutionContext
) -> dict[str, Any]:
    """Return the metrics of `predict` on the test rows. The model may lack some of the dataset's classes."""
    assert dataset.target
    classes = dataset.target.classes
    statistics = dataset.row_statistics
    lock = threading.Lock()
    class_indices = np.isin(classes, model.classes).nonzero()[0].astype(np.uint32)

    def expand_classes(values: Any) -> Array:
        if len(model.classes) == len(classes):
            return values
        expanded = np.zeros((*values.shape[:-1], len(classes)))
        expanded[..., class_indices] = values
        return expanded

    prior = expand_classes(model.compute_prior())
    metrics: ClassificationMetrics | RegressionMetrics
    if classes:
        metrics = ClassificationMetrics(classes, prior, positive_class)
    else:
        metrics = RegressionMetrics(prior, model.loss, model.output.compute_baseline_prediction(model))
    index_by_name = {binning.column.name: index for index, binning in enumerate(dataset.binnings)}
    decoders = [
        _create_decoder(dataset, index_by_name[feature.name])
        if feature.name in index_by_name
        else _create_learned_decoder(dataset, feature)
        for feature in (model.features[index] for index in model.used_features.tolist())
    ]
    if model.exposure_column:
        decoders.append(lambda rows: pa.array(dataset.auxiliary_values[EXPOSURE].take(rows)))
    scale_decoders = {
        column.name: _create_decoder(dataset, index_by_name[column.name]) for column in model.scale_columns
    }
    features = [
        Column(item.name, "VARCHAR", True) if item.is_categorical else Column(item.name, item.sql_type)
        for item in model.features
    ]
    model = accept_decoded_numbers(replace(model, features=features))
    predictor = Predictor(model, create_chunk(model, [decode(rows[:0]) for decode in decoders], 0).get_fields())

    def create_scale_chunk(indices: Array) -> ArrowChunk:
        columns = {name: decode(indices) for name, decode in scale_decoders.items()}
        return ArrowChunk(pa.record_batch(columns | {"__tree_padding": pa.nulls(len(indices))}).to_struct_array())

    interval_predictor = IntervalPredictor.for_evaluation(model, create_scale_chunk(rows[:0]).get_fields())

    def evaluate_batch(batch: slice) -> None:
        indices = rows[batch].astype(np.int64)
        chunk = create_chunk(model, [decode(indices) for decode in decoders], len(indices))
        weights = dataset.weights[indices].astype(np.float64) if len(dataset.weights) else np.ones(len(indices))
        if isinstance(metrics, RegressionMetrics):
            values = predictor.predict_values(chunk)
            exposures = predictor.read_exposures(chunk)
            if interval_predictor:
                intervals = interval_predictor.compute_intervals(create_scale_chunk(indices), values[:, 0])
                with lock:
                    metrics.add_intervals(Targets(statistics.target_values[indices], weights), *intervals)
            with lock:
                metrics.add_batch(Targets(statistics.target_values[indices], weights), values, exposures)
        else:
            predicted, values = predictor.predict_classes_and_values(chunk)
            targets = Targets(statistics.labels[indices].astype(np.int64), weights)
            with lock:
                metrics.add_batch(targets, expand_classes(values), class_indices[predicted])

    context.parallel_map(evaluate_batch, split_into_batches(model, len(rows)), 50 * len(rows) * model.tree_count)
    return metrics.compute_metrics()


def _create_learned_decoder(dataset: BinnedDataset, feature: Column) -> Callable[[Array], pa.Array]:
    """Return a function from row indices to the values that the fold's own lookup table gives them."""
    assert isinstance(feature, Feature)
    index_by_column = {coded.column: index for index, coded in enumerate(dataset.coded_columns)}
    indices = [index_by_column[column] for column in feature.transform.inputs]

    def decode_rows(rows: Array) -> pa.Array:
        arrays = [dataset.coded_columns[index].decode_values(dataset.codes[index].take(rows)) for index in indices]
        return feature.transform.compute_arrays(arrays, [feature.part])[0].cast(pa.float64())

    return decode_rows


def _create_decoder(dataset: BinnedDataset, feature: int) -> Callable[[Array], pa.Array]:
    """Return a function from row indices to values that the model treats as it does the rows' own.

    No threshold lies inside a bin, so any value of a bin stands for all.
    """
    binning = dataset.binnings[feature]
    bins = dataset.binned_features[feature]
    is_float32 = binning.column.sql_type == "FLOAT"
    if binning.is_presorted:
        values = dataset.presorted_values[sum(other.is_presorted for other in dataset.binnings[:feature])]
        return lambda rows: encode_numbers(values.take(rows), is_float32)
    if binning.column.is_categorical:
        unseen_text = max(binning.categories, key=len, default="") + "?"
        value_by_bin = pa.array([*binning.categories, *[unseen_text] * binning.has_infrequent, None], pa.string())
    else:
        value_by_bin = encode_numbers(np.append(binning.max_values, np.nan), is_float32)
    return lambda rows: value_by_bin.take(bins.take(rows))
