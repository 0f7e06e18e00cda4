"""Pruning of binary trees. Each method returns `is_internal`, a bool (node_count,) mask of the splits to keep."""
