-- Regression: predict the rent of synthetic apartments.

CREATE TABLE apartments AS
WITH generated_rows AS (
    SELECT
        i AS id,
        (25 + hash(i || 'area') % 100)::INTEGER AS area,
        ['centre', 'harbour', 'north', 'suburb'][(1 + hash(i || 'district') % 4)::INTEGER] AS district,
        hash(i || 'balcony') % 3 = 0 AS balcony,
        (hash(i || 'luck') % 200)::INTEGER - 100 AS noise
    FROM range(10000) AS numbers(i)
)
SELECT
    * EXCLUDE (noise),
    (area * if(district IN ('centre', 'harbour'), 19, 12) + if(balcony, 80, 0) + noise)::DOUBLE AS rent
FROM generated_rows;

CREATE VIEW training_rows AS FROM apartments WHERE id < 8000;
CREATE VIEW test_rows AS FROM apartments WHERE id >= 8000;

-- A FLOAT, DOUBLE or DECIMAL target means regression. For an integer one, pass task := 'regression'.
CREATE TABLE model AS FROM train_tree('training_rows', 'rent');

SELECT row_count, rmse, mae, r2 FROM tree_evaluate('model', 'test_rows');

SELECT id, area, district, rent, round(predict('model', t)) AS prediction FROM test_rows t ORDER BY id LIMIT 5;

-- A tree with few leaves shows the main effects. Each node has its mean and standard deviation.
WITH small_tree AS (FROM train_tree('training_rows', 'rent', max_leaves := 6)) SELECT tree_text('small_tree');
