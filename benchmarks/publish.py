"""Write the manual's tables and charts from benchmarks/results/: python -m benchmarks.publish

A page has a block from `<!-- generated: KEY -->` to `<!-- end -->`. KEY is `SUITE/TABLE`, or one of OVERVIEWS.
"""

import json
import re
from collections import defaultdict
from statistics import median
from typing import NamedTuple

from benchmarks.harness import ACCURACY, format_ratio, format_value
from benchmarks.recording import OUTPUT_DIRECTORY, RESULTS_DIRECTORY, ROOT_DIRECTORY, format_header, format_row
from benchmarks.suites import ESTIMATED_SECONDS_BY_SUITE

PAGES = "docs/benchmarks.md", "docs/streams.md"
BLOCK_PATTERN = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
MAXIMIZED_METRICS = ACCURACY, "AUC"
TIE_TOLERANCE = 0.001  # relative to our value


class Speedup(NamedTuple):
    ratio: float
    case: str
    peer: str


def read_results():
    """Return the record of each suite that has one, in the order of the suites."""
    paths = (RESULTS_DIRECTORY / f"{suite}.json" for suite in ESTIMATED_SECONDS_BY_SUITE)
    return {path.stem: json.loads(path.read_text("utf-8")) for path in paths if path.exists()}


def iter_comparisons(results):
    """Yield the group, the case, the metric, our value, the best peer and its value."""
    for record in results.values():
        for comparison in record["comparisons"]:
            group, _, case = comparison["job"].partition(": ")
            metric = comparison["metric"]
            peers = comparison["peers"]
            select_best = max if metric in MAXIMIZED_METRICS else min
            peer = select_best(peers, key=peers.get)
            yield group, case, metric, comparison["ours"], peer, peers[peer]


def group_speedups(results):
    speedups_by_group = defaultdict(list)
    for group, case, metric, seconds, peer, peer_seconds in iter_comparisons(results):
        if metric == "time":
            speedups_by_group[group].append(Speedup(peer_seconds / seconds, case, peer))
    return speedups_by_group


def format_table(header, rows):
    return "\n".join([format_header(header), *map(format_row, rows)])


def format_summary(results):
    rows = []
    for group, speedups in group_speedups(results).items():
        ratios = [speedup.ratio for speedup in speedups]
        peers = dict.fromkeys(speedup.peer for speedup in speedups)
        cells = (format_ratio(aggregate(ratios)) for aggregate in (min, median, max))
        rows.append([group, str(len(speedups)), "; ".join(peers), *cells])
    return format_table(["jobs", "count", "fastest peers", "lowest ratio", "median", "highest"], rows)


def format_peers_ahead(results):
    cases_by_key = defaultdict(list)
    for group, case, metric, value, peer, peer_value in iter_comparisons(results):
        advantage = peer_value - value if metric in MAXIMIZED_METRICS else value - peer_value
        if advantage > TIE_TOLERANCE * abs(value):
            values = f"{format_value(metric, value)} against {peer}'s {format_value(metric, peer_value)}"
            cases_by_key[group, metric].append(f"{case}: {values}" if case else values)
    rows = ([*key, "<br>".join(cases)] for key, cases in cases_by_key.items())
    return format_table(["jobs", "metric", "where a peer is ahead"], rows)


def format_environments(results):
    suites_by_text = defaultdict(list)
    for suite, record in results.items():
        versions = ", ".join(map(" ".join, record["environment"]["versions"].items()))
        machine = "{cores} cores ({cpu}) and {memory_gib} GiB".format_map(record["environment"])
        suites_by_text[f"{machine}, with {versions}."].append(f"`{suite}`")
    return "\n\n".join(
        f"{', '.join(suites) if len(suites_by_text) > 1 else 'All suites'} ran on {text}"
        for text, suites in suites_by_text.items()
    )


OVERVIEWS = {"summary": format_summary, "peers ahead": format_peers_ahead, "environment": format_environments}


def find_tables(results, key):
    suite, name = key.split("/", 1)
    return [table for table in results.get(suite, {}).get("tables", []) if table["name"] == name and table["rows"]]


def format_block(results, key):
    if key in OVERVIEWS:
        return OVERVIEWS[key](results)
    suite = key.split("/")[0]
    if not (tables := find_tables(results, key)):
        return f"Not measured: run `python -m benchmarks {suite}`."
    paragraphs = [format_table(table["header"], table["rows"]) for table in tables]
    if not results[suite]["is_complete"] and tables[-1] is results[suite]["tables"][-1]:
        paragraphs.append(f"The suite `{suite}` stopped early, so rows may be missing.")
    return "\n\n".join(paragraphs)


def fill_page(text, results):
    return BLOCK_PATTERN.sub(lambda match: f"{match[1]}\n{format_block(results, match[2])}\n\n{match[3]}", text)


def main():
    from benchmarks import plotting  # needs the extra `bench`, unlike the rest of this module

    results = read_results()
    (OUTPUT_DIRECTORY / "docs").mkdir(parents=True, exist_ok=True)
    for page in PAGES:
        text = fill_page((ROOT_DIRECTORY / page).read_text("utf-8"), results)
        (OUTPUT_DIRECTORY / page).write_text(text, "utf-8")
        for line in re.findall(r"^(?:Not measured|The suite .* stopped early).*", text, re.MULTILINE):
            print(f"{page}: {line}")
    if speedups_by_group := group_speedups(results):
        plotting.plot_speedups(speedups_by_group, OUTPUT_DIRECTORY / "docs/speed.svg")
    if curves := find_tables(results, "stream_experiments/learning curve"):
        [noise_table] = find_tables(results, "stream_experiments/noise")
        plotting.plot_accuracy_curves(curves[0], noise_table, OUTPUT_DIRECTORY / "docs/streams.svg")


if __name__ == "__main__":
    main()
