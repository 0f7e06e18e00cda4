"""The node table: the serialized form of a Model."""
