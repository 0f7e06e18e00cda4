"""End-to-end tests that run dbt on the example project."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from sklearn.metrics import log_loss, roc_auc_score

import duckdb_tree
from tests.support.sql import fetch_column, fetch_info, fetch_nodes, fetch_rows, fetch_value
from tests.support.streams import fetch_node_texts
from tests.support.tables import create_mixed_table

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 15), reason="dbt does not install on Python 3.15")

ROOT = Path(__file__).parents[2]
EXAMPLE_DIRECTORY = ROOT / "examples/dbt"
DISABLE_USAGE_STATISTICS = {"DO_NOT_TRACK": "1", "DBT_SEND_ANONYMOUS_USAGE_STATS": "false"}

# Importing dbt takes seconds, so one process runs several commands. Like dbt's CLI, it starts without duckdb_tree.
RUNNER_SCRIPT = """
import gc, json, sys
gc.disable()
from dbt.cli.main import dbtRunner
statuses = []
for command in json.loads(sys.argv[1]):
    run = dbtRunner().invoke(command)
    assert run.exception is None, run.exception
    statuses.append({result.node.name: result.status for result in getattr(run.result, "results", [])})
print(json.dumps(statuses))
"""
EXTERNAL_SOURCE_FILES = {
    "schema.yml": """
sources:
  - name: files
    tables:
      - name: by_path
        config:
          meta:
            external_location: it's.parquet
      - name: absent
        config:
          meta:
            external_location: absent.parquet
      - name: by_call
        config:
          meta:
            external_location: read_csv('rows.txt', delim = ';', nullstr = '?')
models:
  - name: boosted
    data_tests:
      - duckdb_tree.tree_metric:
          name: boosted_accuracy
          arguments: {rows: "source('files', 'by_call')", metric: accuracy, at_least: 0.4}
      - duckdb_tree.tree_drift:
          name: boosted_drift
          arguments: {rows: "source('files', 'by_call')", at_most: 0}
      - duckdb_tree.tree_drift:
          name: boosted_drift_without_features
          arguments: {rows: "source('files', 'by_call')", at_most: -1, exclude: [amount, small, flag, city, joined]}
  - name: calibrated
    data_tests:
      - duckdb_tree.tree_interval_coverage:
          name: all_rows_coverage
          arguments: {rows: "ref('amounts')", target: y, coverage: 0.9}
      - duckdb_tree.tree_interval_coverage:
          name: extreme_rows_coverage
          arguments: {rows: "ref('amounts')", target: y, held_out: y > 0.99}
""",
    "absent.sql": "from train_tree({{ duckdb_tree.tree_table(source('files', 'absent')) }}, 'y')",
    "amounts.sql": "select i % 2 as x, sin(i) as y from range(500) r(i)",
    "calibrated.sql": """
with amounts as (from {{ ref('amounts') }}), tree as (from train_tree('amounts', 'y'))
from tree_calibrate('tree', 'amounts')
""",
    "boosted.sql": """
from train_model({{ duckdb_tree.tree_table(source('files', 'by_path')) }}, 'y', trees := 5)
""",
    "metrics.sql": """
from tree_evaluate({{ duckdb_tree.tree_table(ref('boosted')) }},
    {{ duckdb_tree.tree_table(source('files', 'by_call')) }})
""",
    "scores.sql": """
select predict_proba({{ duckdb_tree.tree_table(ref('boosted')) }}, r, 'class 1') as risk,
    {{ duckdb_tree.tree_sql(ref('boosted'), 'class 1') }} as inlined_risk
from {{ source('files', 'by_path') }} as r
""",
}
ANOMALY_FILES = {
    "schema.yml": """
models:
  - name: forest
    data_tests:
      - duckdb_tree.tree_anomalies:
          name: earlier_orders
          arguments: {rows: "ref('orders')", recent: id < 2000}
      - duckdb_tree.tree_anomalies:
          name: new_orders
          arguments: {rows: "ref('orders')", recent: id >= 2000}
          config: {store_failures: true}
""",
    "orders.sql": """
select i as id, if(i = 2500, 1e6, hash(i) % 100) as amount, if(i = 2600, 'new', 'c' || i % 3) as country
from range(3000) as numbers(i)
""",
    "forest.sql": """
