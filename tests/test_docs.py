"""The manual's examples run, its links resolve, and its reference pages match the code."""

import re
import runpy
from dataclasses import asdict
from pathlib import Path

import pytest

from duckdb_tree import limits
from duckdb_tree.interfaces.cli.main import main
from duckdb_tree.interfaces.flight.limits import ServerLimits
from duckdb_tree.learners.registry import LEARNERS
from duckdb_tree.learners.stream import parameters as stream_parameters
from tests.support.sql import fetch_rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LIMITS = {name: value for name, value in (vars(limits) | vars(stream_parameters)).items() if name.startswith("MAX_")}
LIMITS |= {name: value for name, value in asdict(ServerLimits()).items() if not name.endswith(("_bytes", "_seconds"))}
OPTIONS_GENERATOR = runpy.run_path(str(ROOT / "docs/generate_options.py"))


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def find_anchors(page):
    """Return the anchors that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def fetch_public_macros(connection):
    """Return each public macro's name and parameter names."""
    query = "SELECT function_name, parameters FROM duckdb_functions() WHERE database_name = 'temp'"
    return [(name, parameters) for name, parameters in fetch_rows(connection, query) if not name.startswith("__")]


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "sql")], ids=lambda page: page.name)
def test_examples_run_after_quickstart(connection, page, tmp_path, monkeypatch):
    """A `text` block is the expected output of the query before it."""
    monkeypatch.chdir(tmp_path)
    connection.execute((ROOT / "examples/sql/quickstart.sql").read_text("utf-8")).fetchall()
    results = [connection.execute(block).fetchall() for block in find_code_blocks(page, "sql")]
    for expected in find_code_blocks(page, "text"):
        assert [(expected.rstrip("\n"),)] in results
    for block in find_code_blocks(page, "python"):
        exec(block, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in find_anchors(target)


def test_index_links_to_every_page():
    linked_names = re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs/README.md").read_text("utf-8"))
    assert {"README.md", *linked_names} == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/sql/*.sql")), ids=lambda script: script.name)
def test_example_scripts_run(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["run", str(script)]) == 0
    assert capsys.readouterr().out


def test_workflow_script_reaches_the_right_conclusions(connection):
    """Its loans have a smooth risk, which `region` does not affect, and costs whose best threshold is 1/6."""
    drift_rows = connection.execute((ROOT / "examples/sql/workflow.sql").read_text("utf-8")).fetchall()
    assert [feature for feature, *_, has_drifted in drift_rows if has_drifted] == ["purpose"]
    assert fetch_rows(connection, "SELECT DISTINCT info->>'kind' FROM model WHERE info IS NOT NULL") == [("boosted",)]
    assert fetch_rows(connection, "SELECT getvariable('threshold')") == [(pytest.approx(1 / 6, abs=0.06),)]
    assert fetch_rows(connection, "SELECT count(*) > 100, count_if(reason_codes[1] = 'region') FROM declined") == [
        (1, 0)
    ]


def test_forecast_script_gains_from_a_ratio(connection):
    [(level_rmse, ratio_rmse)] = connection.execute((ROOT / "examples/sql/forecast.sql").read_text("utf-8")).fetchall()
    assert ratio_rmse < 0.7 * level_rmse


def test_option_tables_are_up_to_date():
    for page, expected in OPTIONS_GENERATOR["generate_pages"]().items():
        assert page.read_text("utf-8") == expected, "run python docs/generate_options.py"


def test_each_learner_has_one_table_of_options():
    manual_text = "".join(page.read_text("utf-8") for page in PAGES)
    functions = OPTIONS_GENERATOR["BLOCK_PATTERN"].findall(manual_text)
    assert sorted(functions) == sorted(spec.train_function for spec in LEARNERS.values())


def test_options_page_matches_macro_signatures(connection):
    parameters_by_macro = dict(fetch_public_macros(connection))
    for function, option_names in OPTIONS_GENERATOR["OPTION_NAMES_BY_FUNCTION"].items():
        assert set(parameters_by_macro[function]) - {"source", "target"} == set(option_names)


def test_reference_has_heading_for_each_function(connection):
    headings = re.findall(r"^### `(\w+)`$", (ROOT / "docs/reference.md").read_text("utf-8"), re.MULTILINE)
    assert set(headings) == {name for name, _ in fetch_public_macros(connection)}


@pytest.mark.parametrize("name", LIMITS)
def test_limits_or_options_page_states_each_limit(name):
    assert any(f"{LIMITS[name]:,}" in (ROOT / f"docs/{page}.md").read_text("utf-8") for page in ("limits", "options"))
