"""Incremental tree induction: one ordered pass over the rows, resumable from the model."""
