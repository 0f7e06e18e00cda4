"""A table whose target depends on every kind of derived feature."""

RAW_COLUMNS = ["region", "sold_at", "item", "shop_id", "note", "tags", "details", "vector", "unused"]
BOOSTER = "trees := 25, learning_rate := 0.3, max_depth := 4, feature_fraction := 1, min_leaf_rows := 3"


def create_raw_table(connection, row_count=3000, name="t", seed=0):
    """Each item is sold in three shops, and the pair has an effect of its own. `region` reverses that of the item."""
    connection.execute(
        f"""CREATE OR REPLACE TABLE {name} AS
        WITH ids AS (SELECT i + {seed} * 1000000 AS id, i FROM range({row_count}) AS numbers(i)), inputs AS (
            SELECT ['north', 'south'][1 + i % 2] AS region,
                TIMESTAMPTZ '2020-01-01 00:00+00' + to_minutes((hash(id) % 1000000)::INT) AS sold_at,
                'item_' || hash(id, 1) % 120 AS item,
                ((hash(item) % 110 + hash(id, 2) % 3) % 110)::INT AS shop_id,
                CASE WHEN hash(id, 3) % 20 > 0
                    THEN 'The w' || hash(id, 4) % 9 || ', v' || hash(id, 5) % 40 || ' rare' || id END AS note,
                [hash(id, 6) % 6, hash(id, 7) % 20]::INT[] AS tags,
                {{'size': (hash(id, 8) % 10)::INT, 'made_on': DATE '2020-01-01' + (hash(id, 9) % 900)::INT}} AS details,
                [hash(id, 10) % 5, i % 3]::FLOAT[2] AS vector,
                {{'constant': 1}} AS unused
            FROM ids
        )
        SELECT *, (
            isodow(sold_at) + hour(sold_at) / 4 + (hash(item) % 6)::INT * if(region = 'north', 1, -0.5)
            + hash(item, shop_id) % 8 + 4 * coalesce(note LIKE '%w1%', false)::INT + 4 * list_contains(tags, 2)::INT
            + details.size / 2 + isodow(details.made_on) + vector[1]
        )::DOUBLE AS y
        FROM inputs"""
    )


def train_raw_model(connection, options="", function="train_boosted_trees", source="t", model="m"):
    all_options = filter(None, [BOOSTER if function == "train_boosted_trees" else "max_depth := 9", options])
    connection.execute(f"CREATE OR REPLACE TABLE {model} AS FROM {function}('{source}', 'y', {', '.join(all_options)})")
