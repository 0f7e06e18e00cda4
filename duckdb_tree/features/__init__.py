"""Features that are derived from a source's columns, with one module for each kind of transform.

A chunk is extended with their values in one place, chunks.py, before binning and before traversal. So no other code
needs a new kind of split.
"""
