"""The entry to the prediction kernel from DuckDB's threads. It reads their vectors and writes the result in place."""

import functools
import sys
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_binding import find_view_with_value
from duckdb_tree.data.column_views import STRING, Field, create_column_views
from duckdb_tree.data.dictionary import UNKNOWN_CATEGORY, CategoryDictionary, HashTable, read_column
from duckdb_tree.data.keys import MAX_INLINE_STRING_LENGTH
from duckdb_tree.interfaces.sql.c_api import api
from duckdb_tree.interfaces.sql.jobs import Job
from duckdb_tree.interfaces.sql.model_tasks import ModelTask
from duckdb_tree.interfaces.sql.result_types import LABEL, PROBABILITIES, PROBABILITY
from duckdb_tree.interfaces.sql.trampolines import ARGUMENTS_WORD, FALLBACK_WORD, JOB_ID_WORD
from duckdb_tree.interfaces.sql.vectors import (
    VectorChunk,
    bind_vectors,
    declare_api_function,
    get_struct_child,
    get_vector_data,
    get_vector_validity,
)
from duckdb_tree.model.signature import ModelSignature
from duckdb_tree.prediction.group_router import NO_GROUP
from duckdb_tree.prediction.grouped_traversal import CompiledGroups, predict_grouped_rows
from duckdb_tree.prediction.predictor import MAX_SMALL_CHUNK_ROWS, Predictor
from duckdb_tree.prediction.traversal import CompiledModel, PredictionOutputs, PredictionScratch, predict_rows
from duckdb_tree.runtime import intrinsics
from duckdb_tree.runtime.intrinsics import get_address, load_element, view_array
from duckdb_tree.runtime.jit import FALSE, Array, compile_c_function, jit_inline, to_int64
from duckdb_tree.runtime.packing import pack_arguments

_get_state = declare_api_function("scalar_function_get_state")
_get_chunk_size = declare_api_function("data_chunk_get_size")
_get_argument = declare_api_function("data_chunk_get_vector")
_make_validity_writable = declare_api_function("vector_ensure_validity_writable")
_assign_string = declare_api_function("vector_assign_string_element_len")
_get_list_child = declare_api_function("list_vector_get_child")
_reserve_list = declare_api_function("list_vector_reserve")
_set_list_size = declare_api_function("list_vector_set_size")

_REGRESSION_VALUE = -1  # the output kind that replaces LABEL for a regression model
_LABEL_FIELD = Field("label", pa.string(), STRING, 16)


class _ClassLabels(NamedTuple):
    """Each class's label in the three types of PREDICTION_TYPE."""

    strings: Array  # int64 (class_count, 2): a duckdb_string_t or, for a long label, its length and offset in `text`
    text: Array  # uint8: the concatenated labels
    integers: Array  # int64 (class_count,)
    doubles: Array  # float64 (class_count,)


class _LabelLookup(NamedTuple):
    """Maps the label argument of predict_proba to class indices."""

    column_views: Array  # COLUMN_VIEW_DTYPE (1,)
    hash_table: HashTable  # gives an id to each label text that the model has resolved
    class_by_label_id: Array  # uint32
    label_ids: Array  # float64 (vector_size,), scratch


class _KernelArguments(NamedTuple):
    output_kind: int
    max_row_count: int  # a larger chunk needs another `scratch`
    model: CompiledModel
    groups: CompiledGroups | None
    row_groups: Array  # int64 (vector_size,), scratch
    scratch: PredictionScratch
    incompatible_views: Array  # see ColumnBinding
    labels: _ClassLabels
    label_lookup: _LabelLookup
    classes: Array  # uint32, scratch: one for each row or, for maps, for each entry; empty for maps without groups
    first_indices: Array  # int64 (class_count,), scratch: where each label first occurs in the output


# Inferring the type of the arguments takes a tenth of a small query's time.
_kernel_by_predictor: WeakKeyDictionary[Predictor, Any] = WeakKeyDictionary()


