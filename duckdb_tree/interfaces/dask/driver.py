"""From a Parquet glob to a node table, with the same learners and stages as on one machine."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import duckdb
import pyarrow as pa
from distributed import Client

from duckdb_tree.data.column_roles import ColumnRoles, assign_column_roles
from duckdb_tree.errors import Argument, TreeError, suggest_name
from duckdb_tree.features.expansion import expand_column
from duckdb_tree.interfaces.dask.parquet_files import partition_files
from duckdb_tree.interfaces.dask.pause_monitor import PauseMonitor
from duckdb_tree.interfaces.dask.remote import RemoteSampler, RemoteSplitter, RemoteStatisticsSource
from duckdb_tree.interfaces.dask.secret import Secret
from duckdb_tree.interfaces.dask.shard import Shard, ShardSpec
from duckdb_tree.interfaces.dask.worker_group import WorkerGroup, check_worker_versions, is_done, wait_for_workers
from duckdb_tree.learners.base import DistributedLearner
from duckdb_tree.learners.cart import reject_local_tree_options
from duckdb_tree.learners.registry import LearnerSpec
from duckdb_tree.model.model import Model
from duckdb_tree.model.node_table.writer import write_node_table
from duckdb_tree.runtime.context import ExecutionContext
from duckdb_tree.runtime.cpus import get_cpu_count
from duckdb_tree.training.binning.bin_mapper import MAX_AUTO_PRESORTED_VALUES, BinMapper
from duckdb_tree.training.dataset import DatasetMetadata, DatasetPartition, fit_metadata

_BINNING_THREAD_COUNT = 16  # each thread only waits for one column's statistics


def train_on_cluster(
    spec: LearnerSpec,
    client: Client,
    pattern: str,
    target: str,
    secret_options: Mapping[str, Any] | None,
    arguments: Mapping[str, Any],
) -> pa.Table:
    learner = _create_learner(spec, arguments)
    secret = None if secret_options is None else Secret(secret_options)
    thread_counts = wait_for_workers(client)
    check_worker_versions(client, list(thread_counts))
    listing = client.submit(partition_files, pattern, list(thread_counts.values()), secret, pure=False)
    pause_monitor = PauseMonitor(client)
    while not is_done(listing):
        pause_monitor.check_workers(thread_counts)
    schema, file_ranges = listing.result()
    listing.release()  # the traceback of a lost worker's timeout would keep it alive
    roles = assign_column_roles(schema.columns, target, learner.options, expand_column)
    assert roles.target
    learner.validate_target(roles.target)
    shard_specs = (ShardSpec(ranges, schema, target, learner, secret) for ranges in file_ranges)
    with (
        contextlib.closing(WorkerGroup(client, dict(zip(thread_counts, shard_specs, strict=True)))) as workers,
        contextlib.closing(ExecutionContext(get_cpu_count())) as context,
    ):
        metadata = _bin_shards(workers, roles, learner)
        is_lookahead_explicit = str(arguments.get("algorithm")).lower() == "lookahead"
        learner = _resolve_lookahead(learner, metadata, is_lookahead_explicit)
        workers.enqueue_command(Shard.create_sampler, metadata)
        splitter = RemoteSplitter(workers, metadata, learner.resolve_defaults(metadata), context)
        model = learner.fit_from_sampler(RemoteSampler(workers, splitter), metadata, context)
        return _write_typed_node_table(model)


def _create_learner(spec: LearnerSpec, arguments: Mapping[str, Any]) -> DistributedLearner[Any]:
    if unknown_names := sorted(set(arguments) - set(spec.option_names)):
        raise TreeError(f"there is no option {unknown_names[0]!r}", suggest_name(unknown_names[0], spec.option_names))
    [(time_zone,)] = duckdb.execute("SELECT current_setting('TimeZone')").fetchall()
    options = spec.parse_options(arguments, session_time_zone=time_zone)
    reject_local_tree_options(options, "a cluster")
    if options.group_by is not None:
        raise TreeError(t"a cluster does not support {Argument('group_by')}", "omit it, or train in DuckDB")
    is_lookahead = options.algorithm == "lookahead" or (spec.kind == "tree" and options.requests_lookahead)
    return spec.load_class()(replace(options, algorithm="lookahead" if is_lookahead else "bitmap"))


def _resolve_lookahead(
    learner: DistributedLearner[Any], metadata: DatasetMetadata, is_explicit: bool
) -> DistributedLearner[Any]:
    """On a small table, lookahead on one machine has exact thresholds, which the shards' bins cannot reproduce."""
    inexact_count = sum(binning.has_merged_values for binning in metadata.binnings)
    would_presort = 0 < inexact_count * metadata.source_row_count <= MAX_AUTO_PRESORTED_VALUES
    if learner.options.algorithm != "lookahead" or not would_presort:
        return learner
    if is_explicit:
        raise TreeError(
            t"a cluster does not support {Argument('algorithm', 'lookahead')} on a table that is small enough for "
            t"exact thresholds, as this one of {metadata.source_row_count:,} rows is",
            t"train in DuckDB, or pass {Argument('algorithm', 'bitmap')}",
        )
    return type(learner)(replace(learner.options, algorithm="bitmap"))


def _bin_shards(workers: WorkerGroup, roles: ColumnRoles, learner: DistributedLearner[Any]) -> DatasetMetadata:
    source = RemoteStatisticsSource(workers)
    with contextlib.closing(ExecutionContext(_BINNING_THREAD_COUNT)) as context:
        bin_mapper = BinMapper.fit_bins(
            source,
            roles,
            learner.options,
            context,
            needs_codes=learner.needs_codes,
            max_indicator_count=learner.max_indicator_count,
        )
    workers.enqueue_command(Shard.bin_rows, bin_mapper)
    map_partitions = partial(workers.execute_command, Shard.apply_partition_step)
    metadata = fit_metadata(source, bin_mapper, learner.options, learner.requirements, map_partitions)
    # All of a shard's rows can be copies of rows on other shards.
    workers.retain_shards([row_count > 0 for row_count in map_partitions(DatasetPartition.get_row_count)])
    return metadata


def _write_typed_node_table(model: Model) -> pa.Table:
    """Write the node table with `prediction` in the type that the SQL functions give it."""
    sql_type = "DOUBLE" if model.is_regression else model.target.cast_type
    with duckdb.connect() as connection:
        nodes = connection.from_arrow(write_node_table(model))
        return nodes.select(f"* REPLACE (prediction::{sql_type} AS prediction)").to_arrow_table()
