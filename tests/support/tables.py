"""Generated tables: small random ones of every column type, and larger ones with a learnable target y."""

import random
from dataclasses import dataclass

from hypothesis import strategies as st

SPECIAL_STRINGS = [
    "it's",
    'say "x"',
    "a,b",
    "two\nlines",
    "<b>",
    "'); DROP TABLE t; --",
    "",
    " ",
    "é",
    "NULL",
    "x" * 40,
]

NUMERICAL_VALUES = {
    "TINYINT": [-128, -1, 0, 1, 2, 127],
    "USMALLINT": [0, 30, 31, 40, 65535],
    "INTEGER": [-(2**31), -7, 0, 3, 4, 300, 20240130, 20240131],
    "BIGINT": [-(2**62), -5, 0, 2**40, 2**40 + 1, 2**53, 2**53 + 2],
    "UBIGINT": [0, 1, 2**63, 2**64 - 2048],
    "HUGEINT": [-(10**30), -1, 0, 12, 10**20],
    "FLOAT": [-1e30, -0.0, 0.1, 0.10000001, 0.2, 3, "inf", "nan"],
    "DOUBLE": ["-inf", -1e300, -0.0, 0, 5e-324, 1e-9, 1.0000000000000002, 1.0000000000000004, 1.7e308, "inf", "nan"],
    "DECIMAL(4,2)": [-99.99, 0, 0.3, 0.31, 0.33, 12],
    "DECIMAL(18,3)": [-1, 0.001, 0.002, 123456789012.345],
    "DECIMAL(38,18)": ["-0.7", "0.1", "0.3", "1234.56789", "99999999999.5"],
    "DATE": ["-infinity", "0001-01-01", "1969-12-31", "2024-01-30", "2024-01-31", "2024-03-01", "infinity"],
    "TIMESTAMP": ["1960-01-01", "2024-01-01 10:00:00", "2024-01-01 10:00:01", "2024-01-01 10:00:01.000001", "infinity"],
    "TIMESTAMP_S": ["2024-01-01 10:00:00", "2024-01-01 10:00:01", "2025-01-01"],
    "TIMESTAMP_NS": ["2024-01-01 10:00:00", "2024-01-01 10:00:00.000002500", "2025-01-01"],
    "TIMESTAMPTZ": ["2024-01-01 10:00:00+02", "2024-01-01 10:00:00-05", "2024-06-01 00:00:00+00"],
    "TIME": ["00:00:00", "09:30:00", "09:30:00.5", "23:59:59"],
    "INTERVAL": ["-2 days", "0 seconds", "90 minutes", "1 day", "45 days", "2 years"],
}
CATEGORICAL_VALUES = {
    "VARCHAR": SPECIAL_STRINGS[:10],
    "ENUM('small', 'big', 'a rather long label')": ["small", "big", "a rather long label"],
    "BOOLEAN": ["true", "false"],
    "UUID": [f"{digit * 8}-0123-4567-89ab-cdef01234567" for digit in "07f"],
}
VALUES_BY_TYPE = NUMERICAL_VALUES | CATEGORICAL_VALUES


@dataclass(frozen=True)
class RandomTable:
    types: list
    row_count: int
    class_count: int
    missing_rate: float
    seed: int

    @property
    def is_categorical(self):
        return [sql_type in CATEGORICAL_VALUES for sql_type in self.types]

    def create_table(self, connection, name="t"):
        generator = random.Random(self.seed)
        columns = []
        lists = []
        for index, sql_type in enumerate(self.types):
            candidates = generator.sample(VALUES_BY_TYPE[sql_type], generator.randint(1, len(VALUES_BY_TYPE[sql_type])))
            lists.append(
                [
                    None if generator.random() < self.missing_rate else str(generator.choice(candidates))
                    for _ in range(self.row_count)
                ]
            )
            columns.append(f"unnest(?::VARCHAR[])::{sql_type} AS x{index}")
        lists.append([generator.choice("abcde"[: self.class_count]) for _ in range(self.row_count)])
        connection.execute(f"CREATE OR REPLACE TABLE {name} AS SELECT {', '.join(columns)}, unnest(?) AS y", lists)


def generate_tables(types=tuple(VALUES_BY_TYPE), max_rows=40):
    return st.builds(
        RandomTable,
        st.lists(st.sampled_from(types), min_size=1, max_size=4),
        st.integers(2, max_rows),
        st.integers(2, 5),
        st.sampled_from([0, 0.2]),
        st.integers(0, 10**6),
    )


