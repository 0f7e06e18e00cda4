"""Calibration of a model on rows that it was not fitted to.

A forest supplies out-of-bag predictions, boosting its validation scores, and `source.py` the rows of tree_calibrate.
"""
