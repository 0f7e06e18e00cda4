-- Find unusual rows without labels: four mistakes among synthetic shipments.

CREATE TABLE shipments AS
SELECT
    i AS id,
    DATE '2024-01-01' + (hash(i || 'day') % 365)::INTEGER AS shipped_on,
    ['road', 'road', 'rail', 'air'][1 + (hash(i || 'mode') % 4)::INTEGER] AS mode,
    round(exp((hash(i || 'weight') % 1000) / 200), 1) AS kilograms,
    round(kilograms * (1.9 + (hash(i || 'price') % 20) / 100), 2) AS price
FROM range(20000) AS numbers(i);

UPDATE shipments SET price = 100 * price + 10000 WHERE id = 10;  -- far beyond the range
UPDATE shipments SET mode = 'Road' WHERE id = 20;                -- a category that occurs once
UPDATE shipments SET shipped_on = NULL WHERE id = 30;            -- the only NULL
UPDATE shipments SET kilograms = 90, price = 6 WHERE id = 40;    -- ordinary alone, impossible together

-- The identifier is skipped.
CREATE TABLE model AS FROM train_isolation_forest('shipments');

-- The four mistakes come first. An explanation costs more than a score, so only the top rows get one.
WITH top_rows AS MATERIALIZED (
    SELECT *, predict('model', s) AS score FROM shipments s ORDER BY score DESC LIMIT 6
)
SELECT *, map_keys(predict_explain('model', top_rows, top_k := 2).contributions) AS reasons
FROM top_rows
ORDER BY score DESC;
