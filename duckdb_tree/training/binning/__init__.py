"""Quantile binning of numerical features and ordinal encoding of categorical ones."""
