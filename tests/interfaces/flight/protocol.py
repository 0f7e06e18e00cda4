"""Flight SQL's messages, encoded directly from the field numbers in FlightSql.proto and Flight.proto."""

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from pyarrow import flight


def encode_fields(*fields):
    """Encode (field number, value) pairs. A value is a str, bytes or a non-negative int."""
    encoded = b""
    for field_number, value in fields:
        value = value.encode() if isinstance(value, str) else value
        if isinstance(value, int):
            encoded += bytes([field_number << 3]) + _encode_varint(value)
        else:
            encoded += bytes([field_number << 3 | 2]) + _encode_varint(len(value)) + value
    return encoded


def _encode_varint(value):
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + _encode_varint(value // 128)


def decode_fields(data):
    """Return the (field number, int or bytes) pairs of any protobuf message."""
    return [(field.field_number, field.data) for field in UnknownFieldSet(Empty.FromString(data))]


def pack_message(name, body=b""):
    return encode_fields((1, f"type.googleapis.com/arrow.flight.protocol.sql.{name}"), (2, body))


def send_command(client, name, *fields):
    descriptor = flight.FlightDescriptor.for_command(pack_message(name, encode_fields(*fields)))
    return client.call_method("get_flight_info", descriptor)


def fetch_result(client, name, *fields):
    return client.call_method("do_get", send_command(client, name, *fields).endpoints[0].ticket).read_all()


def run_action(client, name, body):
    return [result.body.to_pybytes() for result in client.call_method("do_action", (name, body))]


def set_session_options(client, **options):
    """A value is a string, or an encoded SessionOptionValue. Return the error code of each option that failed."""
    values = {name: encode_fields((1, value)) if isinstance(value, str) else value for name, value in options.items()}
    request = encode_fields(*((1, encode_fields((1, name), (2, value))) for name, value in values.items()))
    [response] = run_action(client, "SetSessionOptions", request)
    entries = [dict(decode_fields(entry)) for _, entry in decode_fields(response)]
    return {entry[1].decode(): dict(decode_fields(entry[2]))[1] for entry in entries}
