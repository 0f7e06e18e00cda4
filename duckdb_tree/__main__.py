from duckdb_tree.interfaces.cli.main import run_as_process

run_as_process()
