"""An info with a value of the wrong type."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from duckdb_tree.errors import TreeError
from duckdb_tree.model.node_table.info import read_info
from duckdb_tree.model.node_table.reader import read_node_table
from tests.support.model_kinds import FIXTURE_DIRECTORY

JSON_VALUES = ["", "text", 1, 1.5, True, None, [], [[]], {}, {"key": []}]


def iter_edits(value, replacement):
    """Yield copies of a JSON value, in each of which one part is `replacement`."""
    if isinstance(value, dict):
        for key in value:
            for edited in (replacement, *iter_edits(value[key], replacement)):
                yield value | {key: edited}
    elif isinstance(value, list) and value:
        for edited in (replacement, *iter_edits(value[0], replacement)):
            yield [edited, *value[1:]]


@pytest.mark.parametrize("kind", ["bitmap", "regression", "boosted_softmax", "nbtree", "stream", "lightgbm"])
def test_wrong_type_gives_a_model_or_the_error_for_an_invalid_one(kind):
    table = pq.read_table(FIXTURE_DIRECTORY / f"format-2-{kind}.parquet")
    texts = table["info"].to_pylist()
    info = json.loads(texts[0])
    info.pop("feature_summary", None)  # it is validated when it is used
    error_count = 0
    for replacement in JSON_VALUES:
        for edited in iter_edits(info, replacement):
            column = pa.array([json.dumps(edited), *texts[1:]])
            try:
                read_node_table(table.set_column(table.schema.get_field_index("info"), "info", column))
            except TreeError:
                error_count += 1
    assert error_count > 100


@pytest.mark.parametrize("value", ["", "true", 0, 1, None, []])
def test_categorical_must_be_a_boolean(value):
    info = json.loads(pq.read_table(FIXTURE_DIRECTORY / "format-2-bitmap.parquet")["info"][0].as_py())
    info["features"][0]["categorical"] = value
    with pytest.raises(TreeError, match=r"invalid: its info\.features\.categorical has a value of the wrong type"):
        read_info([json.dumps(info)])
