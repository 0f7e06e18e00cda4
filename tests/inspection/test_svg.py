"""tree_svg."""

import itertools
import re
from pathlib import Path

import pytest

from duckdb_tree.inspection.node_labels import estimate_text_width, wrap_text
from tests.support.exports import fetch_svg, get_card_texts
from tests.support.sql import assert_query_error, fetch_value, train_on_values, train_unpruned_tree
from tests.support.tables import SPECIAL_STRINGS, create_mixed_table

SVG_TAGS = {"svg", "title", "rect", "circle", "text", "path", "g"}


def test_cards_show_condition_probability_and_row_count(connection):
    train_on_values(connection, "(1, 'a'), (1, 'a'), (1, 'b'), (3000, 'b'), (NULL, 'b')")
    svg = fetch_svg(connection)
    assert get_card_texts(svg) == [
        ["All rows", "b: 60%", "5 rows (100% of all)"],
        ["x ≤ 2000", "a: 67%", "3 rows (60% of all)"],
        ["x > 2000, or missing", "b: 100%", "2 rows (40% of all)"],
    ]
    *_, bar_width, first_width, second_width = (float(bar.get("width")) for bar in svg.find("{*}g").findall("{*}rect"))
    assert (first_width / bar_width, second_width / bar_width) == pytest.approx((0.4, 0.6))


@pytest.mark.parametrize(
    ("values", "expected_labels"),
    [
        ("(true, 'a'), (false, 'b')", {"x is true", "x is false"}),
        ("(1, 'a'), (NULL, 'b')", {"x is missing", "x is not missing"}),
        ("(DATE '2024-01-01', 'a'), ('2024-01-02', 'b')", {"x ≤ 2024-01-01", "x > 2024-01-01"}),
        ("('p', 'a'), ('', 'a'), ('r', 'b'), ('s', 'b'), ('t', 'b')", {"x is '' or p", "x is not '' or p"}),
    ],
)
def test_branch_labels_are_plain_english(connection, values, expected_labels):
    train_on_values(connection, values)
    assert {card[0] for card in get_card_texts(fetch_svg(connection))[1:]} == expected_labels


@pytest.mark.parametrize("arguments", ["", ", max_depth := 0", ", max_depth := 6"])
def test_deep_subtrees_are_collapsed_and_cards_do_not_overlap(connection, arguments):
    create_mixed_table(connection, 3000, class_count=26)
    train_unpruned_tree(connection)
    svg = fetch_svg(connection, arguments)
    cards = get_card_texts(svg)
    collapsed_leaf_counts = [int(re.sub(r"\D", "", card[0])) for card in cards if card[0].endswith(" leaves")]
    terminal_count = (len(cards) + 1) // 2
    leaf_count = terminal_count - len(collapsed_leaf_counts) + sum(collapsed_leaf_counts)
    assert leaf_count == fetch_value(connection, "SELECT count(*) FROM m WHERE is_leaf")
    assert terminal_count <= 16 or arguments

    boxes = []
    for card in svg.findall("{*}g"):
        x, y = map(float, re.findall(r"[\d.]+", card.get("transform")))
        boxes.append((x, y, y + float(card.find("{*}rect").get("height"))))
    for (x, _, bottom), (next_x, next_top, _) in itertools.pairwise(sorted(boxes)):
        assert x < next_x or bottom < next_top
    assert max(bottom for *_, bottom in boxes) < float(svg.get("height"))


def test_excessive_or_negative_max_depth_is_rejected(connection):
    create_mixed_table(connection, 6000, class_count=26)
    train_unpruned_tree(connection)
    assert_query_error(connection, "SELECT tree_svg('m', max_depth := 99)", "tree_svg: ", "limit of 2,000 nodes")
    assert_query_error(connection, "SELECT tree_svg('m', max_depth := -1)", "max_depth cannot be -1")


def test_names_and_labels_are_escaped(connection):
    script = "</text><script>alert(1)</script>"
    labels = [*SPECIAL_STRINGS, script, "\x00\x1b\uffff", "&amp;"]
    connection.execute('CREATE TABLE t AS SELECT unnest($1) AS "<a href=""x"">", unnest($1) AS y', [labels])
    train_unpruned_tree(connection, "categorical := ['y']")
    svg = fetch_svg(connection, ", max_depth := 20")
    assert {element.tag.partition("}")[2] for element in svg.iter()} == SVG_TAGS
    assert {"<b>", "&amp;", "two\\nlines", script} <= {text.text for text in svg.findall("{*}text")}


@pytest.mark.parametrize("text", ["short", "several words " * 3, "W" * 500, "a_long_column_name_" * 9, "顧客" * 40])
def test_wrap_text_respects_max_width_and_max_lines(text):
    lines = wrap_text(text, max_width=15, max_lines=3)
    assert len(lines) <= 3
    assert max(map(estimate_text_width, lines)) <= 15
    assert lines[-1].endswith("…") or "".join(lines).replace(" ", "") == text.replace(" ", "")


def test_long_class_labels_lose_their_common_prefix(connection):
    train_on_values(connection, "(1, 'yearly household income is low'), (2, 'yearly household income is high')")
    assert [card[1] for card in get_card_texts(fetch_svg(connection))[1:]] == ["…low: 100%", "…high: 100%"]


def test_the_tutorial_reproduces_the_svg_in_the_docs(connection, tmp_path, monkeypatch):
    project_directory = Path(__file__).parents[2]
    monkeypatch.chdir(tmp_path)
    connection.execute((project_directory / "examples/sql/quickstart.sql").read_text("utf-8")).fetchall()
    tutorial = (project_directory / "docs/tutorial.md").read_text("utf-8")
    training_sql, svg_sql, *_ = re.findall(r"```sql\n(.*?)```", tutorial, re.DOTALL)
    connection.execute(training_sql + svg_sql)
    assert Path("tree.svg").read_text("utf-8") == (project_directory / "docs/tree.svg").read_text("utf-8")
