-- Detect a rare class: fraud among synthetic payments.

CREATE TABLE payments AS
WITH generated_rows AS (
    SELECT
        i AS id,
        (hash(i || 'amount') % 1000)::INTEGER AS amount,
        (hash(i || 'hour') % 24)::INTEGER AS hour_of_day,
        hash(i || 'abroad') % 10 = 0 AS abroad,
        hash(i || 'luck') % 1000 AS noise
    FROM range(60000) AS numbers(i)
)
SELECT
    * EXCLUDE (noise),
    noise < CASE WHEN abroad AND hour_of_day < 6 THEN 350 WHEN amount > 950 THEN 60 ELSE 2 END AS fraud
FROM generated_rows;

CREATE VIEW training_rows AS FROM payments WHERE id < 40000;
CREATE VIEW test_rows AS FROM payments WHERE id >= 40000;

CREATE TABLE model AS FROM train_tree('training_rows', 'fraud', max_depth := 3);

-- Fraud is the majority class in no leaf, so accuracy is uninformative. The ranking, which auc measures, is good.
SELECT accuracy, baseline_accuracy, recall, auc, average_precision FROM tree_evaluate('model', 'test_rows');

-- One remedy is a lower decision threshold.
SELECT precision, recall FROM tree_evaluate('model', 'test_rows', label := true, threshold := 0.2);

-- Another is cost-sensitive training: a false negative costs as much as 5 false positives.
CREATE TABLE weighted_model AS
FROM train_tree('training_rows', 'fraud', max_depth := 3, class_weight := MAP {true: 5, false: 1});
FROM tree_confusion('weighted_model', 'test_rows');

-- probability is weighted, while rate is the unweighted fraction of the rows.
SELECT rule, probability, rate, lift FROM tree_rules('weighted_model', label := true) ORDER BY lift DESC LIMIT 3;

-- Sample weights, here to give large payments more influence.
WITH
    weighted_rows AS (SELECT *, 1 + amount AS sample_weight FROM training_rows),
    by_amount AS (FROM train_tree('weighted_rows', 'fraud', weight := 'sample_weight', max_depth := 3))
FROM tree_importance('by_amount');
