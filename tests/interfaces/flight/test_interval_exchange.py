"""The exchange for intervals returns the same results as SQL's predict_interval."""

import pyarrow as pa
import pytest

from tests.support.calibration import create_noisy_tables


@pytest.fixture
def table(client, connection):
    """The tree reads only x, so the other columns serve the scale alone."""
    create_noisy_tables(connection, 1000, 1)
    client.upload_table(connection.sql("FROM t").to_arrow_table(), "t")
    client.execute_sql("CREATE TABLE base AS FROM train_tree('t', 'y', max_leaves := 2, algorithm := 'bitmap')")
    client.execute_sql("CREATE TABLE m AS FROM tree_calibrate('base', 't')")
    return client.fetch_table("FROM t")


@pytest.mark.parametrize("arguments", [(), ("0.95",)])
def test_exchange_equals_sql(client, table, arguments):
    call = f"predict_interval({', '.join(["'m'", 't', *arguments])})"
    expected = client.fetch_table(f'SELECT {call} AS "interval" FROM t')
    assert client.exchange_table(table, "predict_interval", "m", *arguments).to_pylist() == expected.to_pylist()


def test_invalid_coverage_is_rejected(client, table):
    with pytest.raises(pa.ArrowException, match="coverage cannot be '95%'"):
        client.exchange_table(table, "predict_interval", "m", "95%")
