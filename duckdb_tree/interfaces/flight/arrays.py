"""Validation and normalization of the Arrow arrays that clients send."""

import pyarrow as pa
import pyarrow.compute as pc


def validate_and_normalize_array(array: pa.Array) -> pa.Array:
    """Return `array` in a layout that DuckDB can emit. Kernels support no other layout, and do not check offsets."""
    array.validate(full=True)
    dtype = array.type
    if pa.types.is_dictionary(dtype):
        values = array.dictionary.cast(pa.string()) if pa.types.is_string_view(dtype.value_type) else array.dictionary
        return validate_and_normalize_array(values.take(array.indices))
    if pa.types.is_run_end_encoded(dtype):
        return validate_and_normalize_array(pc.run_end_decode(array))
    if pa.types.is_interval(dtype):  # kernels expect whole microseconds
        intervals = [item and (item.months, item.days, item.nanoseconds // 1000 * 1000) for item in array.to_pylist()]
        return pa.array(intervals, dtype)
    if pa.types.is_float16(dtype) or (pa.types.is_decimal(dtype) and not 0 <= dtype.scale <= dtype.precision <= 38):
        return array.cast(pa.float64())
    return array.storage if isinstance(dtype, pa.JsonType) else array
