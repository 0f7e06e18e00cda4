"""Fixed-point statistics of the target and the row weights."""
