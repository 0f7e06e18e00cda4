"""Turns source rows into independent observations, so that held-out rows are unseen. See docs/repeated-rows.md.

A *cell* is a combination of exact feature values, and a *distinct row* is a cell with a target and a weight.
`distinct_rows.py` counts them, `rules.py` decides how many observations each is, and `planner.py` runs both.
"""
