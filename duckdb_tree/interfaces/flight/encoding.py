"""Conversion between bytes and messages. Flight SQL packs most of them in a protobuf Any, which records the type."""

from google.protobuf import any_pb2
from proto import Message

from duckdb_tree.errors import TreeError

_TYPE_URL_PREFIX = "type.googleapis.com/arrow.flight.protocol.sql."
_TYPE_URL_OFFSET = 2  # an Any starts with the tag and the length of its type URL


def encode_message(message: Message) -> bytes:
    return type(message).serialize(message)


def pack_message(message: Message) -> bytes:
    type_url = _TYPE_URL_PREFIX + type(message).__name__
    return any_pb2.Any(type_url=type_url, value=encode_message(message)).SerializeToString()


def is_packed_message(data: bytes) -> bool:
    """Distinguish Flight SQL from a plain client's SQL text."""
    return data.startswith(_TYPE_URL_PREFIX.encode(), _TYPE_URL_OFFSET)


def unpack_message(data: bytes, *expected_types: type[Message]) -> Message:
    if not is_packed_message(data):
        raise TreeError("the command is not a Flight SQL message", "use a Flight SQL driver, or a path descriptor")
    envelope = any_pb2.Any.FromString(data)
    name = envelope.type_url.removeprefix(_TYPE_URL_PREFIX)
    for message_type in expected_types:
        if message_type.__name__ == name:
            return message_type.deserialize(envelope.value)
    raise NotImplementedError(f"the server does not support {name} in this call.")
