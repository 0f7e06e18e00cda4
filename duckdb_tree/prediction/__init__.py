"""Inference: compiling a Model, and traversing it with rows."""
