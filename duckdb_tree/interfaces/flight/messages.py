"""Flight SQL's protobuf messages, which pyarrow lacks, limited to the fields that the server uses."""

from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool

from duckdb_tree.errors import TreeError

_PACKAGE = "arrow.flight.protocol.sql"
_TYPE_URL_PREFIX = f"type.googleapis.com/{_PACKAGE}."

# Each field is "number type name". An enum is an int32 in the wire format, and [] marks a repeated field.
_TABLE_PATH_FIELDS = "1 string catalog, 2 string db_schema, 3 string table"
_FIELDS_BY_MESSAGE = {
    "CommandStatementQuery": "1 string query, 2 bytes transaction_id",
    "CommandStatementUpdate": "1 string query, 2 bytes transaction_id",
    "CommandPreparedStatementQuery": "1 bytes prepared_statement_handle",
    "CommandPreparedStatementUpdate": "1 bytes prepared_statement_handle",
    "CommandStatementIngest": "1 TableDefinitionOptions table_definition_options, 2 string table, 3 string schema, "
    "4 string catalog, 5 bool temporary, 6 bytes transaction_id, 1000 bytes[] options",
    "TableDefinitionOptions": "1 int32 if_not_exist, 2 int32 if_exists",
    "TicketStatementQuery": "1 bytes statement_handle",
    "DoPutUpdateResult": "1 int64 record_count",
    "DoPutPreparedStatementResult": "1 bytes prepared_statement_handle",
    "CommandGetSqlInfo": "1 uint32[] info",
    "CommandGetXdbcTypeInfo": "1 int32 data_type",
    "CommandGetCatalogs": "",
    "CommandGetDbSchemas": "1 string catalog, 2 string db_schema_filter_pattern",
    "CommandGetTables": "1 string catalog, 2 string db_schema_filter_pattern, 3 string table_name_filter_pattern, "
    "4 string[] table_types, 5 bool include_schema",
    "CommandGetTableTypes": "",
    "CommandGetPrimaryKeys": _TABLE_PATH_FIELDS,
    "CommandGetImportedKeys": _TABLE_PATH_FIELDS,
    "CommandGetExportedKeys": _TABLE_PATH_FIELDS,
    "CommandGetCrossReference": "1 string pk_catalog, 2 string pk_db_schema, 3 string pk_table, "
    "4 string fk_catalog, 5 string fk_db_schema, 6 string fk_table",
    "ActionCreatePreparedStatementRequest": "1 string query, 2 bytes transaction_id",
    "ActionCreatePreparedStatementResult": "1 bytes prepared_statement_handle, 2 bytes dataset_schema, "
    "3 bytes parameter_schema, 4 bool is_update",
    "ActionClosePreparedStatementRequest": "1 bytes prepared_statement_handle",
    "ActionBeginTransactionResult": "1 bytes transaction_id",
    "ActionEndTransactionRequest": "1 bytes transaction_id, 2 int32 action",
    # These belong to Flight itself, and are not wrapped in an Any.
    "CancelFlightInfoRequest": "1 bytes info",
    "CancelFlightInfoResult": "1 int32 status",
    "CloseSessionResult": "1 int32 status",
    "SetSessionOptionsRequest": "1 SessionOptionEntry[] session_options",
    "SetSessionOptionsResult": "1 SessionOptionErrorEntry[] errors",
    "GetSessionOptionsResult": "1 SessionOptionEntry[] session_options",
    "SessionOptionValue": "1 string string_value",
    "SessionOptionError": "1 int32 value",
    # In the wire format, a map is a repeated message with a key and a value.
    "SessionOptionEntry": "1 string key, 2 SessionOptionValue value",
    "SessionOptionErrorEntry": "1 string key, 2 SessionOptionError value",
}


def _create_message_classes() -> dict[str, Any]:
    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="flight_sql.proto", package=_PACKAGE)
    for name, fields in _FIELDS_BY_MESSAGE.items():
        message = file.message_type.add(name=name)
        for field_number, declared_type, field_name in (field.split() for field in fields.split(",") if field):
            type_name = declared_type.removesuffix("[]")
            label = Field.LABEL_OPTIONAL if type_name == declared_type else Field.LABEL_REPEATED
            field = message.field.add(name=field_name, number=int(field_number), label=label)
            if type_name in _FIELDS_BY_MESSAGE:
                field.type, field.type_name = Field.TYPE_MESSAGE, type_name
            else:
                field.type = Field.Type.Value(f"TYPE_{type_name.upper()}")
    classes = message_factory.GetMessages([file], DescriptorPool())
    return {name: classes[f"{_PACKAGE}.{name}"] for name in _FIELDS_BY_MESSAGE}


_MESSAGE_CLASSES = _create_message_classes()


def encode_message(name: str, **fields: object) -> bytes:
    return _MESSAGE_CLASSES[name](**fields).SerializeToString()


def decode_message(name: str, data: bytes) -> Any:
    return _MESSAGE_CLASSES[name].FromString(data)


def pack_message(name: str, **fields: object) -> bytes:
    """Encode a message inside a protobuf Any, which records its type."""
    return any_pb2.Any(type_url=_TYPE_URL_PREFIX + name, value=encode_message(name, **fields)).SerializeToString()


def is_packed_message(data: bytes) -> bool:
    """Distinguish Flight SQL from a plain client's SQL text. An Any starts with a tag, a length and its type URL."""
    return data.startswith(_TYPE_URL_PREFIX.encode(), 2)


def unpack_message(data: bytes, *expected_names: str) -> Any:
    if not is_packed_message(data):
        raise TreeError("the command is not a Flight SQL message", "use a Flight SQL driver, or a path descriptor")
    envelope = any_pb2.Any.FromString(data)
    name = envelope.type_url.removeprefix(_TYPE_URL_PREFIX)
    if name not in expected_names:
        raise NotImplementedError(f"the server does not support {name} in this call.")
    return decode_message(name, envelope.value)


def get_message_name(message: Any) -> str:
    return message.DESCRIPTOR.name


def get_optional_fields(message: Any, *field_names: str) -> list[Any]:
    """Return the fields' values, with None for an unset field, which differs from an empty one."""
    return [getattr(message, name) if message.HasField(name) else None for name in field_names]
