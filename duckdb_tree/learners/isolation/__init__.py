"""The isolation forest. A row's log odds of being an anomaly are the sum of three kinds of evidence.

1. Isolation trees split at random, and reach a row in a sparse region in few splits (Liu, Ting and Zhou, 2008).
2. Dependence trees find regions that have far fewer rows than independent columns would put there.
3. Tail splits, at the top of the trees, separate each column's rare values, even those that no training row has.

rows.py decodes the dataset, tails.py plans the tail splits, splits.py and grower.py grow a tree, and learner.py gives
the leaves their values.
"""
