"""Array operations that NumPy and Arrow lack."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def concatenate_records(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate structured arrays as bytes. `np.concatenate` copies field by field, which is many times slower."""
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate([array.view(np.uint8) for array in arrays]).view(arrays[0].dtype)


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + length)` for each start and length, as int64."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


def create_list_array(values: pa.Array, lengths: np.ndarray) -> pa.ListArray:
    """Divide `values` into consecutive lists. A length of -1 gives NULL."""
    offsets = np.concatenate([[0], np.maximum(lengths, 0).cumsum()])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, mask=pa.array(lengths < 0))


def to_numpy(array: pa.Array, null_value: int = -1) -> np.ndarray:
    return (array.fill_null(null_value) if array.null_count else array).to_numpy(zero_copy_only=False)


def get_list_lengths(lists: pa.ListArray, null_value: int = -1) -> np.ndarray:
    return to_numpy(pc.list_value_length(lists), null_value)


def find_indices(texts: pa.Array, known: Sequence[str]) -> np.ndarray:
    """Return the int32 index of each text in `known`, or -1 if it is absent or NULL."""
    return to_numpy(pc.index_in(texts, pa.array(known, pa.string())))
