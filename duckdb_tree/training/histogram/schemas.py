"""The result schemas of `build_bitmaps` and `count_table`. Importing this module does not import numba."""

import pyarrow as pa

BIT_TYPE = pa.opaque(pa.binary(), "bit", "DuckDB")

_BIN_FIELDS = [("predictor", pa.string()), ("value", pa.string())]
BITMAP_SCHEMA = pa.schema([*_BIN_FIELDS, ("row_count", pa.int64()), ("bitmap", BIT_TYPE)])
COUNT_TABLE_SCHEMA = pa.schema([*_BIN_FIELDS, ("target_value", pa.string()), ("row_count", pa.int64())])
