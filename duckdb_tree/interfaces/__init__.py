"""The external interfaces: SQL, the command line, Arrow Flight and Dask."""
