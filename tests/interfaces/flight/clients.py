"""Test helpers around the ADBC and pyarrow clients."""

import time

import adbc_driver_flightsql.dbapi
from pyarrow import flight

TOKEN = "test-token"
DATASET_QUERY = "SELECT i AS id, i % 10 AS x, 'c' || i % 3 AS c, x > 4 AND c <> 'c0' AS y FROM range(300) AS numbers(i)"
UNBOUNDED_QUERY = "FROM range(1000000000000)"
BLOCKING_QUERY = f"SELECT max(hash(range)) {UNBOUNDED_QUERY}"


def connect_adbc(uri, autocommit=True, token=TOKEN, **options):
    options = options or {"adbc.flight.sql.authorization_header": f"Bearer {token}"}
    return adbc_driver_flightsql.dbapi.connect(uri, db_kwargs=options, autocommit=autocommit)


def execute_sql(connection, query, parameters=None):
    """Run `query` on an ADBC connection, and return its rows."""
    with connection.cursor() as cursor:
        return cursor.execute(query, parameters).fetchall()


class PlainClient:
    """A pyarrow Flight client that sends the token with each call."""

    def __init__(self, uri, token=TOKEN, **settings):
        self.flight_client = flight.connect(uri, **settings)
        self.headers = [(b"authorization", f"Bearer {token}".encode())]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.flight_client.close()

    def call_method(self, method, *arguments, timeout_seconds=120):
        options = flight.FlightCallOptions(timeout_seconds, headers=self.headers)
        return getattr(self.flight_client, method)(*arguments, options=options)

    def start_session(self):
        self.headers = [self.flight_client.authenticate_basic_token("anyone", TOKEN)]

    def open_stream(self, query, **options):
        return self.call_method("do_get", flight.Ticket(query), **options)

    def fetch_table(self, query, **options):
        return self.open_stream(query, **options).read_all()

    def execute_sql(self, query):
        return [tuple(row.values()) for row in self.fetch_table(query).to_pylist()]

    def upload_table(self, table, *path):
        with self.call_method("do_put", flight.FlightDescriptor.for_path(*path), table.schema)[0] as writer:
            writer.write_table(table)

    def open_exchange(self, *path):
        return self.call_method("do_exchange", flight.FlightDescriptor.for_path(*path))

    def predict_table(self, model, table):
        return self.exchange_table(table, "predict", model)

    def exchange_table(self, table, *path):
        writer, reader = self.open_exchange(*path)
        with writer:
            writer.begin(table.schema)
            writer.write_table(table)
            writer.done_writing()
            return reader.read_all()


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
