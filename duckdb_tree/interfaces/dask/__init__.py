"""Training on a Dask cluster. The learner runs on the driver, and the rows stay in shards on the workers."""
