-- Prequential evaluation: a stream tree is tested on each day's payments, and then updated with them.
-- From day 3 on there is a new channel, with a new kind of fraud.
CREATE TABLE payments AS
SELECT
    i AS id,
    1 + i // 20000 AS day,
    (hash(i || 'amount') % 100000 / 100)::DECIMAL(6, 2) AS amount,
    ['shop', 'web', 'phone', 'app'][(1 + hash(i || 'channel') % if(day < 3, 3, 4))::INTEGER] AS channel,
    nullif(hash(i || 'age') % 60, 0)::INTEGER AS account_months,
    CASE
        WHEN channel = 'web' AND amount > 700 AND account_months < 24 THEN 'stolen card'
        WHEN channel = 'app' AND amount < 300 THEN 'card testing'
        ELSE 'honest'
    END AS verdict
FROM range(80000) AS numbers(i);

SET VARIABLE day = 1;
CREATE VIEW today AS SELECT * EXCLUDE (id, day) FROM payments WHERE day = getvariable('day') ORDER BY id;
CREATE TABLE fraud_model AS FROM train_stream_tree('today', 'verdict');

SET VARIABLE day = 2;
SELECT 2 AS day, accuracy FROM tree_evaluate('fraud_model', 'today');
CREATE OR REPLACE TABLE fraud_model AS FROM update_stream_tree('fraud_model', 'today');

SET VARIABLE day = 3;
SELECT 3 AS day, accuracy FROM tree_evaluate('fraud_model', 'today');
CREATE OR REPLACE TABLE fraud_model AS FROM update_stream_tree('fraud_model', 'today');

SET VARIABLE day = 4;
SELECT 4 AS day, accuracy FROM tree_evaluate('fraud_model', 'today');
SELECT tree_text('fraud_model');
