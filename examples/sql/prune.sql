-- Trade size against accuracy, on synthetic machines.

CREATE TABLE machines AS
WITH generated_rows AS (
    SELECT
        i AS id,
        (hash(i || 'heat') % 100)::INTEGER AS heat,
        (hash(i || 'wear') % 100)::INTEGER AS wear,
        (hash(i || 'speed') % 100)::INTEGER AS speed,
        (hash(i || 'luck') % 60)::INTEGER AS noise
    FROM range(8000) AS numbers(i)
)
SELECT * EXCLUDE (noise), heat + wear + noise > 150 AS failed FROM generated_rows;

CREATE VIEW training_rows AS FROM machines WHERE id < 5000;
CREATE VIEW test_rows AS FROM machines WHERE id >= 5000;

CREATE TABLE unpruned AS FROM train_tree('training_rows', 'failed', prune := 'none');
CREATE TABLE by_default AS FROM train_tree('training_rows', 'failed');
CREATE TABLE by_mdl AS FROM train_tree('training_rows', 'failed', prune := 'mdl');
CREATE TABLE by_validation AS FROM train_tree('training_rows', 'failed', prune := 'cost_complexity');

-- A stored model can be pruned without its training data.
CREATE TABLE six_leaves AS FROM tree_prune('by_default', max_leaves := 6);

CREATE MACRO summarize_model(name) AS TABLE
SELECT
    name AS model,
    (SELECT count(*) FROM query_table(name) WHERE is_leaf) AS leaf_count,
    round(accuracy, 3) AS accuracy
FROM tree_evaluate(name, 'test_rows');

FROM summarize_model('unpruned')
UNION ALL FROM summarize_model('by_default')
UNION ALL FROM summarize_model('by_mdl')
UNION ALL FROM summarize_model('by_validation')
UNION ALL FROM summarize_model('six_leaves')
ORDER BY leaf_count DESC;

SELECT tree_text('six_leaves');
