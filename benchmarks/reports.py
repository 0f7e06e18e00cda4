"""Each inspection and evaluation function on a model of 50,000 nodes."""

from benchmarks import tables
from benchmarks.harness import format_duration, measure_warm_time, open_connection, print_table

MAX_LEAVES = 25_000
QUERY_BY_FUNCTION = {
    "tree_text": "SELECT tree_text('model')",
    "tree_svg": "SELECT tree_svg('model')",
    "tree_sql": "SELECT tree_sql('model')",
    "tree_rules": "FROM tree_rules('model')",
    "tree_importance": "FROM tree_importance('model')",
    "tree_prune": "FROM tree_prune('model', max_leaves := 1000)",
    "tree_evaluate": "FROM tree_evaluate('model', 'test')",
    "tree_confusion": "FROM tree_confusion('model', 'test')",
    "predict_explain(method := 'path')": "SELECT predict_explain('model', t, method := 'path') FROM test t",
}


def measure_functions(table):
    connection = open_connection(table)
    options = f"prune := 'none', max_leaves := {MAX_LEAVES}"
    connection.execute(f"CREATE TABLE model AS FROM train_tree('train', 'y', {options})")

    def measure_query(query):
        return format_duration(measure_warm_time(lambda: connection.sql(query).to_arrow_table(), budget_seconds=0.5))

    return [f"{len(connection.table('model')):,}", *map(measure_query, QUERY_BY_FUNCTION.values())]


def main():
    cases = tables.generate_double_table(500_000, 20), tables.generate_mixed_table(250_000)
    titles = ["nodes", *(f"`{function}`" for function in QUERY_BY_FUNCTION)]
    rows = zip(titles, *map(measure_functions, cases), strict=True)
    print_table(["model of", *(table.title for table in cases)], rows, "functions")
