"""Reports on a model and labeled rows, drift, and fold assignment."""