def prepare_kernel(job: Job, output_kind: int, chunk: int) -> tuple[int, int, list[Any]]:
    """Return the addresses of a kernel and of one thread's arguments for it, and the objects that those point into."""
    assert isinstance(job.task, ModelTask)
    rows = VectorChunk(api.data_chunk_get_vector(chunk, 1), api.data_chunk_get_size(chunk))
    predictor = job.task.get_predictor(rows)
    predictor.binding.check_chunk(rows)
    signature = predictor.signature
    if output_kind != LABEL:
        signature.require_classifier()
    elif signature.is_regression:
        output_kind = _REGRESSION_VALUE
    groups = predictor.compiled_groups
    classes_per_map = predictor.compiled_model.node_values.shape[1] if groups else 0
    max_row_count = MAX_SMALL_CHUNK_ROWS if len(rows) <= MAX_SMALL_CHUNK_ROWS else api.vector_size()
    arguments = _KernelArguments(
        output_kind=output_kind,
        max_row_count=max_row_count,
        model=predictor.compiled_model,
        groups=groups,
        row_groups=np.empty(api.vector_size(), np.int64),
        scratch=predictor.create_scratch(max_row_count),
        incompatible_views=predictor.binding.incompatible_views.copy(),
        labels=_encode_class_labels(signature),
        label_lookup=_create_label_lookup(signature, output_kind, chunk),
        classes=np.empty(api.vector_size() * (classes_per_map if output_kind == PROBABILITIES else 1), np.uint32),
        first_indices=np.empty(len(signature.classes), np.int64),
    )
    buffer = pack_arguments(arguments)
    if (kernel := _kernel_by_predictor.get(predictor)) is None:
        kernel = _kernel_by_predictor[predictor] = _compile_kernel(intrinsics.register_type_name(arguments))
    return kernel.address, buffer.ctypes.data, [buffer, predictor]


def _create_label_lookup(signature: ModelSignature, output_kind: int, chunk: int) -> _LabelLookup:
    """Cover the labels in `chunk` and all that the model resolved before. Raises TreeError for an unknown label."""
    views = create_column_views([_LABEL_FIELD], [0], [True])
    dictionary = CategoryDictionary(1)
    class_by_label_id = np.empty(0, np.uint32)
    if output_kind == PROBABILITY:
        vector = api.data_chunk_get_vector(chunk, 2)
        views["values_address"] = api.vector_get_data(vector)
        views["validity_address"] = api.vector_get_validity(vector) or 0
        dictionary.encode_view(0, views, api.data_chunk_get_size(chunk))
        for label in dictionary.get_categories(0, _LABEL_FIELD).to_pylist():
            signature.find_class_index(label)  # adds it to class_index_by_label
        class_by_label = signature.class_index_by_label.copy()  # other threads add to it too
        label_ids = dictionary.encode_array(0, pa.array(list(class_by_label), pa.string())).astype(int)
        class_by_label_id = np.empty(len(class_by_label), np.uint32)
        class_by_label_id[label_ids] = list(class_by_label.values())
    return _LabelLookup(views, dictionary.hash_table, class_by_label_id, np.empty(api.vector_size()))


def _encode_class_labels(signature: ModelSignature) -> _ClassLabels:
    encoded_labels = [label.encode() for label in signature.classes]
    strings = bytearray()
    offset = 0
    for label in encoded_labels:
        payload = label if len(label) <= MAX_INLINE_STRING_LENGTH else bytes(4) + offset.to_bytes(8, sys.byteorder)
        strings += len(label).to_bytes(4, sys.byteorder) + payload.ljust(MAX_INLINE_STRING_LENGTH, b"\0")
        offset += len(label)
    text = np.frombuffer(bytearray(b"".join(encoded_labels)), np.uint8)
    return _ClassLabels(np.frombuffer(strings, np.int64).reshape(-1, 2), text, *signature.numeric_labels)


