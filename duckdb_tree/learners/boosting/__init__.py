"""Gradient-boosted trees (Friedman, 2001)."""
