"""scikit-learn's `X` as Arrow columns, from NumPy, pandas, Polars or Arrow."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.utils.validation import check_array

from duckdb_tree.data.column_matching import fold_case
from duckdb_tree.errors import TreeError, format_list
from duckdb_tree.interfaces.flight.arrays import validate_and_normalize_array

_CONVERSION_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError)
_FLOAT_DTYPE_SETS = ({np.dtype(np.float32)}, {np.dtype(np.float64)})


@dataclass(frozen=True)
class Frame:
    """Columns are converted on demand, so that an unused one costs no time and can have any type."""

    names: list[str] | None  # None if the columns have only positions
    row_count: int
    column_count: int
    get_column: Callable[[int], Any]  # by index, in the library's own type

    def convert_table(self, names: Sequence[str], is_read: Callable[[str], bool]) -> pa.Table:
        """Return a column under each of `names`. Those that are not read are NULL."""
        nulls = pa.nulls(self.row_count)
        arrays = [
            convert_column(self.get_column(index), f"column {name!r} of X") if is_read(name) else nulls
            for index, name in enumerate(names)
        ]
        return pa.Table.from_arrays(arrays, names=list(names))


def read_frame(data: Any) -> Frame:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        return _read_pandas_frame(data)
    if hasattr(data, "columns") and hasattr(data, "__arrow_c_stream__"):
        table = data if isinstance(data, pa.Table) else pa.table(data)
        return Frame(table.column_names, table.num_rows, table.num_columns, table.column)
    matrix = _read_matrix(data)
    row_count, column_count = matrix.shape
    return Frame(None, row_count, column_count, matrix.T.__getitem__)


def convert_column(values: Any, description: str) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.ChunkedArray):
        return pa.chunked_array(map(validate_and_normalize_array, values.chunks or [values.combine_chunks()]))
    if isinstance(values, np.ndarray) and values.dtype in (np.float32, np.float64):
        return pa.array(values)  # NaN is missing, so it needs no validity bitmap
    try:
        array = pa.array(values, from_pandas=True)
    except _CONVERSION_ERRORS as error:
        remedy = "the argument must be of one type throughout, such as string or number"
        raise TypeError(f"{description} cannot be converted to Arrow ({error}); {remedy}.") from None
    if isinstance(array, pa.ChunkedArray):
        return convert_column(array, description)
    return validate_and_normalize_array(array)


def find_categorical_indices(data: Any) -> list[int]:
    """Return the columns with pandas' unordered `category` dtype, whose numbers SQL would read as quantities."""
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(data, pandas.DataFrame)):
        return []
    return [
        index
        for index, dtype in enumerate(data.dtypes)
        if isinstance(dtype, pandas.CategoricalDtype) and not dtype.ordered and dtype.categories.dtype.kind in "iuf"
    ]


def validate_names(names: Sequence[str]) -> None:
    """Reject the names that DuckDB would change, since prediction could not find those columns."""
    counts = Counter(map(fold_case, names))
    if invalid_names := [name for name in names if not name or counts[fold_case(name)] > 1]:
        reason = f"the column names {format_list(invalid_names)} of X are empty, or equal if case is ignored"
        raise TreeError(reason, "rename them")


def _read_pandas_frame(data: Any) -> Frame:
    labels = data.columns.tolist()
    is_text = [isinstance(label, str) for label in labels]
    if any(is_text) and not all(is_text):
        raise TreeError("only some column names of X are strings", "convert them with X.columns.astype(str)")
    names = labels if any(is_text) else None
    dtypes = data.dtypes.tolist()
    is_float_matrix = all(isinstance(dtype, np.dtype) for dtype in dtypes) and set(dtypes) in _FLOAT_DTYPE_SETS
    if is_float_matrix:  # a Series for each column is far slower
        return Frame(names, len(data), len(labels), data.to_numpy().T.__getitem__)
    columns = [column for _, column in data.items()]

    def get_column(index: int) -> Any:
        """Arrow converts a Series several times more slowly than its array."""
        return columns[index].to_numpy() if isinstance(dtypes[index], np.dtype) else columns[index].array

    return Frame(names, len(data), len(labels), get_column)


def _read_matrix(data: Any) -> np.ndarray:
    if isinstance(data, list | tuple):
        data = np.array(data, object)  # NumPy would turn the numbers beside a string into strings
    if type(data) is np.ndarray and data.ndim == 2 and data.size and data.dtype.kind != "c":
        return data  # check_array would take longer than the prediction of a row
    return check_array(data, dtype=None, ensure_all_finite=False, input_name="X")
