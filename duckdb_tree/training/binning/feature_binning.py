"""One feature's mapping from values to bin indices."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from duckdb_tree.data.column_types import Column
from duckdb_tree.runtime.jit import Array
from duckdb_tree.training.binning.quantile_sketch import QuantileSketch

_EMPTY = np.empty(0)


@dataclass(frozen=True, kw_only=True)
class FeatureBinning:
    """Bins are ordered: value ranges or categories ascending, then infrequent categories, then missing values.

    A binning is valid only for the rows that it was fitted on.
    """

    column: Column
    has_nan: bool
    row_counts: Array  # int64: the rows in each value range or category, without the infrequent and the missing ones
    missing_count: int
    # Numerical features:
    sketch: QuantileSketch | None = None
    bin_by_bucket: Array = field(default_factory=lambda: _EMPTY)  # uint16 (bucket_count,)
    min_values: Array = field(default_factory=lambda: _EMPTY)  # float64, one for each bin but the missing-value bin
    max_values: Array = field(default_factory=lambda: _EMPTY)
    is_presorted: bool = False  # has no bins, since every threshold is searched on its sorted values
    # Categorical features:
    categories: list[str] = field(default_factory=list)  # the text forms of `category_values`
    category_values: pa.Array | None = None
    has_infrequent: bool = False

    @property
    def has_missing(self) -> bool:
        return self.missing_count > 0

    @property
    def bin_count(self) -> int:
        if self.is_presorted:
            return 0
        return len(self.min_values) + len(self.categories) + self.has_infrequent + self.has_missing

    @property
    def has_merged_values(self) -> bool:
        """Whether any bin holds more than one distinct value."""
        return self.min_values.tobytes() != self.max_values.tobytes()  # several times faster than NumPy's comparison
