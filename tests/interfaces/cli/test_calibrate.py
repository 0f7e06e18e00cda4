"""The calibrate command, and the flags for intervals."""

import numpy as np

from duckdb_tree.interfaces.cli.main import main
from tests.support.calibration import create_noisy_tables
from tests.support.sql import fetch_column, fetch_rows


def test_commands_equal_sql(connection, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    create_noisy_tables(connection, 500, 1000)
    connection.execute("CREATE TABLE base AS FROM train_tree('t', 'y', max_leaves := 2, algorithm := 'bitmap')")
    connection.execute("CREATE TABLE m AS FROM tree_calibrate('base', 'new_rows')")
    connection.execute("COPY base TO 'base.parquet'; COPY new_rows TO 'new_rows.csv'")
    query = "SELECT i.* FROM (SELECT predict_interval('m', r, 0.9) AS i FROM new_rows r)"
    expected = np.array(fetch_rows(connection, query))

    assert main(["calibrate", "base.parquet", "new_rows.csv", "-o", "m.parquet"]) == 0
    assert main(["predict", "m.parquet", "new_rows.csv", "--interval", "0.9", "-o", "scores.parquet"]) == 0
    np.testing.assert_array_equal(fetch_rows(connection, "SELECT lower, upper FROM 'scores.parquet'"), expected)
    assert main(["export", "m.parquet", "--bound", "upper", "--coverage", "0.9"]) == 0
    upper_bounds = fetch_column(connection, f"SELECT {capsys.readouterr().out} FROM new_rows")
    np.testing.assert_allclose(upper_bounds, expected[:, 1])

    assert main(["predict", "base.parquet", "new_rows.csv", "--interval", "0.9"]) == 1
    assert "has no calibration" in capsys.readouterr().err
