"""Cluster training with real worker processes on the loopback interface."""

import json
import os
import signal
import socket
import time

import duckdb
import pytest
from distributed import Client, LocalCluster, wait

import duckdb_tree
from duckdb_tree import cluster
from duckdb_tree.errors import TreeError
from duckdb_tree.interfaces.cli.main import main
from duckdb_tree.interfaces.dask import parquet_files, pause_monitor
from duckdb_tree.interfaces.dask.remote import RemoteSampler, RemoteSplitter
from duckdb_tree.interfaces.dask.shard import StaleShardError
from duckdb_tree.interfaces.dask.worker_group import WorkerGroup
from duckdb_tree.learners.lookahead import planner
from tests.interfaces.flight.clients import wait_until
from tests.support.sql import fetch_rows
from tests.support.tables import create_mixed_table, create_raw_table

QUICK_EARLY_STOPPING = {"max_depth": 1, "learning_rate": 1, "early_stopping_rounds": 1}


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**settings, silence_logs=50) as local_cluster, Client(local_cluster) as local_client:
        yield local_client


@pytest.fixture
def parquet_glob(connection, tmp_path):
    """The files are sorted, so that shards lack classes and categories, and one of them is empty."""
    create_mixed_table(connection, 30_000, "mixed")
    connection.execute("CREATE TABLE t AS SELECT row_number() OVER (ORDER BY amount) AS id, * FROM mixed")
    for name, condition in {"a": "y = 'class 0'", "b": "y > 'class 0'", "c": "false"}.items():
        query = f"FROM t WHERE {condition} ORDER BY city"
        connection.execute(f"COPY ({query}) TO '{tmp_path}/{name}.parquet' (ROW_GROUP_SIZE 2048)")
    return f"{tmp_path}/*.parquet"


def assert_matches_local_training(connection, client, kind, parquet_glob, target, **options):
    connection.register("remote", getattr(cluster, f"train_{kind}")(client, parquet_glob, target, **options))
    arguments = "".join(f", {name} := {value!r}" for name, value in options.items())
    if kind != "boosted_trees":
        arguments += ", algorithm := 'bitmap'"
    query = f"FROM train_{kind}('{parquet_glob}', '{target}'{arguments})"
    expected = fetch_rows(connection, query)
    assert len(expected) > 2
    assert fetch_rows(connection, "FROM remote") == expected


@pytest.mark.parametrize(
    ("kind", "target", "options"),
    [
        ("tree", "y", {"max_depth": 9}),
        ("tree", "flag", {"max_depth": 4, "prune": "none", "weight": "amount", "class_weight": "balanced"}),
        ("tree", "amount", {"max_depth": 5, "weight": "small", "complexity": 1e-4}),
        ("tree", "amount", {"max_depth": 5, "prune": "none", "monotone": {"small": -1}}),
        ("forest", "y", {"max_depth": 5, "trees": 4}),
        ("forest", "flag", {"max_depth": 3, "trees": 2}),
        ("forest", "amount", {"max_depth": 3, "trees": 2}),
        ("boosted_trees", "y", {"max_depth": 3, "trees": 2, "row_fraction": 0.5, "weight": "small"}),
        ("boosted_trees", "amount", {"max_leaves": 3, "trees": 2, "loss": "quantile"}),
        ("boosted_trees", "small", {"loss": "poisson", "fold_by": "city", **QUICK_EARLY_STOPPING}),
        ("boosted_trees", "small", {"loss": "poisson", "exposure": "amount", "trees": 2}),
        ("boosted_trees", "flag", {"order_by": "joined", **QUICK_EARLY_STOPPING}),
    ],
)
def test_node_table_matches_local_training(connection, client, parquet_glob, kind, target, options):
    assert_matches_local_training(connection, client, kind, parquet_glob, target, **options)


def test_hive_partitions_and_workers_without_rows(connection, client, tmp_path):
    query = "SELECT i AS id, i % 7 AS x, i // 100 AS part, x > 2 + part AS y FROM range(200) r(i)"
    connection.execute(f"COPY ({query}) TO '{tmp_path}/hive' (FORMAT parquet, PARTITION_BY part)")
    assert_matches_local_training(connection, client, "tree", f"{tmp_path}/hive/*/*.parquet", "y")


