"""NBTree (Kohavi, 1996): a tree with naive Bayes leaves, split only where that lowers their held-out error."""
