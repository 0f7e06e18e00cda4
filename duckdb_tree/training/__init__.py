"""The stages that learners combine: binning, objective, histograms, split search, growth and pruning."""
