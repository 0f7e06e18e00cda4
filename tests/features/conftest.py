import pytest

from tests.support.raw_tables import create_raw_table, train_raw_model


@pytest.fixture(scope="session")
def raw_model_directory(native_pool, tmp_path_factory):
    """It has a boosted model, m.parquet, that was trained in Tokyo's time zone."""
    directory = tmp_path_factory.mktemp("raw_model")
    with native_pool.borrow_connection() as connection:
        connection.execute("SET TimeZone = 'Asia/Tokyo'")
        create_raw_table(connection)
        train_raw_model(connection)
        connection.execute(f"COPY m TO '{directory}/m.parquet'; RESET TimeZone")
    return directory


@pytest.fixture
def load_raw_model(raw_model_directory):
    """Return a function that creates the model `m`, and 300 further rows `t`."""

    def load_tables(connection):
        connection.execute(f"CREATE TABLE m AS FROM '{raw_model_directory}/m.parquet'; SET TimeZone = 'Asia/Tokyo'")
        create_raw_table(connection, 300, seed=1)
        return connection

    return load_tables


@pytest.fixture
def raw_connection(connection, load_raw_model):
    return load_raw_model(connection)


@pytest.fixture
def any_raw_connection(any_connection, load_raw_model):
    return load_raw_model(any_connection)
