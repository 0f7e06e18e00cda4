"""From a node table to a Model. Kernels check no bounds, so the validation here covers every index."""

import contextlib
import threading
from typing import Any

import pyarrow as pa

from duckdb_tree.errors import TreeError
from duckdb_tree.model.kinds import KINDS
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import KEY_COLUMN_NAME, ModelSet
from duckdb_tree.model.node_table.decoding import ROWS_PER_DECODE, decode_rows, read_lookup_lists
from duckdb_tree.model.node_table.derived_features import read_features
from duckdb_tree.model.node_table.grouped import find_key_column, read_model_set
from duckdb_tree.model.node_table.info import read_info
from duckdb_tree.model.node_table.naive_bayes import read_naive_bayes_columns
from duckdb_tree.model.node_table.schema import STREAM_STATE_SCHEMA
from duckdb_tree.model.node_table.structure import read_nodes, restore_outputs
from duckdb_tree.model.node_table.validation import require_columns, validate_outputs
from duckdb_tree.model.output import create_tree_output
from duckdb_tree.model.tree import concatenate_nodes
from duckdb_tree.runtime.heap import release_free_memory


def read_node_table(table: pa.Table) -> Model | ModelSet:
    reader = NodeTableReader()
    for batch in table.to_batches(ROWS_PER_DECODE):
        reader.append_batch(batch)
    return reader.build_model()


class NodeTableReader:
    """Accepts rows in any order and from any thread, column names in any case, and further columns.

    Rows are decoded as they arrive, since a node table is several times larger than its Model. Those with a `group_key`
    wait for the info of all groups. Only `build_model` raises errors.
    """

    def __init__(self) -> None:
        self._pending: list[pa.RecordBatch] = []
        self._pending_row_count = 0
        self._decoded: list[dict[str, Any]] = []
        self._info_texts: set[str] = set()
        self._lookup_lists: list[pa.Array] = []
        self._header: dict[str, Any] | None = None
        self._lock = threading.Lock()

    def append_batch(self, batch: pa.RecordBatch) -> None:
        with self._lock:
            self._pending.append(batch)
            self._pending_row_count += len(batch)
            if self._pending_row_count < ROWS_PER_DECODE or _has_group_key(batch):
                return
            batches = self._pending
            self._pending = []
            self._pending_row_count = 0
        with contextlib.suppress(TreeError):  # the info may be in a later batch
            self._decode_batches(batches)
            return
        with self._lock:
            self._pending[:0] = batches

    def build_model(self) -> Model | ModelSet:
        """Call it once, after the last batch."""
        if self._pending_row_count or any(map(len, self._pending)):
            if _has_group_key(self._pending[0]) and (column := find_key_column(table := _create_table(self._pending))):
                self._pending = []
                return read_model_set(table, column)
            self._decode_batches(self._pending)
        if not self._decoded:
            raise TreeError("the model has no rows", "pass the node table that training returned")
        header = read_info(self._info_texts)
        self._pending = []
        columns = concatenate_nodes(self._decoded)
        self._decoded = []
        if stored_features := header.pop("stored_features"):
            header["features"] = read_features(stored_features, pa.concat_arrays(self._lookup_lists))
        allow_multiway = KINDS[header["kind"]].allows_multiway_splits
        features = header["features"]
        nodes, categories = read_nodes(columns, header.pop("tree_count"), features, allow_multiway=allow_multiway)
        nodes = restore_outputs(nodes, header, columns.get("stored_value"))
        validate_outputs(nodes, header, columns["node_id"], columns.get("stored_value"))
        release_free_memory(nodes.node_count)
        if "likelihoods" in columns:
            header["output"] = create_tree_output(read_naive_bayes_columns(columns, features, nodes.class_count))
        return Model(
            **header,
            categories=categories,
            nodes=nodes,
            conditions=columns["condition"],
            learner_state={name: columns[name] for name in STREAM_STATE_SCHEMA.names if name in columns},
            stored_tree_ids=columns["tree_id"][nodes.roots],
            stored_node_ids=columns["node_id"],
        )

    def _decode_batches(self, batches: list[pa.RecordBatch]) -> None:
        table = _create_table(batches)
        with self._lock:
            self._info_texts.update(map(str, table["info"].drop_null().to_pylist()))
            header = self._header = self._header or read_info(self._info_texts)  # first: other formats differ
        try:
            columns = decode_rows(table, header)
            if header["stored_features"]:
                self._lookup_lists.append(read_lookup_lists(table).drop_null())
            self._decoded.append(columns)
        except TreeError:
            read_info(self._info_texts)  # a second model explains the error better
            raise


def _has_group_key(batch: pa.RecordBatch) -> bool:
    return KEY_COLUMN_NAME in map(str.lower, batch.schema.names)


def _create_table(batches: list[pa.RecordBatch]) -> pa.Table:
    table = pa.Table.from_batches(batches)
    table = table.rename_columns([name.lower() for name in table.column_names])
    require_columns(table.column_names, ["node_id", "info"])
    return table
