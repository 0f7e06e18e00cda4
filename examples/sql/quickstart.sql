-- Train a tree on synthetic customers, inspect it, and predict with it.

CREATE OR REPLACE TABLE customers AS
WITH generated_rows AS (
    SELECT
        i AS id,
        (18 + hash(i || 'age') % 60)::INTEGER AS age,
        ['basic', 'family', 'plus', 'student'][(1 + hash(i || 'plan') % 4)::INTEGER] AS plan,
        nullif(hash(i || 'calls') % 8, 7)::INTEGER AS support_calls,
        hash(i || 'luck') % 100 AS noise
    FROM range(20000) AS numbers(i)
)
SELECT
    * EXCLUDE (noise),
    noise < CASE
        WHEN support_calls > 3 AND plan IN ('basic', 'student') THEN 90
        WHEN age <= 25 THEN 30
        ELSE 5
    END AS churned
FROM generated_rows;

CREATE OR REPLACE VIEW known AS FROM customers WHERE id < 15000;
CREATE OR REPLACE VIEW unseen AS FROM customers WHERE id >= 15000;

-- The model is an ordinary table, with a row for each node.
CREATE OR REPLACE TABLE model AS FROM train_tree('known', 'churned', max_depth := 3);

SELECT tree_text('model');

SELECT node_id, condition, prediction, row_count FROM model WHERE depth <= 2;

SELECT id, predict('model', c) AS churns, round(predict_proba('model', c, true), 2) AS risk
FROM unseen c ORDER BY id LIMIT 5;

SELECT round(avg((predict('model', c) = churned)::INTEGER), 3) AS accuracy FROM unseen c;