@functools.cache
def _compile_kernel(arguments_type_name: str) -> Any:
    """The kernel falls back to Python, which prepares it again, for another job, a larger chunk or a new label."""

    def execute_function(function_info: int, chunk: int, output: int) -> None:
        state = _get_state(function_info)
        row_count = _get_chunk_size(chunk)
        if not row_count:
            return
        job_ids = get_vector_data(_get_argument(chunk, 0))
        job_id = load_element(np.int64, state, JOB_ID_WORD)
        differing_bits = 0
        for row in range(row_count):
            differing_bits |= load_element(np.int64, job_ids, row) ^ job_id
        if not differing_bits:
            arguments = intrinsics.load_value(arguments_type_name, load_element(np.int64, state, ARGUMENTS_WORD))
            if row_count <= arguments.max_row_count and _predict_chunk(arguments, chunk, row_count, output):
                return
        intrinsics.call_function_pointer(load_element(np.int64, state, FALLBACK_WORD), function_info, chunk, output)

    return compile_c_function("void(int64, int64, int64)", execute_function)


@jit_inline
def _predict_chunk(arguments: _KernelArguments, chunk: int, row_count: int, output: int) -> bool:
    """Return False, without predicting, for a value of an incompatible type or a label that is not in the lookup."""
    bind_vectors(_get_argument(chunk, 1), arguments.incompatible_views)
    if find_view_with_value(arguments.incompatible_views, row_count) >= 0:
        return False
    bind_vectors(_get_argument(chunk, 1), arguments.scratch.column_views)
    class_count = arguments.model.node_values.shape[1]
    labels = arguments.labels
    output_kind = arguments.output_kind
    classes = arguments.classes[:0]
    requested_classes = arguments.classes[:0]
    values = arguments.label_lookup.label_ids[:0]
    text_vector = output
    if output_kind == LABEL:
        classes = arguments.classes[:row_count]
        text_vector = get_struct_child(output, 0)
    elif output_kind == _REGRESSION_VALUE:
        values = view_array(np.float64, get_vector_data(get_struct_child(output, 2)), row_count)
        text_vector = get_struct_child(output, 0)
        strings = view_array(np.int64, get_vector_data(text_vector), 2 * row_count)
        for word in range(len(strings)):
            strings[word] = 0
    elif output_kind == PROBABILITY:
        requested_classes = arguments.classes[:row_count]
        values = view_array(np.float64, get_vector_data(output), row_count)
        if not _look_up_labels(arguments.label_lookup, _get_argument(chunk, 2), requested_classes, output):
            return False
    else:
        _reserve_list(output, row_count * class_count)
        _set_list_size(output, row_count * class_count)
        list_entries = view_array(np.int64, get_vector_data(output), 2 * row_count)
        for row in range(row_count):
            list_entries[2 * row] = row * class_count  # the offset
            list_entries[2 * row + 1] = class_count  # the length
        classes = arguments.classes
        text_vector = get_struct_child(_get_list_child(output), 0)
        value_vector = get_struct_child(_get_list_child(output), 1)
        values = view_array(np.float64, get_vector_data(value_vector), row_count * class_count)

    outputs = PredictionOutputs(arguments.classes[:0], classes, requested_classes, values, arguments.first_indices[:0])
    entry_count = _predict_outputs(arguments.groups, arguments, row_count, outputs, output)

    if output_kind not in (PROBABILITY, _REGRESSION_VALUE):
        text_count = row_count if output_kind == LABEL else entry_count
        _write_label_texts(labels, classes, text_count, text_vector, arguments.first_indices)
    if output_kind == LABEL:
        integers = view_array(np.int64, get_vector_data(get_struct_child(output, 1)), row_count)
        doubles = view_array(np.float64, get_vector_data(get_struct_child(output, 2)), row_count)
        for row in range(row_count):
            integers[row] = labels.integers[classes[row]]
            doubles[row] = labels.doubles[classes[row]]
    return True


