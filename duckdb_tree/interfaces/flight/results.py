"""Query results, streamed from a cursor to a client."""

import threading
import time
from collections.abc import Callable, Iterator

import duckdb
import pyarrow as pa

from duckdb_tree.errors import TreeError, format_error
from duckdb_tree.interfaces.flight.calls import Call
from duckdb_tree.interfaces.flight.leases import Lease
from duckdb_tree.interfaces.flight.spool import Spool

_VALUES_PER_BATCH = 2**19
_MAX_MESSAGE_BYTES = 3 * 2**20  # gRPC clients reject messages above 4 MiB by default
# Drivers cancel a stream whenever a program stops reading it, and an interrupt would abort the enclosing transaction.
_INTERRUPT_GRACE_SECONDS = 1.0


class Result(Lease):
    """DuckDB computes rows lazily, so the result owns the cursor until it is spooled, closed or fully read."""

    def __init__(self, reader: pa.RecordBatchReader, cursor: duckdb.DuckDBPyConnection | None = None) -> None:
        super().__init__()
        self.schema = reader.schema
        self._reader = reader
        self._cursor = cursor
        self._prefetched_batch: pa.RecordBatch | None = None
        self._spool: Spool | None = None
        self._error: tuple[str, str] | None = None  # the reason and the hint that further reads raise
        self._release_callback: Callable[[], None] | None = None
        self._lock = threading.Lock()
        self._consumer_lock = threading.Lock()

    @classmethod
    def wrap_table(cls, table: pa.Table) -> Result:
        return cls(table.to_reader())

    @classmethod
    def execute_relation(cls, relation: duckdb.DuckDBPyRelation, cursor: duckdb.DuckDBPyConnection) -> Result:
        """Prefetch one batch, so that errors are raised immediately and a small result releases the cursor."""
        batch_size = max(_VALUES_PER_BATCH // len(relation.columns), 256)
        reader = relation.to_arrow_reader(batch_size)
        try:
            batch = next(reader, None)
            if batch is None or len(batch) < batch_size:
                with reader:
                    return cls.wrap_table(pa.Table.from_batches([batch, *reader] if batch else [], reader.schema))
        except BaseException:
            reader.close()
            raise
        result = cls(reader, cursor)
        result._prefetched_batch = batch
        return result

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    def decode_dictionaries(self) -> Result:
        """Send ENUM values as strings."""
        self.schema = decode_schema(self.schema)
        return self

    def register_consumer(self) -> None:
        if not self._consumer_lock.acquire(blocking=False):
            raise TreeError("the result is already being fetched", "run the query again for another copy")

    def iter_batches(self, call: Call) -> Iterator[pa.RecordBatch]:
        while True:
            with call.acquire_lock(self._lock):
                batch = self._read_next_batch(call)
                self.last_used_time = time.monotonic()
            if batch is None:
                return
            yield from _split_batch(batch if batch.schema == self.schema else batch.cast(self.schema))

    def spool_remaining_rows(self, call: Call, max_bytes: int) -> None:
        """Release the cursor for another statement, by moving the unread rows into a spool."""
        with call.acquire_lock(self._lock):
            if self._cursor is None:
                return
            spool = Spool(self._reader.schema)
            hint = "read the result first, or use another connection"
            try:
                while (batch := self._read_next_batch(call)) is not None:
                    spool.write_batch(batch)
                    if spool.byte_count > max_bytes:
                        raise TreeError(f"its unread rows exceed the spool limit of {max_bytes:,} bytes", hint)
                self._reader = spool.open_reader()
                self._spool = spool
            except (TreeError, OSError, pa.ArrowException) as error:
                cause = error.reason if isinstance(error, TreeError) else format_error(error)
                self._discard_rows((f"the result was closed for the connection's next statement: {cause}", hint))

    def set_release_callback(self, callback: Callable[[], None]) -> None:
        """Call `callback` when the cursor is released, or immediately if it already is."""
        if self._cursor is None:
            callback()
        else:
            self._release_callback = callback

    def close(self) -> None:
        self._error = self._error or ("the result was cancelled or has expired", "run the query again")
        while not self._lock.acquire(timeout=_INTERRUPT_GRACE_SECONDS):
            if cursor := self._cursor:
                cursor.interrupt()
        try:
            self._discard_rows(self._error)
        finally:
            self._lock.release()

    def _read_next_batch(self, call: Call) -> pa.RecordBatch | None:
        if self._error:
            raise TreeError(*self._error)
        if self._prefetched_batch is not None:
            batch = self._prefetched_batch
            self._prefetched_batch = None
            return batch
        if self._cursor is None:
            return next(self._reader, None)
        with call.attach_interrupt(self._cursor.interrupt, _INTERRUPT_GRACE_SECONDS):
            batch = next(self._reader, None)
        if batch is None:
            self._release_cursor()
        return batch

    def _discard_rows(self, error: tuple[str, str]) -> None:
        self._error = error
        self._prefetched_batch = None
        self._spool = None
        self._release_cursor()

    def _release_cursor(self) -> None:
        self._reader.close()
        self._reader = pa.RecordBatchReader.from_batches(self.schema, [])
        callback = self._release_callback
        self._cursor = None
        self._release_callback = None
        if callback:
            callback()


def decode_schema(schema: pa.Schema) -> pa.Schema:
    """Replace each dictionary type with its value type, because the JDBC driver would show the indices."""
    return pa.schema(map(_decode_field, schema))


def _decode_field(field: pa.Field) -> pa.Field:
    match dtype := field.type:
        case pa.DictionaryType():
            dtype = dtype.value_type
        case pa.StructType():
            dtype = pa.struct(map(_decode_field, dtype))
        case pa.MapType():
            dtype = pa.map_(_decode_field(dtype.key_field), _decode_field(dtype.item_field))
        case pa.ListType():
            dtype = pa.list_(_decode_field(dtype.value_field))
        case pa.FixedSizeListType():
            dtype = pa.list_(_decode_field(dtype.value_field), dtype.list_size)
    return field.with_type(dtype)


def _split_batch(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Halve `batch` recursively until each slice fits in one gRPC message or has a single row."""
    if len(batch) > 1 and pa.ipc.get_record_batch_size(batch) > _MAX_MESSAGE_BYTES:
        yield from _split_batch(batch.slice(0, len(batch) // 2))
        yield from _split_batch(batch.slice(len(batch) // 2))
    else:
        yield batch
