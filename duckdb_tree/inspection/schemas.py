"""The Arrow types of inspection results. This module must stay importable without numba."""

import pyarrow as pa

RULES_SCHEMA = pa.schema(
    {"node_id": pa.int32(), "rule": pa.string(), "prediction": pa.string(), "row_count": pa.int64()}
    | dict.fromkeys(("probability", "rate", "lift"), pa.float64())
)
IMPORTANCE_SCHEMA = pa.schema({"feature": pa.string(), "importance": pa.float64()})
EXPLANATION_TYPE = pa.struct(
    {"node_id": pa.int32(), "rule": pa.string(), "label": pa.string()}
    | {"baseline": pa.float64(), "contributions": pa.map_(pa.string(), pa.float64()), "scale": pa.string()}
)
PARTIAL_DEPENDENCE_SCHEMA = pa.schema({"value": pa.string(), "mean_prediction": pa.float64()})
