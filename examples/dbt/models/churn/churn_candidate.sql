select *
from train_tree({{ duckdb_tree.tree_table(ref('training_rows')) }}, 'churned', exclude := ['id'], max_depth := 4)
{{ duckdb_tree.tree_skip_if_empty() }}
