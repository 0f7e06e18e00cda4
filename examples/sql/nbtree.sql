-- A tree with naive Bayes in its leaves. Run with: duckdb-tree run examples/sql/nbtree.sql

-- Each symptom is a weak predictor of flu. In children, the effects of a rash and a sore throat are reversed.
CREATE MACRO draw_uniform(i, stream) AS hash(hash(i * 100 + stream)) % 1000 / 1000;
CREATE TABLE visits AS
SELECT
    i % 4 = 0 AS is_test,
    draw_uniform(i, 1) < 0.4 AS flu,
    ['child', 'adult', 'adult', 'senior'][1 + floor(4 * draw_uniform(i, 2))::INT] AS patient,
    round(36.3 + 0.7 * flu::INT + 1.2 * (draw_uniform(i, 3) + draw_uniform(i, 4)), 1) AS temperature,
    draw_uniform(i, 5) < if(flu, 0.7, 0.35) AS cough,
    draw_uniform(i, 6) < if(flu = (patient = 'child'), 0.15, 0.7) AS rash,
    draw_uniform(i, 7) < if(flu = (patient = 'child'), 0.25, 0.75) AS sore_throat,
    CASE WHEN draw_uniform(i, 8) < 0.8 THEN 1 + floor(draw_uniform(i, 9) * if(flu, 5, 9))::INT END AS days_ill
FROM range(8000) AS numbers(i);
CREATE VIEW train AS SELECT * EXCLUDE (is_test) FROM visits WHERE NOT is_test;
CREATE VIEW test AS SELECT * EXCLUDE (is_test) FROM visits WHERE is_test;

CREATE TABLE nbtree AS FROM train_nbtree('train', 'flu');
CREATE TABLE naive_bayes AS FROM train_nbtree('train', 'flu', max_depth := 0);
CREATE TABLE tree AS FROM train_tree('train', 'flu');
SELECT tree_text('nbtree');

SELECT 'NBTree' AS model, (SELECT count(*) FROM nbtree) AS node_count, accuracy FROM tree_evaluate('nbtree', 'test')
UNION ALL SELECT 'naive Bayes', 1, accuracy FROM tree_evaluate('naive_bayes', 'test')
UNION ALL SELECT 'tree', (SELECT count(*) FROM tree), accuracy FROM tree_evaluate('tree', 'test');

-- Each symptom's contribution to one child's probability of flu.
SELECT unnest(map_entries(predict_explain('nbtree', {
    'patient': 'child', 'temperature': 38.4, 'cough': true, 'rash': true, 'sore_throat': false, 'days_ill': NULL
}, true).contributions), recursive := true);

-- The likelihood tables are ordinary columns. This is P(rash | flu) / P(rash | no flu) in each leaf.
SELECT condition, round(exp(rash[2] - rash[1]), 2) AS likelihood_ratio
FROM (
    SELECT condition, t.log_likelihoods[list_position(t.categories, 'true')] AS rash
    FROM nbtree, unnest(likelihoods) AS tables(t)
    WHERE t.feature = 'rash'
);
