"""Lookup of a model's columns in its input."""

import pytest

from duckdb_tree.data.column_matching import find_column, find_column_indices, match_columns
from duckdb_tree.data.column_types import Column
from duckdb_tree.errors import TreeError


def create_columns(*names, sql_type="DOUBLE"):
    return [Column(name, sql_type) for name in names]


def test_exact_name_has_priority_over_case_insensitive_match():
    assert match_columns(create_columns("x", "X", "y"), create_columns("X", "x", "Y")) == [1, 0, 2]


def test_only_ascii_case_is_ignored():
    assert find_column_indices(["ÉA", "éa", "Ü"], create_columns("éA", "Éa", "ü")) == [1, 0, None]


def test_missing_column_hint_skips_reserved_names():
    available = create_columns("Quotas", "qouta")
    with pytest.raises(TreeError, match=r"no column 'quota' \(the target\); add it, or rename 'Quotas'"):
        find_column("quota", available, role="the target")
    with pytest.raises(TreeError, match=r"the row has no column 'quota'.*rename 'qouta'"):
        match_columns(create_columns("quota", "quotas"), available, container="the row")