@jit_inline
def _predict_outputs(
    groups: CompiledGroups | None, arguments: _KernelArguments, row_count: int, outputs: PredictionOutputs, output: int
) -> int:
    """Return the number of entries that maps of the probabilities have."""
    if groups is None:
        predict_rows(arguments.model, arguments.scratch, row_count, outputs)
        return len(outputs.values)
    is_map = arguments.output_kind == PROBABILITIES
    row_groups = arguments.row_groups[:row_count]
    entry_count = predict_grouped_rows(groups, arguments.model, arguments.scratch, row_groups, outputs)
    if is_map:
        list_entries = view_array(np.int64, get_vector_data(output), 2 * row_count)
        offset = 0
        for row in range(row_count):
            list_entries[2 * row] = offset
            list_entries[2 * row + 1] = groups.groups[row_groups[row]].output_count
            offset += list_entries[2 * row + 1]
        _set_list_size(output, entry_count)
    if is_map or arguments.output_kind == PROBABILITY:
        _nullify_unmodeled_rows(row_groups, output)
    else:
        for field in range(3):
            _nullify_unmodeled_rows(row_groups, get_struct_child(output, field))
    return entry_count


@jit_inline
def _nullify_unmodeled_rows(row_groups: Array, vector: int) -> None:
    validity_address = 0
    for row in range(len(row_groups)):
        if row_groups[row] == NO_GROUP:
            if not validity_address:
                _make_validity_writable(vector)
                validity_address = get_vector_validity(vector)
            view_array(np.int64, validity_address, row // 64 + 1)[row // 64] &= ~(1 << row % 64)


@jit_inline
def _look_up_labels(lookup: _LabelLookup, label_vector: int, requested_classes: Array, output: int) -> bool:
    """Fill `requested_classes`, and make `output` NULL where the label is. Return False at an unknown label."""
    view = lookup.column_views[0]
    label_ids = lookup.label_ids[: len(requested_classes)]
    view.values_address = get_vector_data(label_vector)
    view.validity_address = get_vector_validity(label_vector)
    if read_column(view, to_int64(0), to_int64(0), lookup.hash_table, FALSE, label_ids):
        _make_validity_writable(output)
        validity = view_array(np.int64, get_vector_validity(output), (len(requested_classes) + 63) // 64)
        for word in range(len(validity)):
            validity[word] = load_element(np.int64, view.validity_address, word)
    for row in range(len(requested_classes)):
        if label_ids[row] == UNKNOWN_CATEGORY:
            return False
        requested_classes[row] = 0 if np.isnan(label_ids[row]) else lookup.class_by_label_id[int(label_ids[row])]
    return True


@jit_inline
def _write_label_texts(labels: _ClassLabels, classes: Array, count: int, vector: int, first_indices: Array) -> None:
    """Write the labels of `classes` or, if that is empty, all labels cyclically, to `count` elements of `vector`.

    A long label is copied into the vector once, and its later occurrences point to that copy.
    """
    strings = view_array(np.int64, get_vector_data(vector), 2 * count)
    for label in range(len(first_indices)):
        first_indices[label] = -1
    for index in range(count):
        label = classes[index] if len(classes) else index % len(first_indices)
        length = labels.strings[label, 0] & 0xFFFFFFFF
        if length <= MAX_INLINE_STRING_LENGTH:
            strings[2 * index] = labels.strings[label, 0]
            strings[2 * index + 1] = labels.strings[label, 1]
        elif first_indices[label] >= 0:
            first_index = first_indices[label]
            strings[2 * index] = strings[2 * first_index]
            strings[2 * index + 1] = strings[2 * first_index + 1]
        else:
            _assign_string(vector, index, get_address(labels.text) + labels.strings[label, 1], length)
            first_indices[label] = index
