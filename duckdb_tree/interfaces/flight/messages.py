"""Flight SQL's protobuf messages, which pyarrow lacks, limited to the fields that the server uses.

The class names and field numbers are the protocol's. An enum is declared as INT32, which has the same wire format.
An `optional` field distinguishes unset from empty, and is sent even if it is 0 or false.
"""

import proto
from proto import BOOL, BYTES, INT32, INT64, STRING, UINT32, Field, MapField, Message, RepeatedField

# The protocol's own package name would conflict with any other library that declares these messages in this process.
__protobuf__ = proto.module(package="duckdb_tree.flight")


# Statements


class CommandStatementQuery(Message):
    query = Field(STRING, number=1)
    transaction_id = Field(BYTES, number=2)


class CommandStatementUpdate(Message):
    query = Field(STRING, number=1)
    transaction_id = Field(BYTES, number=2)


class TicketStatementQuery(Message):
    statement_handle = Field(BYTES, number=1)


class DoPutUpdateResult(Message):
    record_count = Field(INT64, number=1, optional=True)


class TableDefinitionOptions(Message):
    if_not_exist = Field(INT32, number=1)
    if_exists = Field(INT32, number=2)


class CommandStatementIngest(Message):
    table_definition_options = Field(TableDefinitionOptions, number=1)
    table = Field(STRING, number=2)
    schema = Field(STRING, number=3)
    catalog = Field(STRING, number=4)
    temporary = Field(BOOL, number=5)
    transaction_id = Field(BYTES, number=6)
    options = MapField(STRING, STRING, number=1000)


# Prepared statements


class ActionCreatePreparedStatementRequest(Message):
    query = Field(STRING, number=1)
    transaction_id = Field(BYTES, number=2)


class ActionCreatePreparedStatementResult(Message):
    prepared_statement_handle = Field(BYTES, number=1)
    dataset_schema = Field(BYTES, number=2)
    parameter_schema = Field(BYTES, number=3)
    is_update = Field(BOOL, number=4, optional=True)


class ActionClosePreparedStatementRequest(Message):
    prepared_statement_handle = Field(BYTES, number=1)


class CommandPreparedStatementQuery(Message):
    prepared_statement_handle = Field(BYTES, number=1)


class CommandPreparedStatementUpdate(Message):
    prepared_statement_handle = Field(BYTES, number=1)


class DoPutPreparedStatementResult(Message):
    prepared_statement_handle = Field(BYTES, number=1)


# Transactions


class ActionBeginTransactionResult(Message):
    transaction_id = Field(BYTES, number=1)


class ActionEndTransactionRequest(Message):
    transaction_id = Field(BYTES, number=1)
    action = Field(INT32, number=2)


# Metadata


class CommandGetSqlInfo(Message):
    info = RepeatedField(UINT32, number=1)


class CommandGetXdbcTypeInfo(Message):
    data_type = Field(INT32, number=1, optional=True)


class CommandGetCatalogs(Message):
    pass


class CommandGetDbSchemas(Message):
    catalog = Field(STRING, number=1, optional=True)
    db_schema_filter_pattern = Field(STRING, number=2, optional=True)


class CommandGetTables(Message):
    catalog = Field(STRING, number=1, optional=True)
    db_schema_filter_pattern = Field(STRING, number=2, optional=True)
    table_name_filter_pattern = Field(STRING, number=3, optional=True)
    table_types = RepeatedField(STRING, number=4)
    include_schema = Field(BOOL, number=5)


class CommandGetTableTypes(Message):
    pass


class CommandGetPrimaryKeys(Message):
    catalog = Field(STRING, number=1, optional=True)
    db_schema = Field(STRING, number=2, optional=True)
    table = Field(STRING, number=3, optional=True)


class CommandGetImportedKeys(Message):
    catalog = Field(STRING, number=1, optional=True)
    db_schema = Field(STRING, number=2, optional=True)
    table = Field(STRING, number=3, optional=True)


class CommandGetExportedKeys(Message):
    catalog = Field(STRING, number=1, optional=True)
    db_schema = Field(STRING, number=2, optional=True)
    table = Field(STRING, number=3, optional=True)


class CommandGetCrossReference(Message):
    pk_catalog = Field(STRING, number=1, optional=True)
    pk_db_schema = Field(STRING, number=2, optional=True)
    pk_table = Field(STRING, number=3, optional=True)
    fk_catalog = Field(STRING, number=4, optional=True)
    fk_db_schema = Field(STRING, number=5, optional=True)
    fk_table = Field(STRING, number=6, optional=True)


# Cancellation and sessions. These belong to Flight itself, and are not packed in an Any.


class CancelFlightInfoRequest(Message):
    info = Field(BYTES, number=1)  # a FlightInfo, which pyarrow deserializes


class CancelFlightInfoResult(Message):
    status = Field(INT32, number=1)


class SessionOptionValue(Message):
    string_value = Field(STRING, number=1, optional=True)


class SessionOptionError(Message):
    value = Field(INT32, number=1)


class SetSessionOptionsRequest(Message):
    session_options = MapField(STRING, SessionOptionValue, number=1)


class SetSessionOptionsResult(Message):
    errors = MapField(STRING, SessionOptionError, number=1)


class GetSessionOptionsResult(Message):
    session_options = MapField(STRING, SessionOptionValue, number=1)


class CloseSessionResult(Message):
    status = Field(INT32, number=1)