def format_uniform_sql(seed):
    """Return SQL for a pseudorandom number in [0, 1) that depends on the column i and on `seed`."""
    return f"((hash(hash(i * 1000003 + {seed})) >> 11) / 9007199254740992)"


UNIFORM = [format_uniform_sql(seed) for seed in range(10)]


def create_mixed_table(connection, row_count, name="t", class_count=3):
    connection.execute(
        f"""CREATE OR REPLACE TABLE {name} AS
        SELECT * EXCLUDE (i), 'class ' || floor(
            ({class_count} * (amount / 400 + small / 9 + coalesce(flag::INT, 0.5) + hash(city) % 3 / 2) / 4
            + {UNIFORM[9]}) % {class_count})::INT AS y
        FROM (
            SELECT i, exp(6 * {UNIFORM[1]}) AS amount, floor(6 * {UNIFORM[2]})::INT AS small,
                CASE WHEN {UNIFORM[3]} < 0.9 THEN {UNIFORM[4]} < 0.4 END AS flag,
                CASE WHEN {UNIFORM[5]} < 0.8 THEN 'city ' || floor(40 * {UNIFORM[6]})::INT END AS city,
                CASE WHEN {UNIFORM[7]} < 0.7 THEN DATE '2020-01-01' + floor(900 * {UNIFORM[8]})::INT END AS joined
            FROM range({row_count}) AS numbers(i)
        )"""
    )


def create_interaction_table(connection, row_count, class_count=3):
    """Create a table that naive Bayes alone cannot learn, because each feature's effect depends on the others."""
    connection.execute(
        f"""CREATE OR REPLACE TABLE t AS
        SELECT * EXCLUDE (i, k), 'kind ' || k AS kind, 'class ' || (
            k + (a > 9)::INT + (b > 5 AND coalesce(gaps < 7, flag, false))::INT * (1 + k) + ({UNIFORM[9]} < 0.07)::INT
            + {class_count} // 4 * (a // 7)
        ) % {class_count} AS y
        FROM (
            SELECT i, floor(4 * {UNIFORM[1]} ** 1.5)::INT AS k, floor(20 * {UNIFORM[2]})::INT AS a,
                floor(12 * {UNIFORM[3]}) AS b, CASE WHEN {UNIFORM[4]} < 0.8 THEN {UNIFORM[5]} < 0.5 END AS flag,
                CASE WHEN {UNIFORM[6]} < 0.7 THEN floor(15 * {UNIFORM[7]})::INT END AS gaps
            FROM range({row_count}) AS numbers(i)
        )"""
    )


def create_raw_table(connection):
    """Create `t`, with a column for each transform. Rows from `i` = 1,500 have keys that earlier rows lack."""
    query = r"""
CREATE OR REPLACE TABLE t AS
SELECT *, (coalesce(isodow(sold_on) > 5, false)::INT + coalesce(lower(review) LIKE '%été%', false)::INT
    + coalesce(list_contains(tags, 'it''s'), false)::INT + (hour(timezone('CET', seen_at)) > 12)::INT + (s).a
    + coalesce(hash(key0) % 2, 0) + hash(shop_id) % 2 + (v[2] > 4)::INT)::DOUBLE AS y
FROM (SELECT i, i % 2 AS g,
    if(i % 31 = 0, NULL, DATE '2020-01-01' + (hash(i, 1) % 900)::INT) AS sold_on,
    to_timestamp(1.6e9 + hash(i, 2) % 9e7::INT) AS seen_at,
    if(i % 29 = 0, NULL, ['ÉTÉ', 'ΟΔΟΣ', 'Great', '漢字'][1 + (hash(i, 3) % 4)::INT]
        || ', w' || hash(i, 4) % 40) AS review,
    [['it''s', NULL], ['a\"', 'b', 'b'], [], NULL, ['IT''S']][1 + (hash(i, 5) % 5)::INT] AS tags,
    if(i % 37 = 0, NULL, 'k''\"' || hash(i, 6) % (150 + i // 1500 * 20)) AS key0,
    (hash(i, 7) % (130 + i // 1500 * 20))::INT AS shop_id,
    {'a': (hash(i, 8) % 2)::INT} AS s, [i % 3, hash(i, 9) % 10]::DOUBLE[2] AS v
    FROM range(1700) r(i))"""
    connection.execute(query)
