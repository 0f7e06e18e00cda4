-- Prices motor policies as claim frequency times claim severity. Run it with: duckdb-tree run pricing.sql

-- Synthetic policies. Young drivers and cities have more claims, and powerful cars have dearer ones.
CREATE MACRO draw_uniform(id, stream) AS (hash(id * 101 + stream) % 1000000 + 0.5) / 1000000;
CREATE TABLE portfolio AS
SELECT id, 18 + floor(62 * draw_uniform(id, 1))::INTEGER AS driver_age,
    50 + floor(200 * draw_uniform(id, 2))::INTEGER AS horsepower,
    ['city', 'town', 'country'][1 + id % 3] AS area,
    ceil(12 * draw_uniform(id, 3)) / 12 AS years
FROM range(40000) AS ids(id);

-- Each month in force can have a claim.
CREATE TABLE claims AS
SELECT id, driver_age, horsepower, area, -ln(draw_uniform(id, 20 + month)) * (500 + 10 * horsepower) AS amount
FROM portfolio, range(12) AS months(month)
WHERE month < round(12 * years)
    AND draw_uniform(id, 40 + month) < 0.01 * if(driver_age < 26, 3, 1) * if(area = 'city', 1.6, 1);

CREATE TABLE policies AS
SELECT portfolio.*, count(amount) AS claim_count, coalesce(sum(amount), 0) AS total_amount
FROM portfolio LEFT JOIN claims USING (id) GROUP BY ALL;

CREATE VIEW training_policies AS FROM policies WHERE id % 4 <> 0;
CREATE VIEW test_policies AS FROM policies WHERE id % 4 = 0;
CREATE VIEW training_claims AS FROM claims WHERE id % 4 <> 0;

-- Frequency: claims per year in force. Severity: the mean amount of one claim.
CREATE TABLE frequency AS FROM train_boosted_trees(
    'training_policies', 'claim_count', features := ['driver_age', 'horsepower', 'area'],
    loss := 'poisson', exposure := 'years'
);
CREATE TABLE severity AS FROM train_boosted_trees(
    'training_claims', 'amount', features := ['driver_age', 'horsepower', 'area'], loss := 'gamma'
);

-- The expected cost of each held-out policy, for the time that it was in force, against its actual cost.
SELECT area, driver_age < 26 AS is_young,
    round(sum(predict('frequency', p) * predict('severity', p))) AS expected_cost,
    round(sum(total_amount)) AS actual_cost
FROM test_policies p GROUP BY ALL ORDER BY ALL;

-- A quote is the expected cost of one year.
SELECT driver_age, round(predict('frequency', q) * predict('severity', q)) AS pure_premium
FROM (SELECT unnest([20, 45]) AS driver_age, 150 AS horsepower, 'city' AS area, 1 AS years) AS q;
