"""The derived features that depend on a column's values: frequent words and elements, keys, and learned scores."""
