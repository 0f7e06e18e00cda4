"""The run, train, predict and evaluate commands."""

import gzip
import json
import os
import subprocess
import sys
from datetime import date
from pathlib import Path

import duckdb
import pytest

import duckdb_tree
from duckdb_tree.interfaces.cli.main import main

SCRIPT = """
CREATE TABLE t AS SELECT i AS x, if(i > 4, 'a;b', 'c') AS y FROM range(100) r(i);
CREATE TABLE m AS FROM train_tree('t', 'y');
SELECT tree_text('m');
SELECT count(*) AS nodes FROM m;
"""


def test_run_prints_results_and_persists_the_database(tmp_path):
    (tmp_path / "first.sql").write_text("\ufeff" + SCRIPT, "utf-8", newline="\r\n")
    (tmp_path / "second.sql").write_text("SELECT predict('m', {'x': 50})")

    def run_script(file_name):
        command = [sys.executable, "-m", "duckdb_tree", "run", file_name, "--db", "persistent.duckdb"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    first_result = run_script("first.sql")
    assert first_result.stdout.startswith("Tree for y: 2 leaves")
    assert "nodes" in first_result.stdout
    assert first_result.stderr == ""
    assert run_script("second.sql").stdout == "a;b\n"


@pytest.mark.parametrize(
    ("script", "expected_prefix"),
    [
        (None, "duckdb-tree: [Errno 2]"),
        ("SELEC 1", "duckdb-tree: Parser Error"),
        (SCRIPT.replace("'y')", "'why')"), "duckdb-tree: train_tree: the source has no column 'why'"),
    ],
)
def test_run_reports_an_error_on_one_line(tmp_path, capsys, script, expected_prefix):
    if script:
        (tmp_path / "script.sql").write_text(script)
    assert main(["run", str(tmp_path / "script.sql")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(expected_prefix)


HEADER = ["id", "plan", "spend", "joined", "status"]
CUSTOMERS = [(f"{i:03}", "ab"[i % 2], i * 37 % 100 + 0.5, date(2024, 1 + i % 12, 1 + i % 28)) for i in range(60)]
ROWS = [(*row, "left" if row[3].month > 9 or (row[1] == "a" and row[2] > 40) else "stayed") for row in CUSTOMERS]
TRAIN = ["train", "data.csv", "status", "--prune", "none", "--min-leaf-rows", "1", "--exclude", "id"]
PREDICT = ["predict", "model.parquet", "data.csv"]


def format_csv(delimiter=",", date_format="%Y-%m-%d", decimal_separator=".", rows=ROWS):
    def format_cell(cell):
        return cell.strftime(date_format) if isinstance(cell, date) else str(cell).replace(".", decimal_separator)

    return "".join(delimiter.join(map(format_cell, row)) + "\n" for row in [HEADER, *rows])


CSV_TEXT = format_csv()


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Runs a command in a directory with data.csv. It returns stdout or, with `expect_error`, the line on stderr."""
    monkeypatch.chdir(tmp_path)
    Path("data.csv").write_text(CSV_TEXT)

    def run_and_capture(*arguments, expect_error=False):
        exit_code = main(arguments)
        stdout, stderr = capsys.readouterr()
        assert exit_code == expect_error, stderr
        assert (len(stderr.splitlines()), stdout) == (1, "") if expect_error else stderr == ""
        return stderr or stdout

    return run_and_capture


def test_exposure_is_read_in_training_prediction_and_evaluation(run_command):
    Path("claims.csv").write_text("plan,years,claims\na,1,1\nb,3,7\n")
    options = "--kind", "boosted", "--loss", "poisson", "--exposure", "years", "--features", "plan", "--max-depth", "0"
    run_command("train", "claims.csv", "claims", *options, "-o", "model.parquet")
    lines = run_command("predict", "model.parquet", "claims.csv").splitlines()[1:]
    assert [float(line.split(",")[-1]) for line in lines] == pytest.approx([2, 6])
    assert json.loads(run_command("evaluate", "model.parquet", "claims.csv"))["mae"] == pytest.approx(1)


def test_evaluate_prints_a_line_for_each_segment(run_command):
    run_command(*TRAIN, "--features", "spend", "-o", "model.parquet")
    lines = run_command("evaluate", "model.parquet", "data.csv", "--segment-by", "plan").splitlines()
    assert [(row["segment"], row["row_count"]) for row in map(json.loads, lines)] == [("a", 30), ("b", 30)]


def test_train_then_predict(run_command):
    assert run_command(*TRAIN, "-o", "model.parquet").startswith("Tree for status: ")
    output_lines = run_command(*PREDICT, "--probability", "left").splitlines()
    assert output_lines[0] == ",".join([*HEADER, "prediction", "probability"])
    assert output_lines[1:] == [
        f"{line},{row[4]},{float(row[4] == 'left')}" for line, row in zip(CSV_TEXT.splitlines()[1:], ROWS, strict=True)
    ]

    duckdb.sql("COPY (FROM 'data.csv') TO 'it''s.parquet'")
    assert run_command("train", "it's.parquet", *TRAIN[2:]) == run_command(*TRAIN)
    assert run_command("predict", "model.parquet", "it*.parquet", "-o", "out.parquet", "--column", "a guess") == ""
    assert duckdb.sql("""SELECT count(*) FROM 'out.parquet' WHERE "a guess" = status""").fetchall() == [(60,)]


def test_predict_writes_explanations_as_json_or_as_structs(run_command):
    run_command(*TRAIN, "-o", "model.parquet")
    with duckdb_tree.connect() as connection:
        query = "SELECT predict_explain('model.parquet', t, ?, ?, ?) FROM 'data.csv' t"
        run_command(*PREDICT, "--explain", "-o", "out.csv")
        actual = [(json.loads(text),) for (text,) in connection.sql("SELECT explanation FROM 'out.csv'").fetchall()]
        assert actual == connection.execute(query, [None, None, None]).fetchall()
        flags = ["--probability", "left", "--method", "path", "--top-k", "1", "--column", "risk"]
        run_command(*PREDICT, *flags, "-o", "out.parquet")
        actual = connection.sql("SELECT risk_explanation FROM 'out.parquet'").fetchall()
        assert actual == connection.execute(query, ["left", "path", 1]).fetchall()
    assert "--top-k cannot be 0" in run_command(*PREDICT, "--top-k", "0", expect_error=True)


def test_group_by_trains_and_scores_each_group(run_command):
    text = run_command(*TRAIN, "--group-by", "plan", "-o", "model.parquet")
    assert [line for line in text.splitlines() if line.startswith("Group")] == ["Group plan = 'a'", "Group plan = 'b'"]
    Path("data.csv").write_text(format_csv(rows=[*ROWS, ("999", "c", *ROWS[0][2:])]))
    predictions = [line.rpartition(",")[2] for line in run_command(*PREDICT).splitlines()[1:]]
    assert predictions == [*(row[4] for row in ROWS), ""]


def test_flags_are_passed_to_the_learner(run_command):
    run_command(*TRAIN, "--max-depth", "1", "--exclude", '["plan"]', "--exclude", "spend, id", "-o", "model.parquet")
    query = "SELECT info->>'$.features[*].name', info->>'$.options.max_depth' FROM 'model.parquet' WHERE depth = 0"
    assert duckdb.sql(query).fetchall() == [(["joined"], "1")]


def test_train_supports_forests_weights_and_regression(run_command):
    assert run_command(*TRAIN, "--kind", "forest", "--trees", "3", "--seed", "1").startswith("Tree 0 in a forest of 3")
    assert "all rows → left (99." in run_command(*TRAIN, "--class-weight", '{"left": 1e3}', "--max-depth", "0")
    assert "spend" not in run_command(*TRAIN, "--weight", "spend", "--features", "plan", "--memory-limit", "100MB")
    run_command("train", "data.csv", "spend", "--max-depth", "0", "--complexity", ".01", "-o", "model.parquet")
    prediction = run_command(*PREDICT).splitlines()[1].rpartition(",")[2]
    assert float(prediction) == pytest.approx(sum(row[2] for row in ROWS) / len(ROWS))


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("\ufeff" + format_csv("\t").replace("\n", "\r\n"), []),
        (format_csv(", "), []),
        ("Customers,,,,\n,,,,\n" + CSV_TEXT + ",,,,\n\n", []),
        (format_csv(date_format="%m/%d/%Y"), []),
        (format_csv(date_format="%d %b %Y"), []),
        (format_csv(date_format="%B %d %Y"), []),
        (CSV_TEXT.replace("status\n", "status,\n"), []),
        (CSV_TEXT + "NA,NA , ?,\t?,\u00a0NA\n", ["--nullstr", "NA", "--nullstr", "?"]),
        (format_csv(date_format="%d.%m.%y"), ["--dateformat", "%d.%m.%y"]),
        (format_csv(";", decimal_separator=","), ["--decimal-separator", ","]),
        (CSV_TEXT + "NA,NA,,?,NA\n", ["--nullstr", "NA", "--nullstr", "?"]),
        (CSV_TEXT.replace("\n0", "\n#"), []),
        (CSV_TEXT.replace(",a,", '," a ",', 3).replace("\n", "\r\n", 9) + "  ", []),
        (CSV_TEXT.replace("\n", "\n'x,", 60).replace(",a,", "',a,").replace(",b,", "',b,"), []),
    ],
    ids=[
        "windows",
        "spaces",
        "title",
        "month first",
        "month names",
        "long month names",
        "delimiter after the header",
        "padded nulls",
        "short years",
        "commas",
        "nulls",
        "hashes",
        "edited",
        "single quotes",
    ],
)
def test_results_are_independent_of_the_csv_dialect(run_command, text, flags):
    expected = run_command(*TRAIN, "-o", "model.parquet")
    Path("data.csv").write_bytes(text.encode())
    assert run_command(*TRAIN, *flags) == expected
    output_lines = run_command(*PREDICT, *flags).splitlines()
    assert [line.rpartition(",")[2] for line in output_lines[1:]] == [row[4] for row in ROWS]


def test_compact_timestamps_are_read_as_timestamps(run_command):
    expected = run_command(*TRAIN, "-o", "model.parquet")
    Path("data.csv").write_text(format_csv(date_format="%Y%m%dT000000"))
    assert len(run_command(*TRAIN, "-o", "model.parquet").splitlines()) == len(expected.splitlines())
    assert duckdb.sql("SELECT info->>'$.features[2].type' FROM 'model.parquet'").fetchall()[0] == ("TIMESTAMP",)
    assert json.loads(run_command("evaluate", *PREDICT[1:]))["accuracy"] == 1


def test_ambiguous_text_dates_need_a_format(run_command):
    Path("data.csv").write_text(format_csv(date_format="%d/%m/%Y %H:%M", rows=ROWS[28:40]))
    message = run_command(*TRAIN, expect_error=True)
    assert "--timestampformat '%d/%m/%Y %H:%M' or --timestampformat '%m/%d/%Y %H:%M'" in message
    assert "joined" in run_command(*TRAIN, "--features", "joined", "--timestampformat", "%d/%m/%Y %H:%M")


def test_identifier_with_some_leading_zeros_is_skipped(run_command):
    Path("data.csv").write_text("id,x,y\n" + "".join(f"{i:02},{i % 7},{'b' if i > 99 else 'a'}\n" for i in range(200)))
    assert "it only identifies rows" in run_command("train", "data.csv", "y")


def test_no_header_flag_keeps_the_first_row(run_command):
    Path("data.csv").write_text(CSV_TEXT.partition("\n")[2])
    assert "of 60 rows" in run_command("train", "data.csv", "column4", "--no-header", "--max-depth", "0")


def test_model_stores_its_null_and_number_formats(run_command):
    Path("data.csv").write_text("x;code;y\n" + "1,5;u;a\n2,5;u;b\n1,5;v;a\n1,5;NA;c\n" * 5)
    flags = "--nullstr", "NA", "--decimal-separator", ","
    run_command("train", "data.csv", "y", "--prune", "none", *flags, "-o", "model.parquet")
    assert [line[-1] for line in run_command(*PREDICT).splitlines()[1:]] == [*"abac"] * 5
    assert json.loads(run_command("evaluate", *PREDICT[1:]))["accuracy"] == 1


def test_evaluate_prints_the_applicable_metrics_of_tree_evaluate(run_command):
    run_command(*TRAIN, "--group-by", "plan", "--max-depth", "1", "-o", "model.parquet")
    output = run_command("evaluate", *PREDICT[1:], "--label", "stayed", "--threshold", "0.9", "--weight", "Spend")
    with duckdb_tree.connect() as connection:
        query = "FROM tree_evaluate('model.parquet', 'data.csv', 'stayed', 0.9, 'spend')"
        rows = connection.sql(query).to_arrow_table().to_pylist()
    expected = [{name: value for name, value in row.items() if value is not None} for row in rows]
    assert [row["group_key"] for row in expected] == ["a", "b"]
    assert list(map(json.loads, output.splitlines())) == expected


def test_evaluate_keeps_a_null_group_key_and_converts_labels(run_command):
    Path("data.csv").write_text("g,x,y\n" + ",0,0\n,1,1\na,0,1\na,1,0\n" * 9)
    run_command("train", "data.csv", "y", "--group-by", "g", "-o", "model.parquet")
    Path("data.csv").write_text("g,x,y\n,0,false\n,1,true\n")
    metrics = json.loads(run_command("evaluate", *PREDICT[1:]))
    assert (metrics["group_key"], metrics["accuracy"]) == (None, 1)


def test_suffix_selects_the_file_format(run_command):
    expected_text = run_command(*TRAIN, "-o", "model.parquet")
    for name in ("out.json", "out.jsonl", "OUT.TSV.gz"):
        run_command(*PREDICT, "-o", name)
        assert run_command("train", name, *TRAIN[2:], "--exclude", "prediction") == expected_text
    records = json.loads(Path("out.json").read_text())
    assert [record["prediction"] for record in records] == [row[4] for row in ROWS]
    assert list(map(json.loads, Path("out.jsonl").read_text().splitlines())) == records
    assert gzip.decompress(Path("OUT.TSV.gz").read_bytes()).startswith(b"id\tplan\t")


def test_excluded_weight_column_keeps_its_type(run_command):
    assert run_command(*TRAIN, "--weight", "spend", "--exclude", "spend") == run_command(*TRAIN, "--weight", "spend")


def test_train_truncates_the_first_tree_of_an_ensemble(run_command):
    arguments = ["train", "data.csv", "spend", "--prune", "none", "--min-leaf-rows", "1", "--exclude", "id"]
    assert len(run_command(*arguments).splitlines()) > 41
    lines = run_command(*arguments, "--kind", "forest", "--trees", "1").splitlines()
    assert (len(lines), lines[-1].startswith("… tree_text returns all ")) == (41, True)


def test_predict_keeps_padding_that_the_model_or_the_output_needs(run_command):
    with duckdb_tree.connect() as connection:
        connection.execute("""CREATE TABLE t AS FROM (VALUES (' u', 'a'), ('u', 'b'), ('v', 'b')) t(x, y), range(9);
            COPY (FROM train_tree('t', 'y', features := ['x'], prune := 'none')) TO 'model.parquet'""")
    Path("data.csv").write_text("x,note\n u,n \nu,m\n")
    assert run_command(*PREDICT).splitlines()[1:] == [" u,n ,a", "u,m,b"]


def test_predict_keeps_the_row_order_of_a_glob(run_command):
    Path("data.csv").write_text("x,y\n" + "0,a\n1,b\n" * 9)
    run_command("train", "data.csv", "y", "-o", "model.parquet")
    for part, rows in enumerate([range(50_000), range(50_000, 50_010)]):
        Path(f"part{part}.csv").write_text("x\n" + "".join(f"{x}\n" for x in rows))
    lines = run_command("predict", "model.parquet", "part*.csv").splitlines()[1:]
    assert [int(line.partition(",")[0]) for line in lines] == list(range(50_010))


def test_output_is_utf8_in_any_locale(run_command):
    command = [sys.executable, "-m", "duckdb_tree", *TRAIN]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert subprocess.check_output(command, env=environment).decode() == run_command(*TRAIN)


def test_glob_matches_columns_by_name(run_command):
    Path("part 1.csv").write_text(format_csv(rows=ROWS[:30]))
    lines = format_csv(rows=ROWS[30:]).splitlines()
    Path("part 2.csv").write_text("".join(";".join(line.split(",")[::-1]) + "\n" for line in lines))
    assert run_command("train", "part*.csv", *TRAIN[2:]) == run_command(*TRAIN)


def test_predict_reads_columns_with_their_training_types(run_command):
    Path("data.csv").write_text("code,size,y\n" + "7,1,a\nx,1,b\nx,1,b\nx,9,c\n")
    run_command("train", "data.csv", "y", "--prune", "none", "--min-leaf-rows", "1", "-o", "model.parquet")
    Path("new.csv").write_text("code,size,key\n7,,12345678901234567890123\n")
    assert run_command("predict", "model.parquet", "new.csv").endswith("\n7,,12345678901234567890123,a\n")


@pytest.mark.parametrize(
    ("text", "arguments", "phrase"),
    [
        (CSV_TEXT, ["train", "nowhere.csv", "status"], "there is no file 'nowhere.csv'"),
        (CSV_TEXT, ["train", "data.csv", "staus"], "did you mean 'status'?"),
        (CSV_TEXT, [*TRAIN, "--max-depth", "deep"], "--max-depth cannot be 'deep'"),
        (CSV_TEXT, [*TRAIN, "-o", "model.csv"], "saved as Parquet"),
        (CSV_TEXT, [*TRAIN, "-o", "nowhere/model.parquet"], "directory 'nowhere' does not exist"),
        (CSV_TEXT, [*TRAIN, "--trees", "5"], "--trees does not apply to --kind tree"),
        (CSV_TEXT, [*TRAIN, "--complexity", "0.1"], "duckdb-tree: --complexity does not apply to --prune 'none'"),
        (CSV_TEXT.replace(".5", ""), ["train", "data.csv", "spend"], "--task 'regression'"),
        (CSV_TEXT.partition("\n")[2], ["train", "data.csv", "stayed"], "pass --no-header"),
        (CSV_TEXT.partition("\n")[2], PREDICT, "pass --no-header"),
        ("", TRAIN, "the data is empty"),
        (format_csv(";", decimal_separator=","), TRAIN, "--decimal-separator"),
        (format_csv(",", "%d/%m/%Y", rows=ROWS[28:40]), TRAIN, "ambiguous dates; pass --dateformat"),
        (CSV_TEXT + "1,a\n", TRAIN, "line 62"),
        (CSV_TEXT + "1,a,lots,2024-01-01,left\n", PREDICT, "line 62"),
        (CSV_TEXT.replace("joined", "when"), PREDICT, "no column 'joined'"),
        (CSV_TEXT, ["predict", "data.csv", "model.parquet"], "pass the model first"),
        (CSV_TEXT, [*PREDICT, "--column", "STATUS"], "already has a column"),
        (CSV_TEXT, [*PREDICT, "--probability", "gone"], "no class 'gone'"),
        (CSV_TEXT, [*PREDICT, "-o", "out.xlsx"], "the format of 'out.xlsx' is not supported"),
        (CSV_TEXT, [*PREDICT, "-o", "data.csv"], "is also an input"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_failure_prints_one_line_and_changes_no_file(run_command, text, arguments, phrase):
    run_command(*TRAIN, "-o", "model.parquet")
    Path("data.csv").write_text(text)
    Path("out.parquet").write_text("existing output")
    original_files = {name: Path(name).read_bytes() for name in os.listdir()}
    message = run_command(*arguments[:3], "-o", "out.parquet", *arguments[3:], expect_error=True)
    assert phrase in message
    assert len(message) < 250
    assert {name: Path(name).read_bytes() for name in os.listdir()} == original_files


def test_usage_error_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train"])
    assert capsys.readouterr().err == "duckdb-tree train: the following arguments are required: DATA; see --help.\n"


def test_version_flag_prints_the_package_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"duckdb-tree {duckdb_tree.__version__}\n"
