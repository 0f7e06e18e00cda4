-- From one table of synthetic loans to a chosen model, a cost threshold, reason codes and a drift check.

CREATE TABLE loans AS
WITH generated_rows AS (
    SELECT
        i AS id,
        DATE '2024-01-01' + INTERVAL (i // 1000) MONTH AS issued_in,
        (20 + hash(i || 'income') % 100)::INTEGER * 1000 AS income,
        hash(i || 'debt') % 70 / 100 AS debt_ratio,
        nullif(hash(i || 'late') % 5, 4)::INTEGER AS late_payments,
        ['business', 'car', 'education', 'home'][(1 + hash(i || 'purpose') % 4)::INTEGER] AS purpose,
        ['north', 'south', 'west'][(1 + hash(i || 'region') % 3)::INTEGER] AS region,
        hash(i || 'luck') % 1000 / 1000 AS noise
    FROM range(12000) AS numbers(i)
)
SELECT
    * EXCLUDE (noise),
    noise < 1 / (1 + exp(
        3 + income / 40000 - debt_ratio * if(purpose = 'business', 8, 3) - 0.7 * coalesce(late_payments, 1)
    )) AS defaulted
FROM generated_rows;

-- Each decision gets its own months: the model, then the threshold, and then the final estimate.
CREATE VIEW training_rows AS FROM loans WHERE issued_in < DATE '2024-09-01';
CREATE VIEW validation_rows AS FROM loans WHERE issued_in BETWEEN DATE '2024-09-01' AND DATE '2024-10-01';
CREATE VIEW test_rows AS FROM loans WHERE issued_in > DATE '2024-10-01';

-- 1. Compare learners and options on the same folds, each of which is tested on later months. NULL is the default.
CREATE TABLE candidates AS
SELECT grid.*, avg(log_loss) AS log_loss, avg(baseline_log_loss) AS baseline_log_loss, avg(auc) AS auc
FROM (
    VALUES ('tree', 3, NULL), ('tree', NULL, NULL), ('forest', 8, 20), ('boosted', 2, 100), ('boosted', 5, 50)
) AS grid(kind, max_depth, trees), tree_cross_validate(
    'training_rows', 'defaulted', folds := 3, order_by := 'issued_in',
    kind := grid.kind, max_depth := grid.max_depth, trees := grid.trees
)
GROUP BY ALL;

FROM candidates ORDER BY log_loss;

-- 2. Train the best candidate on all training rows. Only the CTE that query_table names is run.
SET VARIABLE best = (SELECT candidates FROM candidates ORDER BY log_loss LIMIT 1);

CREATE TABLE model AS
WITH
    features AS (SELECT * EXCLUDE (issued_in) FROM training_rows),
    tree AS (FROM train_tree('features', 'defaulted', max_depth := getvariable('best').max_depth)),
    forest AS (FROM train_forest(
        'features', 'defaulted', max_depth := getvariable('best').max_depth, trees := getvariable('best').trees
    )),
    boosted AS (FROM train_boosted_trees(
        'features', 'defaulted', max_depth := getvariable('best').max_depth, trees := getvariable('best').trees
    ))
FROM query_table(getvariable('best').kind);

FROM tree_importance('model', 'validation_rows');

-- 3. Declining a good loan costs 1,000, and a default costs 5,000.
CREATE TABLE costs AS
FROM tree_sweep_thresholds(
    'model', 'validation_rows', label := true, false_positive_cost := 1000, false_negative_cost := 5000
);
SET VARIABLE threshold = (SELECT arg_min(threshold, cost) FROM costs);

SELECT threshold, precision, recall, cost, max(cost) FILTER (isinf(threshold)) OVER () AS cost_of_declining_none
FROM costs ORDER BY cost LIMIT 1;

SELECT precision, recall, auc, calibration_error
FROM tree_evaluate('model', 'test_rows', label := true, threshold := getvariable('threshold'));

-- 4. The reason codes of a declined loan are the two features that raise its risk most.
CREATE TABLE declined AS
SELECT
    id,
    predict_proba('model', loan, true) AS risk,
    [entry.key FOR entry IN map_entries(predict_explain('model', loan, true).contributions) IF entry.value > 0][:2]
        AS reason_codes
FROM test_rows AS loan
WHERE risk >= getvariable('threshold');

SELECT reason_codes, count(*) AS loan_count FROM declined GROUP BY ALL ORDER BY loan_count DESC LIMIT 5;

-- 5. New applications have no outcome yet, but show that a change upstream has capitalized one column.
CREATE VIEW applications AS SELECT * EXCLUDE (defaulted) REPLACE (upper(purpose) AS purpose) FROM test_rows;

SELECT feature, psi, unseen_rate, psi > 0.25 AS has_drifted FROM tree_detect_drift('model', 'applications');
