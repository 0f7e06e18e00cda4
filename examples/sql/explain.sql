-- Explain a model, and one of its predictions, on synthetic loans.

CREATE TABLE loans AS
WITH generated_rows AS (
    SELECT
        i AS id,
        (15 + hash(i || 'income') % 90)::INTEGER * 1000 AS income,
        (hash(i || 'late') % 5)::INTEGER AS late_payments,
        ['owns', 'rents', 'shares'][(1 + hash(i || 'home') % 3)::INTEGER] AS home,
        hash(i || 'luck') % 100 AS noise
    FROM range(20000) AS numbers(i)
)
SELECT
    * EXCLUDE (noise),
    noise < 3 + if(late_payments > 2, if(home = 'owns', 15, 55), 0) + if(income < 35000, 25, 0) AS defaulted
FROM generated_rows;

CREATE TABLE model AS FROM train_tree('loans', 'defaulted', max_leaves := 6);

-- Feature importance.
FROM tree_importance('model');

-- The leaves with the highest lift. Each rule can be pasted into a WHERE clause.
SELECT rule, row_count, round(rate, 2) AS rate, round(lift, 1) AS lift
FROM tree_rules('model', label := true) ORDER BY lift DESC LIMIT 3;

-- One applicant's predicted risk, as the baseline plus each feature's Shapley value, the largest first.
CREATE TABLE applicant AS
SELECT predict_explain('model', {'income': 28000, 'late_payments': 4, 'home': 'owns'}, true) AS explanation;

SELECT explanation.rule FROM applicant;
SELECT 'baseline' AS term, explanation.baseline AS risk FROM applicant
UNION ALL
SELECT unnest(map_keys(explanation.contributions)), unnest(map_values(explanation.contributions)) FROM applicant;

-- An SVG diagram, for a browser or a slide.
COPY (SELECT tree_svg('model')) TO 'loans.svg' (FORMAT csv, HEADER false, QUOTE '');
