"""Training on a Dask cluster, whose workers read the Parquet files. Requires the extra `cluster`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from duckdb_tree.errors import prefix_errors
from duckdb_tree.learners.registry import LEARNERS

if TYPE_CHECKING:
    from distributed import Client

type _Path = str | os.PathLike[str]
type _Secret = Mapping[str, Any] | None  # the options of DuckDB's CREATE SECRET, with which workers read remote files


def train_tree(client: Client, parquet_glob: _Path, target: str, *, secret: _Secret = None, **options: Any) -> pa.Table:
    """Return the node table that SQL's `train_tree` returns with the same options and the `algorithm` in its `info`."""
    return train_model("tree", client, parquet_glob, target, secret=secret, **options)


def train_forest(
    client: Client, parquet_glob: _Path, target: str, *, secret: _Secret = None, **options: Any
) -> pa.Table:
    """Return the node table of SQL's `train_forest`. It can differ if identical rows are on different workers."""
    return train_model("forest", client, parquet_glob, target, secret=secret, **options)


def train_boosted_trees(
    client: Client, parquet_glob: _Path, target: str, *, secret: _Secret = None, **options: Any
) -> pa.Table:
    """Return the node table of SQL's `train_boosted_trees`. It can differ as that of `train_forest` can."""
    return train_model("boosted", client, parquet_glob, target, secret=secret, **options)


def train_model(
    kind: str, client: Client, parquet_glob: _Path, target: str, /, *, secret: _Secret = None, **options: Any
) -> pa.Table:
    """Train the learner of this `kind`, which must be registered with `runs_on_cluster`."""
    from duckdb_tree.interfaces.dask.driver import train_on_cluster  # Dask and numba are slow to import

    with prefix_errors(f"cluster.{LEARNERS[kind].train_function}"):
        return train_on_cluster(LEARNERS[kind], client, os.fspath(parquet_glob), target, secret, options)
