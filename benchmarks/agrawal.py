"""The loan applicant generator of Agrawal, Imielinski and Swami (1993), with amounts in thousands."""

from benchmarks.tables import BenchmarkTable, format_uniform_sql, generate_table

_GROUP_A_PREDICATES = {
    2: """CASE WHEN age < 40 THEN salary BETWEEN 50 AND 100 WHEN age < 60 THEN salary BETWEEN 75 AND 125
        ELSE salary BETWEEN 25 AND 75 END""",
    7: "2 * (salary + commission) / 3 - loan / 5 - 20 > 0",
}


def _format_random_double(min_value, max_value, seed):
    return f"({min_value} + {max_value - min_value} * {format_uniform_sql(seed)})"


def _format_random_integer(min_value, max_value, seed):
    return f"({min_value} + floor({max_value - min_value + 1} * {format_uniform_sql(seed)}))::INTEGER"


def generate_agrawal_table(row_count, function_number) -> BenchmarkTable:
    """`y` is 'A' or 'B', by the paper's function 2 or 7. `car` and `zipcode` are categories stored as integers."""
    features = {
        "salary": _format_random_double(20, 150, seed=0),
        "commission": f"if(salary >= 75, 0, {_format_random_double(10, 75, seed=1)})",
        "age": _format_random_integer(20, 80, seed=2),
        "elevel": _format_random_integer(0, 4, seed=3),
        "car": _format_random_integer(1, 20, seed=4),
        "zipcode": _format_random_integer(0, 8, seed=5),
        "hvalue": f"(9 - zipcode) * {_format_random_double(50, 150, seed=6)}",
        "hyears": _format_random_integer(1, 30, seed=7),
        "loan": _format_random_double(0, 500, seed=8),
    }
    target_sql = f"if({_GROUP_A_PREDICATES[function_number]}, 'A', 'B')"
    return generate_table(f"Agrawal function {function_number}", row_count, features, target_sql)
