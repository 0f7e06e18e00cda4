"""Translation of exceptions into Flight errors."""

import contextlib
import logging
import traceback
from collections.abc import Iterator

import duckdb
import pyarrow as pa
from google.protobuf.message import DecodeError
from pyarrow import flight

from duckdb_tree.errors import TreeError, format_error

_MAX_MESSAGE_BYTES = 1_000  # errors are sent percent-encoded in gRPC's headers, which clients limit to 8 KiB
_EXPECTED_ERRORS = TreeError, duckdb.Error, pa.ArrowException, DecodeError, OSError, UnicodeError


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    """Raise exceptions as Flight errors, because pyarrow sends the client a traceback with any other type."""
    try:
        yield
    except flight.FlightError:
        raise
    except duckdb.InterruptException:
        raise flight.FlightCancelledError("the call was cancelled.") from None
    except _EXPECTED_ERRORS as error:
        raise flight.FlightServerError(_format_truncated_error(error)) from None
    except NotImplementedError:
        raise  # the only way to send the status UNIMPLEMENTED, which drivers test for; `run_server` drops the traceback
    except Exception as error:
        logging.getLogger(__name__).error("".join(traceback.format_exception(error, limit=100)))
        raise flight.FlightInternalError(f"{type(error).__name__}: {_format_truncated_error(error)}") from None


def _format_truncated_error(error: Exception) -> str:
    return format_error(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