def test_invalid_input_is_rejected(connection, client, parquet_glob, tmp_path):
    def assert_training_error(pattern, path=parquet_glob, target="y", **options):
        with pytest.raises(TreeError, match=f"^cluster.train_tree: .*{pattern}"):
            cluster.train_tree(client, path, target, **options)

    assert_training_error("no file matches", tmp_path / "absent.parquet")
    assert_training_error("no column 'z'", target="z")
    assert_training_error("did you mean 'max_depth'", maxdepth=3)
    assert_training_error("'bitmap'", algorithm="sliq")
    assert_training_error("no rows", tmp_path / "c.parquet")
    connection.execute(f"COPY (SELECT * REPLACE (small::VARCHAR AS small) FROM t) TO '{tmp_path}/d.parquet'")
    assert_training_error("differ in the columns 'small'")
    (tmp_path / "d.parquet").write_text("not Parquet")
    assert_training_error("cannot read.*d.parquet")


def test_command_line_trains_on_cluster(connection, client, parquet_glob, tmp_path, capsys):
    arguments = ["train", parquet_glob, "y", "--max-depth", "2", "-o", str(tmp_path / "model.pq"), "--cluster"]
    assert main([*arguments, client.scheduler.address]) == 0
    expected = fetch_rows(connection, f"FROM train_tree('{parquet_glob}', 'y', algorithm := 'bitmap', max_depth := 2)")
    assert fetch_rows(connection, f"FROM read_parquet('{tmp_path}/model.pq')") == expected
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        assert main([*arguments, f"tcp://127.0.0.1:{non_listening_socket.getsockname()[1]}"]) == 1
    assert "no Dask scheduler answers" in capsys.readouterr().err


# The only type of secret that needs no extension. Nothing is requested from its scope.
SECRET = {
    "type": "http",
    "bearer_token": "token'); --",
    "extra_http_headers": {"key": "header-key"},
    "scope": "test://",
}
fetch_types = parquet_files._fetch_types


def set_secret_requirement(is_required):
    """Make a worker's file reads fail, as a remote store's would, on a connection that lacks SECRET."""

    def check_secret_and_fetch_types(connection, *arguments):
        query = "SELECT if(count(*) = 1, NULL, error('access denied')) FROM which_secret('test://a', 'http')"
        connection.execute(query).fetchall()
        return fetch_types(connection, *arguments)

    parquet_files._fetch_types = check_secret_and_fetch_types if is_required else fetch_types


def test_secret_reaches_every_read_and_no_model(client, parquet_glob, tmp_path, request, capsys):
    expected = cluster.train_tree(client, parquet_glob, "y", max_depth=2)
    client.run(set_secret_requirement, True)
    request.addfinalizer(lambda: client.run(set_secret_requirement, False))
    with pytest.raises(TreeError, match="access denied"):
        cluster.train_tree(client, parquet_glob, "y", max_depth=2)
    assert cluster.train_tree(client, parquet_glob, "y", max_depth=2, secret=SECRET) == expected
    (secret_path := tmp_path / "secret.json").write_text(json.dumps(SECRET))
    arguments = ["train", parquet_glob, "y", "--max-depth", "2", "--secret-file", str(secret_path)]
    assert main([*arguments, "--cluster", client.scheduler.address]) == 0
    assert main(arguments) == 1
    assert "pass --cluster" in capsys.readouterr().err
    secret_path.write_text("token")
    assert main([*arguments, "--cluster", client.scheduler.address]) == 1
    assert "is not JSON" in capsys.readouterr().err


def test_secret_appears_in_no_error_or_log(connection, client, parquet_glob, tmp_path):
    connection.execute(f"COPY (SELECT 1 AS y) TO '{tmp_path}/d.parquet'")
    texts = []
    for secret, pattern in [
        (SECRET, "differ in the columns"),
        (SECRET | {"extra_http_headers": "header-key"}, "extra_http_headers.*<redacted>"),
        (SECRET | {"misspelled": "header-key"}, "misspelled"),
        ("header-key", "secret is of type str"),
        ({"header-key": "type"}, "not an option name"),
        ({"bearer_token": "header-key"}, "no key 'type'"),
    ]:
        with pytest.raises(TreeError, match=pattern) as error_info:
            cluster.train_tree(client, parquet_glob, "y", secret=secret)
        texts += [str(error_info.value), repr(error_info.value.__context__)]
    all_text = str([texts, client.get_worker_logs(), client.get_scheduler_logs(), client.get_events()])
    assert "Compute Failed" in all_text
    assert "header-key" not in all_text
    assert "); --" not in all_text


