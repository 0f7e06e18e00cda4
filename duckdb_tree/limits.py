"""Sizes above which input is rejected. The manual lists them in docs/limits.md."""

MAX_BINS = 65_535  # with the missing-value bin, the range of a uint16 bin index
MAX_BOOSTED_LEAVES = 4_096
MAX_CLASSES = 2_000
MAX_COLUMNS = 10_000
MAX_DEPTH = 1_000
MAX_FOLDS = 100
MAX_GROUPS = 100_000
MAX_SEGMENTS = 10_000
MAX_IMPORTED_CATEGORIES = 10_000_000  # summed over the splits that list them
MAX_IMPORTED_CATEGORY_CHARACTERS = 200_000_000  # likewise
MAX_SAMPLE_ROWS = 1_000_000  # of a tree in an isolation forest
MAX_SELECTED_TREES = 4_000  # by early stopping
MAX_SMOOTHING = 1_000_000_000
MAX_TREES = 10_000
MAX_ROWS = 2**32 - 1  # row indices are uint32
MAX_CLUSTER_ROWS = 2**34  # more could overflow int64 sums
MAX_BITMAP_BYTES = 2**31 - 1  # the capacity of one Arrow binary array

# Derived features.
MAX_INDICATORS = 300  # of words and list elements, in all columns together
MIN_ELEMENT_ROWS = 5  # a model stores no word or list element that fewer training rows have
MAX_ELEMENT_BYTES = 100
MAX_LOOKUP_ELEMENTS = 50_000  # of one column
MAX_LOOKUP_KEYS = 200_000  # of one column or pair of columns
MAX_TOTAL_LOOKUP_KEYS = 1_000_000
MAX_SCORED_DOCUMENTS = 1_000_000  # distinct values of a column; beyond either limit it gets only indicators
MAX_SCORED_DOCUMENT_BYTES = 256_000_000
