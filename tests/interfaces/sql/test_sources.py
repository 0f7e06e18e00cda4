"""File paths as sources and models."""

import duckdb
import pytest

CSV_TEXT = "x,code,y\n" + "".join(f"{i},{'uv'[i % 2]},{'ab'[i > 9 and i % 2]}\n" for i in range(40))


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_csv(text, path="rows.csv"):
    with open(path, "wb") as file:
        file.write(text.encode())


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_python_variables_do_not_replace_a_path(connection, suffix):
    csv = json = parquet = duckdb  # noqa: F841
    connection.execute(f"COPY (SELECT i AS x, i > 9 AS y FROM range(20) r(i)) TO 'rows.{suffix}'")
    connection.execute(f"COPY (FROM train_tree('rows.{suffix}', 'y')) TO 'model.parquet'")
    assert connection.execute(f"SELECT accuracy FROM tree_evaluate('model.parquet', 'rows.{suffix}')").fetchone() == (
        1,
    )


def test_types_are_detected_from_all_rows(connection):
    write_csv("x,y\n" + "0,a\n" * 30_000 + "0.4,b\n" * 9)
    connection.execute("CREATE TABLE model AS FROM train_tree('rows.csv', 'y', prune := 'none')")
    assert connection.execute("SELECT predict('model', {'x': 0.4})").fetchone() == ("b",)


@pytest.mark.parametrize(
    "text",
    [
        CSV_TEXT + "  ",
        CSV_TEXT.replace("\n", "\r\n", 9),
        CSV_TEXT.replace(",a\n", '," a "\n', 2).replace(",u,", ",u ,", 1),
        CSV_TEXT.replace("\n5,", "\n,,\n\n5,"),
        CSV_TEXT.replace(",a\n", ",a\t\n", 2).replace(",u,", ",\tu\u00a0,", 1),
    ],
    ids=["line of spaces", "mixed line endings", "padded labels", "empty rows", "tabs"],
)
def test_edited_file_gives_the_model_of_the_clean_file(connection, text):
    write_csv(text)
    write_csv(CSV_TEXT, "clean.csv")
    expected = connection.execute("WITH t AS (FROM 'clean.csv') FROM train_tree('t', 'y')").fetchall()
    assert connection.execute("FROM train_tree('rows.csv', 'y')").fetchall() == expected


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (CSV_TEXT + "1,u\n", "line 42 of 'rows.csv'"),
        (CSV_TEXT + "1,u,a\n" * 30_000 + "1,u,v,a\n", "line 30042 of 'rows.csv'"),
        (CSV_TEXT.replace("\n1,v", '\n1,"v').replace("\n3,v", '\n3,"v"'), "line 3 of 'rows.csv' has an unclosed quote"),
        (CSV_TEXT.replace(",", ", "), "padded values"),
        ("Report\n" + CSV_TEXT, "skip"),
        ("day,y\n01/02/2024,a\n03/04/2024,b\n", "ambiguous dates"),
        ("day,y\n1 Jan 2024,a\n3 Apr 2024,b\n", r"""strptime\(day, \['%d %b %Y'"""),
    ],
    ids=["short row", "late long row", "quote", "spaces", "title", "ambiguous dates", "month names"],
)
def test_file_that_would_be_misread_is_rejected(connection, text, phrase):
    write_csv(text)
    with pytest.raises(duckdb.Error, match=phrase):
        connection.execute("FROM train_tree('rows.csv', 'y')").fetchall()


def test_quoted_line_breaks_and_excluded_columns_are_accepted(connection):
    write_csv("x,day,note,y\n" + '1,01/02/2024,"p,\nq\n""r""",a\n2,03/04/2024,"s,t",b\n' * 5)
    query = "SELECT max(row_count) FROM train_tree('rows.csv', 'y', exclude := ['day'])"
    assert connection.execute(query).fetchone() == (10,)


@pytest.mark.parametrize("ending", [",", ",,", ", "])
def test_header_may_end_in_delimiters(connection, ending):
    query = "SELECT condition, row_count FROM train_tree('rows.csv', 'y')"
    write_csv(CSV_TEXT)
    expected = connection.execute(query).fetchall()
    write_csv(CSV_TEXT.replace("y\n", f"y{ending}\n"))
    assert connection.execute(query).fetchall() == expected
    write_csv(CSV_TEXT.replace("y\n", f"y{ending}\n") + "1,u\n")
    with pytest.raises(duckdb.Error, match="line 42"):
        connection.execute(query).fetchall()
