"""Per-node histograms: the sums of the row statistics in each bin of each feature."""
