select *
from train_tree(
    {{ duckdb_tree.tree_table(ref('training_rows')) }}, 'churned', exclude := ['id'], max_depth := {{ var('max_depth') }}
)
{{ duckdb_tree.tree_skip_if_empty() }}
