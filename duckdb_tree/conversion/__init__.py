"""Conversion between a Model and foreign formats."""
