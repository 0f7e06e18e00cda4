-- Estimate generalization error, on synthetic orders whose return rate changes from week to week.

CREATE TABLE orders AS
WITH generated_rows AS (
    SELECT
        DATE '2024-01-01' + (i // 50)::INTEGER AS ordered_on,
        ['books', 'shoes', 'toys'][(1 + hash(i || 'department') % 3)::INTEGER] AS department,
        (5 + hash(i || 'price') % 150)::INTEGER AS price,
        hash(i || 'luck') % 100 AS noise
    FROM range(18200) AS numbers(i)
)
SELECT * EXCLUDE (noise), noise < if(department = 'shoes', 35, 5) + hash(week(ordered_on)) % 2 * 55 AS returned
FROM generated_rows;

-- Shuffled folds overestimate accuracy: the model learns each week's rate from other orders of the same week.
SELECT avg(accuracy) AS shuffled FROM tree_cross_validate('orders', 'returned');

-- Testing each fold on later days than it was trained on shows how a model would have done. The date is not a feature.
SELECT avg(accuracy) AS forward_in_time FROM tree_cross_validate('orders', 'returned', order_by := 'ordered_on');

-- Grouping the folds by month removes most of the leakage too.
WITH monthly AS (SELECT *, month(ordered_on) AS period FROM orders)
SELECT avg(accuracy) AS by_month FROM tree_cross_validate('monthly', 'returned', fold_by := 'period');

-- An out-of-time test set is closest to production use.
CREATE VIEW training_rows AS FROM orders WHERE ordered_on < DATE '2024-09-01';
CREATE VIEW test_rows AS FROM orders WHERE ordered_on >= DATE '2024-09-01';
CREATE TABLE model AS FROM train_tree('training_rows', 'returned');

SELECT row_count, accuracy, baseline_accuracy, auc FROM tree_evaluate('model', 'test_rows');

PIVOT tree_confusion('model', 'test_rows') ON predicted IN (false, true) USING sum(row_count) ORDER BY actual;