with earlier as (from {{ ref('orders') }} where id < 2000)
from train_isolation_forest('earlier') {{ duckdb_tree.tree_skip_if_empty() }}
""",
}


@pytest.fixture
def project(tmp_path):
    ignore_artifacts = shutil.ignore_patterns("target", "logs", "*.duckdb*", "dbt_packages", "package-lock.yml")
    shutil.copytree(ROOT / "dbt_package", tmp_path / "dbt_package")
    return Path(shutil.copytree(EXAMPLE_DIRECTORY, tmp_path / "examples/dbt", ignore=ignore_artifacts))


def run_python(project, *arguments):
    environment = os.environ | DISABLE_USAGE_STATISTICS | {"DBT_PROFILES_DIR": str(project)}
    process = subprocess.run([sys.executable, *arguments], cwd=project, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_dbt(project, *commands):
    """Return, for each command, the status of each dbt node."""
    return json.loads(run_python(project, "-c", RUNNER_SCRIPT, json.dumps(commands)).splitlines()[-1])


def test_anomaly_test_lists_unusual_rows_with_their_reasons(project):
    shutil.rmtree(project / "models")
    (project / "models").mkdir()
    for name, text in ANOMALY_FILES.items():
        (project / "models" / name).write_text(text)
    _, empty_statuses, statuses = run_dbt(project, ["deps"], ["build", "--empty"], ["build"])
    assert set(empty_statuses.values()) == {"success", "pass"}
    assert (statuses["earlier_orders"], statuses["new_orders"]) == ("pass", "fail")
    with duckdb_tree.connect(project / "shop.duckdb") as database:
        query = "SELECT id, anomaly_score > 0.85, anomaly_reasons[1] FROM main_dbt_test__audit.new_orders ORDER BY id"
        assert fetch_rows(database, query) == [(2500, True, "amount"), (2600, True, "country")]


def test_second_build_predicts_only_new_rows(project, connection):
    signature_query = "SELECT parameter_types FROM duckdb_functions() WHERE function_name = '__tree_predict'"
    (project / "models/signature.sql").write_text(signature_query)
    run_dbt(project, ["deps"], ["build"])
    run_python(project, "-m", "dbt.cli.main", "build", "--threads", "4", "--vars", "customer_count: 21000")

    with duckdb_tree.connect(project / "shop.duckdb") as database:
        assert fetch_rows(database, "FROM signature") == fetch_rows(connection, signature_query)  # native functions
        run_sizes = fetch_column(database, "SELECT count(*) FROM main_ml.churn_scores GROUP BY scored_at ORDER BY 1")
        assert run_sizes == [1000, 20000]
        database.execute("CREATE TEMP VIEW t AS FROM features WHERE id < 15000 AND id % 5 <> 0")
        database.execute("CREATE TEMP TABLE m AS FROM train_tree('t', 'churned', exclude := ['id'], max_depth := 4)")
        expected_nodes = fetch_rows(database, "FROM m ORDER BY node_id")
        assert fetch_rows(database, "FROM main_ml.churn_model ORDER BY node_id") == expected_nodes
        predict_query = "SELECT id, predict('m', f), predict_proba('m', f, true) FROM features f ORDER BY id"
        expected = fetch_rows(database, predict_query)
        assert fetch_rows(database, "SELECT id, churns, risk FROM main_ml.churn_scores ORDER BY id") == expected
        held_out = "FROM features JOIN main_ml.churn_scores USING (id) WHERE id < 15000 AND id % 5 = 0"
        assert 0.8 < roc_auc_score(*zip(*fetch_rows(database, f"SELECT churned, risk {held_out}"), strict=True)) < 0.99

    script = "import duckdb; print(duckdb.connect('shop.duckdb').sql('FROM main_ml.churn_live ORDER BY id').fetchall())"
    assert run_python(project, "-c", script).strip() == str(expected)


def create_build_command(max_depth, *flags, **variables):
    variables |= {"max_depth": max_depth, "min_auc": 0.5}
    return ["build", "--select", "+churn_scores", "churn_versions", "--vars", json.dumps(variables), *flags]


def compute_recent_loss(database, version):
    query = f"""
        WITH m AS (FROM main_ml.churn_history WHERE version = {version})
        SELECT churned, predict_proba('m', f, true) FROM features f WHERE id BETWEEN 10000 AND 14999 AND id % 5 = 0"""
    return log_loss(*zip(*fetch_rows(database, query), strict=True))


def test_only_better_candidates_are_promoted(project):
    first, better, worse = create_build_command(1), create_build_command(4), create_build_command(2)
    _, *builds = run_dbt(project, ["deps"], first, better, worse, [*worse, "--empty"], [*worse, "--full-refresh"])
    assert {status for statuses in builds for status in statuses.values()} == {"success", "pass"}
    versions_query = "SELECT version, is_promoted FROM main_ml.churn_versions ORDER BY version"
    scoring_version_query = (
        "SELECT DISTINCT version FROM main_ml.churn_scores JOIN main_ml.churn_versions USING (model_id)"
    )
    with duckdb_tree.connect(project / "shop.duckdb") as database:
        assert fetch_rows(database, versions_query) == [(1, True), (2, True), (3, False)]
        first_loss, better_loss, worse_loss = (compute_recent_loss(database, version) for version in (1, 2, 3))
        assert better_loss < worse_loss < first_loss  # so a comparison with version 1 would have promoted version 3
        losses = fetch_rows(database, "SELECT candidate_loss, live_loss FROM main_ml.churn_versions ORDER BY version")
        expected_losses = [(first_loss, None), (better_loss, first_loss), (worse_loss, better_loss)]
        assert losses == [pytest.approx(pair) for pair in expected_losses]
        assert fetch_column(database, scoring_version_query) == [2]
        database.execute("UPDATE main_ml.churn_history SET is_promoted = false WHERE version = 2")

    run_dbt(project, better)
    with duckdb_tree.connect(project / "shop.duckdb") as database:
        assert fetch_column(database, scoring_version_query) == [1]

    features = project / "models/features/features.sql"
    features.write_text(features.read_text().replace(" support_calls,", " support_calls as call_count,"))
    compared, _ = run_dbt(project, better, create_build_command(4, force_promotion=True))
    assert compared["churn_history"] == "error"  # the live model reads support_calls
    with duckdb_tree.connect(project / "shop.duckdb") as database:
        assert fetch_rows(database, versions_query) == [(1, True), (2, False), (3, False), (4, True)]
        assert fetch_column(database, scoring_version_query) == [4]


def test_empty_database_and_retrained_model(project):
    features = project / "models/features/features.sql"
    special_characters = "{% raw %}lower(plan) || ' it''s {{ 1 / 0 }}' as plan{% endraw %}"
    features.write_text(features.read_text().replace("lower(plan) as plan", special_characters))
    _, first_compile, without_model, empty_run, second_compile, empty_build, small_build, rebuild = run_dbt(
        project,
        ["deps"],
        ["compile"],
        ["run", "--select", "customers", "features", "churn_live"],
        ["run", "--empty"],
        ["compile"],
        ["build", "--empty"],
        ["build", "--vars", "customer_count: 5000"],
        ["build"],
    )
    for statuses in first_compile, empty_run, second_compile, empty_build, small_build, rebuild:
        assert "churn_live" in statuses
        assert set(statuses.values()) <= {"success", "pass"}
    assert without_model["churn_live"] == "error"  # instead of a view of NULLs
    with duckdb_tree.connect(project / "shop.duckdb") as database:
        scores = "FROM main_ml.churn_scores"
        assert fetch_rows(database, f"SELECT count(*), count(DISTINCT model_id) {scores}") == [(20000, 1)]
        assert "{{ 1 / 0 }}" in fetch_value(database, "SELECT sql FROM duckdb_views() WHERE view_name = 'churn_live'")
        assert fetch_rows(database, f"FROM main_ml.churn_live EXCEPT SELECT id, churns, risk {scores}") == []


def test_git_package_gates_models_and_reads_external_sources(project, connection, tmp_path):
    """Every dbt process and change of --vars takes seconds, so these cases share theirs."""
    for arguments in ["init", "-b", "main"], ["add", "dbt_package"], ["commit", "-m", "Add the package"]:
        subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=", *arguments], cwd=tmp_path, check=True)
    package = {"git": tmp_path.as_uri(), "subdirectory": "dbt_package", "revision": "main", "warn-unpinned": False}
    (project / "packages.yml").write_text(json.dumps({"packages": [package]}))
    for name, text in EXTERNAL_SOURCE_FILES.items():
        (project / "models" / name).write_text(text)
    create_mixed_table(connection, 500)
    connection.execute(f"COPY t TO '{project}/it''s.parquet'; COPY t TO '{project}/rows.txt' (DELIM ';', NULLSTR '?')")
    features = project / "models/features/features.sql"
    features.write_text(features.read_text().replace("lower(plan)", "if(id >= 17000, upper(plan), lower(plan))"))
    _, compiled, drifted_build, failed_build = run_dbt(
        project,
        ["deps"],
        ["compile", "--select", "absent"],
        ["build", "--select", "+churn_scores", "boosted+", "+calibrated"],
        ["build", "--select", "+churn_scores", "--vars", "{customer_count: 9000, min_auc: 0.99}"],
    )
    names = "churn_candidate_min_auc", "churn_model", "churn_model_max_drift", "churn_scores"
    assert [drifted_build[name] for name in names] == ["pass", "success", "fail", "skipped"]
    assert [failed_build[name] for name in names] == ["fail", "skipped", "skipped", "skipped"]
    assert drifted_build["boosted_drift_without_features"] == "pass"
    assert [drifted_build["boosted_accuracy"], drifted_build["boosted_drift"]] == ["pass", "pass"]
    assert [drifted_build["all_rows_coverage"], drifted_build["extreme_rows_coverage"]] == ["pass", "fail"]
    assert compiled == {"absent": "success"}

    connection.execute("CREATE TABLE m AS FROM train_boosted_trees('t', 'y', trees := 5)")
    expected = fetch_rows(connection, "SELECT predict_proba('m', t, 'class 1') FROM t")
    with duckdb_tree.connect(project / "shop.duckdb") as database:
        row_counts = [fetch_info(database, f"main_ml.churn_{name}")["rows_used"] for name in ("model", "candidate")]
        assert row_counts == [12000, 7200]
        assert fetch_nodes(database, "boosted") == fetch_nodes(connection)
        assert fetch_rows(database, "FROM scores") == [row * 2 for row in expected]
        assert fetch_value(database, "SELECT row_count FROM metrics") == 500


def test_incremental_stream_tree_learns_each_row_once_with_copied_macros(project):
    shutil.copytree(ROOT / "dbt_package/macros", project / "macros")
    (project / "packages.yml").unlink()
    for path in project.glob("models/churn/*"):
        path.write_text(path.read_text().replace("duckdb_tree.", ""))
    command = ["run", "--select", "+churn_stream_model", "--vars"]
    runs = (10, "--empty"), (3000,), (3000,), (9000, "--empty"), (9000,)
    results = run_dbt(project, *([*command, f"customer_count: {row_count}", *flags] for row_count, *flags in runs))
    assert [statuses["churn_stream_model"] for statuses in results] == ["success"] * 5
    with duckdb_tree.connect(project / "shop.duckdb") as database:
        database.execute("CREATE TEMP VIEW t AS FROM features WHERE id % 5 <> 0 ORDER BY id")
        single_pass_model = "(SELECT *, 8999 AS last_id FROM train_stream_tree('t', 'churned', exclude := ['id']))"
        expected = fetch_node_texts(database, single_pass_model)
        assert len(expected) > 3
        assert fetch_node_texts(database, "main_ml.churn_stream_model") == expected


def test_example_project_disables_usage_statistics():
    project_file = (EXAMPLE_DIRECTORY / "dbt_project.yml").read_text("utf-8")
    assert "\nflags:\n  send_anonymous_usage_stats: false\n" in project_file


def test_documentation_snippets_match_the_example():
    page = (ROOT / "docs/dbt.md").read_text("utf-8")
    models = "".join(file.read_text("utf-8") for file in EXAMPLE_DIRECTORY.glob("models/*/*"))
    models += (EXAMPLE_DIRECTORY / "packages.yml").read_text("utf-8")
    _profile, *blocks = re.findall(r"^```(?:jinja|yaml)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert blocks
    assert [block for block in blocks if block not in models] == []


@pytest.mark.parametrize("directory", [ROOT / "dbt_package", EXAMPLE_DIRECTORY], ids=["package", "example"])
@pytest.mark.parametrize(("version", "is_accepted"), [("1.12.0", True), ("2.0.0", False)])
def test_dbt_2_is_refused(directory, version, is_accepted):
    import yaml
    from dbt_common.semver import versions_compatible

    bounds = yaml.safe_load((directory / "dbt_project.yml").read_text("utf-8"))["require-dbt-version"]
    assert versions_compatible(*bounds, f"={version}") == is_accepted
