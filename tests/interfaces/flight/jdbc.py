"""A replay of the calls that Arrow's Flight SQL JDBC driver makes. Each docstring names the Java code that it follows.

The driver decides between a query and an update by the result schema in releases up to 19.0, and by `is_update` in
20.0. Release 18.3 sends every PreparedStatement.execute as a query, and sets no user agent.
"""

import contextlib
import datetime
import decimal

import pyarrow as pa
from pyarrow import flight

from tests.interfaces.flight.clients import TOKEN, PlainClient
from tests.interfaces.flight.protocol import decode_fields, encode_fields, fetch_result, pack_message, run_action

DRIVER_VERSIONS = ["18.3", "19.0", "20.0"]
_MILLISECOND = datetime.timedelta(milliseconds=1)
_EPOCH = datetime.datetime(1970, 1, 1)


class JdbcConnection(PlainClient):
    def __init__(self, uri, version="20.0"):
        """ArrowFlightSqlClientHandler.Builder.build, with a user name and a password."""
        options = [("grpc.primary_user_agent", f"JDBC Flight SQL Driver {version}")]
        super().__init__(uri, generic_options=[] if version == "18.3" else options)
        self.version = version
        self.headers = [self.flight_client.authenticate_basic_token("user", TOKEN)]

    def execute_statement(self, sql):
        """Statement.execute, through ArrowFlightMetaImpl.prepareAndExecute. Return a table or an update count."""
        with contextlib.closing(PreparedStatement(self, sql)) as statement:
            return statement.execute_update() if statement.is_update else statement.execute_query()

    def execute_prepared(self, sql, *values):
        """PreparedStatement.execute, through ArrowFlightMetaImpl.execute."""
        with contextlib.closing(PreparedStatement(self, sql)) as statement:
            statement.bind_rows([values])
            is_update = statement.is_update and self.version != "18.3"
            return statement.execute_update() if is_update else statement.execute_query()

    def execute_batch(self, sql, rows):
        """PreparedStatement.executeBatch or, with one row, executeUpdate. Both always send an update."""
        with contextlib.closing(PreparedStatement(self, sql)) as statement:
            statement.bind_rows(rows)
            return statement.execute_update()


class PreparedStatement:
    """FlightSqlClient.PreparedStatement."""

    def __init__(self, connection, sql):
        request = pack_message("ActionCreatePreparedStatementRequest", encode_fields((1, sql)))
        [response] = run_action(connection, "CreatePreparedStatement", request)
        fields = dict(decode_fields(dict(decode_fields(response))[2]))
        self.result_schema, self.parameter_schema = (pa.ipc.read_schema(pa.py_buffer(fields[i])) for i in (2, 3))
        self.is_update = bool(fields[4]) if connection.version == "20.0" else not len(self.result_schema)
        self._connection = connection
        self._handle = fields[1]
        self._parameters = pa.record_batch({})

    def bind_rows(self, rows):
        """AvaticaParameterBinder: the server's schema decides the type of each vector."""
        columns = zip(zip(*rows, strict=True), self.parameter_schema.types, strict=True)
        arrays = [pa.array([_convert_value(value, dtype) for value in values], dtype) for values, dtype in columns]
        self._parameters = pa.record_batch(arrays, schema=self.parameter_schema)

    def execute_query(self):
        if len(self._parameters):
            self._handle = self._put_parameters("CommandPreparedStatementQuery")
        return fetch_result(self._connection, "CommandPreparedStatementQuery", (1, self._handle))

    def execute_update(self):
        """AvaticaConnection opens a result set if the count is -1, whose constructor executes the statement again."""
        count = self._put_parameters("CommandPreparedStatementUpdate")
        return self.execute_query() if count == 2**64 - 1 else count

    def close(self):
        request = pack_message("ActionClosePreparedStatementRequest", encode_fields((1, self._handle)))
        run_action(self._connection, "ClosePreparedStatement", request)

    def _put_parameters(self, command_name):
        """Return field 1 of the response. Without parameters, the driver sends a batch that has no columns."""
        descriptor = flight.FlightDescriptor.for_command(pack_message(command_name, encode_fields((1, self._handle))))
        writer, metadata_reader = self._connection.call_method("do_put", descriptor, self._parameters.schema)
        with writer:
            writer.write_batch(self._parameters)
            writer.done_writing()
            response = metadata_reader.read()
        return dict(decode_fields(response.to_pybytes())).get(1, 0)


def _convert_value(value, dtype):
    """The AvaticaParameterConverter classes. They write milliseconds into a time or timestamp vector of any unit."""
    match value:
        case None:
            return None
        case bool() if pa.types.is_boolean(dtype):
            return value
        case int() | float() if pa.types.is_integer(dtype):  # Number.intValue and longValue wrap around
            return (int(value) + 2 ** (dtype.bit_width - 1)) % 2**dtype.bit_width - 2 ** (dtype.bit_width - 1)
        case int() | float() if pa.types.is_floating(dtype):
            return float(value)
        case str() if pa.types.is_string(dtype):
            return value
        case bytes() if pa.types.is_binary(dtype):
            return value
        case decimal.Decimal() if pa.types.is_decimal(dtype) and -value.as_tuple().exponent == dtype.scale:
            return value
        case datetime.datetime() if pa.types.is_timestamp(dtype):
            return (value - _EPOCH) // _MILLISECOND
        case datetime.time() if pa.types.is_time(dtype):
            return (datetime.datetime.combine(_EPOCH, value) - _EPOCH) // _MILLISECOND
        case datetime.date() if pa.types.is_date32(dtype):
            return value
        case list() if pa.types.is_list(dtype):
            return [_convert_value(item, dtype.value_type) for item in value]
    raise TypeError(f"the driver cannot bind {value!r} to {dtype}")
