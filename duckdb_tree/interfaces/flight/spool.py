"""Temporary storage for Arrow record batches."""

import tempfile
import weakref

import pyarrow as pa

_MAX_IN_MEMORY_BYTES = 2**20


class Spool:
    """Beyond `_MAX_IN_MEMORY_BYTES` it spills to an unnamed file, which is deleted with the spool or the process."""

    def __init__(self, schema: pa.Schema) -> None:
        self.row_count = 0
        self._file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        self._writer = pa.ipc.new_stream(self._file, schema)
        weakref.finalize(self, self._file.close)

    @property
    def byte_count(self) -> int:
        return self._file.tell()

    def write_batch(self, batch: pa.RecordBatch) -> None:
        self._writer.write_batch(batch)
        self.row_count += len(batch)

    def open_reader(self) -> pa.RecordBatchReader:
        """Finish writing. The reader is valid until the spool is garbage-collected or another reader is opened."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None
        self._file.seek(0)
        return pa.ipc.open_stream(self._file)
