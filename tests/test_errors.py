import pickle

import pytest

from duckdb_tree.errors import Argument, RowTypeError, TreeError, prefix_errors


def test_arguments_are_rendered_by_the_interface_and_user_text_is_not():
    name = "task := 'x'"
    with pytest.raises(TreeError) as exception_info, prefix_errors("train_tree"):
        raise TreeError(t"column {name!r} has {1234:,} values", t"pass {Argument('task', 'regression')}")
    error = exception_info.value
    assert str(error) == "train_tree: column \"task := 'x'\" has 1,234 values; pass task := 'regression'."
    flag_message = error.format_message(lambda argument: f"--{argument.name} {argument.value}")
    assert flag_message == "column \"task := 'x'\" has 1,234 values; pass --task regression."


@pytest.mark.parametrize("error", [RowTypeError(), TreeError("reason", t"pass {Argument('seed', 1)}")])
def test_errors_survive_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy)) == (type(error), str(error))