def set_version(version):
    vars(duckdb_tree).pop("__version__", None)
    if version:
        duckdb_tree.__version__ = version


@pytest.mark.parametrize(("version", "reported_version"), [("9.9.9", "9.9.9"), (None, "0.1.0")])
def test_worker_with_another_version_is_refused(client, parquet_glob, request, version, reported_version):
    address, worker = max(client.scheduler_info()["workers"].items())
    request.addfinalizer(lambda: client.run(set_version, duckdb_tree.__version__))
    client.run(set_version, version, workers=[address])
    pattern = f"worker {worker['name']} at {address} has duckdb-tree {reported_version}, but the driver has"
    with pytest.raises(TreeError, match=pattern):
        cluster.train_tree(client, parquet_glob, "y")
    workers = WorkerGroup(client, {"lost worker": None, min(client.nthreads()): None})
    with pytest.raises(TreeError, match=pattern):  # it would take over the lost worker's shard
        workers._restart_lost_shards()
    workers.close()


def test_killed_worker_does_not_change_model(connection, client, parquet_glob, monkeypatch):
    find_splits = RemoteSplitter.find_splits
    pids_to_kill = [max(client.run(os.getpid).values())]

    def kill_worker_and_find_splits(self, batch, splits):
        if batch.depth == 3 and pids_to_kill:
            os.kill(pids_to_kill.pop(), signal.SIGKILL)
        find_splits(self, batch, splits)

    monkeypatch.setattr(RemoteSplitter, "find_splits", kill_worker_and_find_splits)
    assert_matches_local_training(connection, client, "tree", parquet_glob, "y", max_depth=6)
    assert not pids_to_kill
    deadline = time.monotonic() + 10
    while any(client.has_what().values()):
        assert time.monotonic() < deadline, "the workers still hold task results"
        time.sleep(0.05)


def test_killed_worker_does_not_change_boosted_model(connection, client, parquet_glob, monkeypatch):
    update_shards = RemoteSampler.update_shards
    calls = []

    def kill_worker_and_update(self, *arguments):
        calls.append(arguments)
        if len(calls) == 10:
            os.kill(max(client.run(os.getpid).values()), signal.SIGKILL)
        return update_shards(self, *arguments)

    client.wait_for_workers(2)
    monkeypatch.setattr(RemoteSampler, "update_shards", kill_worker_and_update)
    assert_matches_local_training(connection, client, "boosted_trees", parquet_glob, "flag", trees=3, max_depth=3)
    assert len(calls) > 10


def test_lookahead_matches_local_training(connection, client, tmp_path, monkeypatch):
    """The search sees a sample, and identical rows are on both workers."""
    monkeypatch.setattr(planner, "_MAX_SAMPLE_ROWS", 1000)
    connection.execute(
        """CREATE TABLE t AS SELECT hash(i, 1) % 20 AS a, 'v' || hash(i, 2) % 4 AS b, nullif(hash(i, 3) % 9, 0) AS c,
            1 + i % 3 AS w, ((a > 9) <> (b > 'v1')) <> (hash(i, 4) % 10 = 0) AS y FROM range(9000) r(i)"""
    )
    connection.execute(f"COPY t TO '{tmp_path}/t.parquet' (ROW_GROUP_SIZE 2048)")
    connection.register("remote", cluster.train_tree(client, tmp_path / "t.parquet", "y", max_depth=2, weight="w"))
    expected = fetch_rows(connection, "FROM train_tree('t', 'y', max_depth := 2, weight := 'w')")
    assert fetch_rows(connection, "FROM remote") == expected
    assert fetch_rows(connection, "SELECT count(*), count(DISTINCT feature) FROM remote") == [(7, 2)]


