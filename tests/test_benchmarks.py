"""The manual shows the stored benchmark results."""

import json
from xml.etree import ElementTree

import pytest

from benchmarks import publish, recording
from benchmarks.harness import ACCURACY, Result, compare_results, format_ratio
from benchmarks.recording import ROOT_DIRECTORY, print_table, record_suite

REMEDY = "run python -m benchmarks.publish"


@pytest.mark.parametrize("page", publish.PAGES)
def test_tables_are_up_to_date(page):
    text = (ROOT_DIRECTORY / page).read_text("utf-8")
    assert text == publish.fill_page(text, publish.read_results()), REMEDY


def test_chart_is_up_to_date():
    speedups = [speedup for group in publish.group_speedups(publish.read_results()).values() for speedup in group]
    texts = [element.text for element in ElementTree.parse(ROOT_DIRECTORY / "docs/speed.svg").iterfind(".//{*}text")]
    if not speedups:
        pytest.skip("no suite has stored a time")
    assert [text for text in texts if text.endswith("×")] == [format_ratio(item.ratio) for item in speedups], REMEDY
    assert {speedup.case for speedup in speedups} <= set(texts), REMEDY


def test_page_shows_rows_recorded_before_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "RESULTS_DIRECTORY", tmp_path)
    monkeypatch.setattr(recording, "describe_environment", dict)

    def iter_rows():
        for case, peer_result in {"small": Result(0.25, 80.01), "large": Result(3, 85)}.items():
            peers = {"A": Result(4, 70), "B": peer_result, "C": None}
            yield case, *compare_results(f"trees: {case}", Result(0.5, 80), peers, ACCURACY)
        raise MemoryError

    with pytest.raises(MemoryError), record_suite("training"):
        print_table(["table", "ours", "A", "B", "C", "ratio"], iter_rows(), "speed")

    results = {"training": json.loads((tmp_path / "training.json").read_text("utf-8"))}
    keys = "training/speed", "summary", "peers ahead", "exact/speed"
    page = publish.fill_page("".join(f"<!-- generated: {key} -->\nstale\n<!-- end -->\n" for key in keys), results)
    assert "stale" not in page
    assert {
        "| large | 500 ms (80.00) | 4 s (70.00) | 3 s (85.00) |  | **6.0×** |",
        "The suite `training` stopped early, so rows may be missing.",
        "| trees | 2 | B | 0.50× | 3.2× | 6.0× |",
        "| trees | time | small: 500 ms against B's 250 ms |",
        "| trees | accuracy, % | large: 80.00 against B's 85.00 |",
        "Not measured: run `python -m benchmarks exact`.",
    } <= set(page.splitlines())
