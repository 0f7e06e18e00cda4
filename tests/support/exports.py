"""Helpers that check exported SQL, rules and SVG."""

from xml.etree import ElementTree

from tests.support.sql import fetch_rows, fetch_value
from tests.support.tables import VALUES_BY_TYPE


def create_probe_table(connection, sql_types):
    """Create `probes`, with many combinations of each type's values, NULL, and values unseen in training."""
    columns = []
    value_lists = []
    for index, sql_type in enumerate(sql_types):
        values = [*map(str, VALUES_BY_TYPE[sql_type]), None]
        if sql_type == "VARCHAR":
            values.append("unseen")
        value_lists.append(values)
        value_index = f"(1 + hash(i * 9 + {index}) % {len(values)})::INT"
        columns.append(f"(${index + 1}::VARCHAR[])[{value_index}]::{sql_type} x{index}")
    query = f"CREATE OR REPLACE TABLE probes AS SELECT {', '.join(columns)} FROM range(300) r(i)"
    connection.execute(query, value_lists)


def assert_sql_matches_predictions(connection, source="t", label=None):
    """`label` is a SQL literal. With it, probabilities are compared."""
    expected = "predict('m', r)" if label is None else f"predict_proba('m', r, {label})"
    expression = fetch_value(connection, f"SELECT tree_sql('m', label := {label or 'NULL'})")
    assert "__tree" not in expression
    assert "predict" not in expression
    is_mismatch = "actual IS DISTINCT FROM expected OR typeof(actual) <> typeof(expected)"
    pairs = f"SELECT {expression} AS actual, {expected} AS expected FROM {source} r"
    assert fetch_rows(connection, f"FROM ({pairs}) WHERE {is_mismatch}") == []


def assert_rules_match_leaves(connection, source="t"):
    """Each row must satisfy exactly one rule: that of the leaf to which prediction routes it."""
    rules = fetch_rows(connection, "SELECT node_id, rule FROM tree_rules('m')")
    cases = ", ".join(f"CASE WHEN {rule} THEN {node_id} END" for node_id, rule in rules)
    pairs = f"""SELECT list_filter([{cases}], lambda n: n NOT NULL) AS matched_ids,
        predict_explain('m', r).node_id AS leaf_id FROM {source} r"""
    assert fetch_rows(connection, f"FROM ({pairs}) WHERE matched_ids <> [leaf_id]") == []


def fetch_svg(connection, arguments=""):
    return ElementTree.fromstring(fetch_value(connection, f"SELECT tree_svg('m'{arguments})"))


def get_card_texts(svg):
    return [[text.text for text in card.findall("{*}text")] for card in svg.findall("{*}g")]