def test_lookahead_is_refused_where_one_machine_is_exact(client, parquet_glob):
    with pytest.raises(TreeError, match=r"lookahead.*exact thresholds"):
        cluster.train_tree(client, parquet_glob, "y", algorithm="lookahead", max_depth=3)


def set_memory_fraction(fraction, dask_worker):
    """Make the worker's memory monitor read this fraction of its limit or, with None, the real usage."""
    vars(dask_worker.monitor).pop("get_process_memory", None)
    if fraction:
        dask_worker.monitor.get_process_memory = lambda: int(fraction * dask_worker.memory_manager.memory_limit)


def test_workers_above_the_spill_threshold_keep_their_shards(connection, client, parquet_glob, monkeypatch, request):
    find_splits = RemoteSplitter.find_splits

    def wait_for_eviction_and_find_splits(self, batch, splits):
        unrelated_results = [client.submit(bytes, 9, workers=[address], pure=False) for address in client.nthreads()]
        wait(unrelated_results)
        wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.data.fast)).values()))
        find_splits(self, batch, splits)

    def fail_on_stale_shard(self):
        raise AssertionError("a shard had to be read again")

    client.wait_for_workers(2)
    request.addfinalizer(lambda: client.run(set_memory_fraction, None))
    client.run(set_memory_fraction, 0.75)
    monkeypatch.setattr(RemoteSplitter, "find_splits", wait_for_eviction_and_find_splits)
    monkeypatch.setattr(StaleShardError, "__init__", fail_on_stale_shard)
    assert_matches_local_training(connection, client, "tree", parquet_glob, "y", max_depth=5)


@pytest.mark.parametrize("is_paused_at_start", [True, False])
def test_a_paused_worker_is_an_error_that_names_the_setting(client, parquet_glob, monkeypatch, is_paused_at_start):
    find_splits = RemoteSplitter.find_splits

    def set_status(status, memory_fraction):
        client.run(set_memory_fraction, memory_fraction)
        wait_until(lambda: {worker["status"] for worker in client.scheduler_info()["workers"].values()} == {status})

    def pause_and_find_splits(self, batch, splits):
        set_status("paused", 0.85)
        find_splits(self, batch, splits)

    monkeypatch.setattr(pause_monitor, "PAUSE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(RemoteSplitter, "find_splits", pause_and_find_splits)
    try:
        if is_paused_at_start:
            set_status("paused", 0.85)
        with pytest.raises(TreeError, match=r"Dask has paused worker.*--memory-limit"):
            cluster.train_tree(client, parquet_glob, "y", max_depth=5)
    finally:
        set_status("running", None)


@pytest.mark.parametrize(("kind", "options"), [("tree", {"max_depth": 6}), ("forest", {"max_depth": 3, "trees": 2})])
def test_copies_on_different_workers_are_merged(connection, client, tmp_path, kind, options):
    create_mixed_table(connection, 2000, "mixed")
    for name, condition in {"a": "true", "b": "rowid % 4 > 0"}.items():
        connection.execute(f"COPY (FROM mixed WHERE {condition}) TO '{tmp_path}/{name}.parquet'")
    assert_matches_local_training(connection, client, kind, f"{tmp_path}/*.parquet", "y", **options)


@pytest.mark.parametrize(("kind", "options"), [("tree", {"max_depth": 5}), ("boosted_trees", {"trees": 4})])
def test_derived_features_match_local_training(connection, client, tmp_path, kind, options):
    create_raw_table(connection)
    for group in (0, 1):
        connection.execute(f"COPY (SELECT * EXCLUDE (i) FROM t WHERE g = {group}) TO '{tmp_path}/{group}.parquet'")
    for database in (duckdb, connection):
        database.execute("SET TimeZone = 'Asia/Tokyo'")
    try:
        glob = f"{tmp_path}/*.parquet"
        assert_matches_local_training(connection, client, kind, glob, "y", derived_features=True, **options)
    finally:
        for database in (duckdb, connection):
            database.execute("RESET TimeZone")
    assert fetch_rows(connection, "FROM remote WHERE feature LIKE '%Asia/Tokyo%'")
