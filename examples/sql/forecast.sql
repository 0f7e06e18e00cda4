-- Predicts each store's daily sales a week ahead. Run it with: duckdb-tree run forecast.sql

-- Synthetic sales, with a weekly cycle, growth and noise.
CREATE TABLE sales AS
SELECT 'store ' || store_index AS store, DATE '2025-01-01' + day_index::INTEGER AS sold_on,
    (50 + 10 * store_index) * (1 + day_index / 500) * if(isodow(sold_on) > 5, 1.5, 1)
        * (0.9 + hash(day_index * 101 + store_index) % 1000 / 5000) AS amount
FROM range(8) AS stores(store_index), range(500) AS days(day_index);

-- A frame that ends 7 days earlier has only what is known a week ahead. Trees cannot extrapolate growth, so the
-- target is the ratio to that recent level.
CREATE VIEW examples AS
SELECT *, amount / recent_mean AS ratio
FROM (
    SELECT *, avg(amount) OVER (
        PARTITION BY store ORDER BY sold_on RANGE BETWEEN INTERVAL 34 DAYS PRECEDING AND INTERVAL 7 DAYS PRECEDING
    ) AS recent_mean
    FROM sales
)
WHERE recent_mean IS NOT NULL;

CREATE VIEW past AS FROM examples WHERE sold_on < DATE '2026-02-01';
CREATE VIEW future AS FROM examples WHERE sold_on >= DATE '2026-02-01';

CREATE TABLE level_model AS FROM train_boosted_trees('past', 'amount', features := ['store', 'sold_on']);
CREATE TABLE ratio_model AS FROM train_boosted_trees('past', 'ratio', features := ['store', 'sold_on']);

SELECT sqrt(avg((predict('level_model', f) - amount) ** 2)) AS level_rmse,
    sqrt(avg((predict('ratio_model', f) * recent_mean - amount) ** 2)) AS ratio_rmse
FROM future f;
