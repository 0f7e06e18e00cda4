"""Rows whose noise depends on features that their mean does not."""

import numpy as np
import pyarrow as pa

from tests.support.sql import fetch_value


def create_noisy_tables(connection, row_count=4000, new_row_count=6000, seed=0):
    """Create `t` and `new_rows`. The mean of y depends on x, and its skewed noise on z and c, which have NULLs."""
    generator = np.random.default_rng(seed)
    for name, count in ("t", row_count), ("new_rows", new_row_count):
        x, z = generator.random((2, count))
        lacks_z = generator.random(count) < 0.1
        categories = generator.integers(3, size=count)
        scales = np.where(lacks_z, 4, 0.5 + 2 * z) * np.array([1, 3, 1.5])[categories]
        table = pa.table(
            {
                "x": x,
                "z": pa.array(z, mask=lacks_z),
                "c": pa.array(["a", "b", None]).take(categories),
                "y": 8 * x + scales * (generator.gamma(9, 1 / 3, count) - 3),
            }
        )
        connection.register("generated", table)
        connection.execute(f"CREATE OR REPLACE TABLE {name} AS FROM generated")
        connection.unregister("generated")


def measure_coverage(connection, coverage, condition="true"):
    """Return the fraction of `new_rows` that the intervals of the model `m` contain."""
    intervals = f"SELECT y, predict_interval('m', r, {coverage}) AS i FROM new_rows r WHERE {condition}"
    return fetch_value(connection, f"SELECT avg((y BETWEEN i.lower AND i.upper)::INT) FROM ({intervals})")
