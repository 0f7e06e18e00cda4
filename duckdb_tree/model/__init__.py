"""The in-memory Model, and its serialization as a node table."""
