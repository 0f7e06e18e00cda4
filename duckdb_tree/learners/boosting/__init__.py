"""Gradient boosting (Friedman, 2001).

From the top down: learner.py chooses `hyperparameters` by `early_stopping`, and trains the model as one `run`. A run's
`booster` grows the trees in the phases that state.py describes, on the rows that a `shard` holds.
"""
