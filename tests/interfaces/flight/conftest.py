import contextlib

import pytest

from duckdb_tree.interfaces.flight.database import Database
from duckdb_tree.interfaces.flight.limits import ServerLimits
from duckdb_tree.interfaces.flight.server import Server
from tests.interfaces.flight.clients import TOKEN, PlainClient, connect_adbc
from tests.interfaces.flight.jdbc import JdbcConnection


@pytest.fixture
def start_server():
    """A factory of in-process servers, so that the kernels are not loaded again for each test."""
    with contextlib.ExitStack() as stack:

        def start_server(limits=None, **database_options):
            database = stack.enter_context(contextlib.closing(Database(**database_options)))
            server = Server(database, "grpc://127.0.0.1:0", TOKEN, limits or ServerLimits())
            server.uri = f"grpc://127.0.0.1:{server.port}"
            stack.callback(server.stop_serving)
            return server

        yield start_server


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def client(server):
    with PlainClient(server.uri) as plain_client:
        yield plain_client


@pytest.fixture
def jdbc(server):
    with JdbcConnection(server.uri) as connection:
        yield connection


@pytest.fixture
def adbc_connection(server):
    """An ADBC connection in autocommit mode."""
    with connect_adbc(server.uri) as connection:
        yield connection
