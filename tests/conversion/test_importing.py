"""import_model against XGBoost and LightGBM themselves."""

import json
import pickle
import re

import duckdb
import lightgbm
import numpy as np
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st

from duckdb_tree.conversion.importing import import_model
from duckdb_tree.errors import TreeError
from duckdb_tree.model.node_table.reader import read_node_table
from duckdb_tree.model.node_table.writer import write_node_table
from tests.support.foreign_models import (
    LIGHTGBM_OBJECTIVES,
    NUMERICAL_NAMES,
    XGBOOST_OBJECTIVES,
    assert_agrees_with_library,
    assert_same_predictions,
    create_target,
    generate_frame,
    predict_in_library,
    save_model,
    train_lightgbm,
    train_xgboost,
)
from tests.support.sql import assert_query_error, fetch_column, fetch_info, fetch_nodes, fetch_rows, fetch_value

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")  # users still have such models
few_examples = settings(max_examples=settings().max_examples // 2)


frames = st.builds(generate_frame, st.integers(0, 1000), st.sampled_from([0, 0.2]), st.booleans())
float_dtypes = st.sampled_from([np.float64, np.float32])


@few_examples
@given(
    data=frames,
    dtype=float_dtypes,
    objective=st.sampled_from(["reg:squarederror", "binary:logistic", "multi:softprob", "count:poisson"]),
    max_depth=st.integers(1, 6),
    parameters=st.sampled_from(
        [
            {},
            {"max_cat_to_onehot": 100},
            {"grow_policy": "lossguide", "max_leaves": 9, "base_score": 0.999},
            {"tree_method": "approx", "gamma": 2},
            {"rate_drop": 0.5, "one_drop": 1},
            {"num_parallel_tree": 2, "subsample": 0.5},
        ]
    ),
)
def test_xgboost_models_predict_the_same(connection, tmp_path, data, dtype, objective, max_depth, parameters):
    booster = train_xgboost(*data, objective, max_depth=max_depth, **parameters)
    assert_agrees_with_library(connection, tmp_path, booster, data[0], dtype)


@few_examples
@given(
    data=frames,
    dtype=float_dtypes,
    objective=st.sampled_from(["regression", "binary", "multiclass", "poisson"]),
    num_leaves=st.integers(2, 24),
    missing_mode=st.sampled_from([{}, {"zero_as_missing": True}, {"use_missing": False}]),
    parameters=st.sampled_from(
        [
            {},
            {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.6},
            {"boosting": "dart", "drop_rate": 0.9, "skip_drop": 0},
            {"max_cat_to_onehot": 100},
        ]
    ),
)
def test_lightgbm_models_predict_the_same(
    connection, tmp_path, data, dtype, objective, num_leaves, missing_mode, parameters
):
    booster = train_lightgbm(*data, objective, num_leaves=num_leaves, **missing_mode, **parameters)
    assert_agrees_with_library(connection, tmp_path, booster, data[0], dtype)


@pytest.mark.parametrize("objective", [*XGBOOST_OBJECTIVES, *LIGHTGBM_OBJECTIVES])
def test_each_objective(connection, tmp_path, objective):
    frame, signal = generate_frame()
    train = train_xgboost if ":" in objective else train_lightgbm
    assert_agrees_with_library(connection, tmp_path, train(frame, signal, objective, max_depth=2), frame)


def test_zero_as_missing_in_python_udfs_and_rules(udf_connection, tmp_path):
    frame, signal = generate_frame()
    assert_agrees_with_library(udf_connection, tmp_path, train_lightgbm(frame, signal, zero_as_missing=True), frame)
    assert "sparse" in fetch_info(udf_connection)["zero_as_missing"]
    udf_connection.register("training_rows", frame.astype({"color": object, "size": object}))
    rules, row_counts = zip(
        *fetch_rows(udf_connection, "SELECT rule, row_count FROM tree_rules('m', tree_id := 0)"), strict=True
    )
    recounts = ", ".join(f"count(*) FILTER ({rule})" for rule in rules)
    assert fetch_rows(udf_connection, f"SELECT {recounts} FROM training_rows") == [row_counts]


def test_trees_of_one_leaf_and_pruned_nodes(connection, tmp_path):
    frame, signal = generate_frame(has_names=False)
    assert_agrees_with_library(connection, tmp_path, train_xgboost(frame, signal, gamma=1e9), frame)
    assert_agrees_with_library(connection, tmp_path, train_lightgbm(frame, signal, min_gain_to_split=1e9), frame)
    frame = frame.rename(columns={"color": "c"}).drop(columns="size")
    booster = train_xgboost(frame, signal, tree_method="exact", gamma=4)
    assert re.search(r'"num_deleted":"[1-9]', save_model(booster, tmp_path).read_text())
    assert_same_predictions(connection, tmp_path / "model.json", frame, predict_in_library(booster, frame))


def test_weights_are_the_covers_of_the_libraries(connection, tmp_path):
    xgboost_booster, lightgbm_booster = train_xgboost(*generate_frame()), train_lightgbm(*generate_frame())
    for booster, column in ((xgboost_booster, "Cover"), (lightgbm_booster, "count")):
        weights = fetch_column(connection, f"SELECT weight FROM import_model('{save_model(booster, tmp_path)}')")
        assert sorted(weights) == pytest.approx(sorted(booster.trees_to_dataframe()[column]), rel=1e-5)


def test_xgboost_estimator_with_early_stopping_and_booleans(connection, tmp_path):
    frame, signal = generate_frame()
    frame["is_high"] = signal + frame["n"].fillna(0) > 0
    estimator = xgboost.XGBClassifier(learning_rate=1, early_stopping_rounds=3, enable_categorical=True, n_jobs=1)
    estimator.fit(frame[:200], signal[:200] > 0, eval_set=[(frame[200:], signal[200:] > 0)], verbose=False)
    assert_same_predictions(connection, save_model(estimator, tmp_path), frame, estimator.predict_proba(frame))
    assert fetch_info(connection)["tree_count"] == estimator.get_booster().num_boosted_rounds() - 3
    assert fetch_value(connection, "SELECT count(*) FROM m WHERE feature = 'is_high'")
    booster = estimator.get_booster()
    path = save_model(booster, tmp_path)
    assert_query_error(connection, f"FROM import_model('{path}')", "best_iteration", "rounds")
    assert_same_predictions(connection, path, frame, booster.inplace_predict(frame), ", rounds := 'all'")
    assert_same_predictions(connection, path, frame, estimator.predict_proba(frame), ", rounds := 'best'")


@pytest.mark.parametrize("missing_rate", [0, 0.2])
def test_lightgbm_ordered_categories_need_their_names(connection, tmp_path, missing_rate):
    frame, signal = generate_frame(missing_rate=missing_rate)
    frame["color"] = frame["color"].cat.as_ordered()
    booster = train_lightgbm(frame, signal, categorical=["size"])
    query = f"FROM import_model('{save_model(booster, tmp_path)}'"
    assert_query_error(connection, f"{query})", "names for 2 features, but 1 are categorical")
    assert_query_error(connection, f"{query}, categorical := ['colour'])", "did you mean 'color'?")
    assert_agrees_with_library(connection, tmp_path, booster, frame, arguments=", categorical := ['size', 'color']")


def test_labels_target_and_features(any_connection, tmp_path):
    frame, signal = generate_frame(has_names=False)
    target = create_target(signal, "multiclass")
    estimator = lightgbm.LGBMClassifier(n_estimators=3, n_jobs=1, verbose=-1).fit(frame.to_numpy(), target)
    call = f"import_model('{save_model(estimator.booster_, tmp_path)}', features := {list(frame)}, target := 'y'"
    expected = estimator.booster_.predict(frame.to_numpy()).argmax(axis=1)
    any_connection.register("frame", frame.assign(class_index=target))
    for labels, sql_type in (("NULL", "DOUBLE"), ("['z', 'it''s', 'a']", "VARCHAR"), ("[7, 1, 3]", "INTEGER")):
        values = fetch_value(any_connection, f"SELECT {labels}") or [0, 1, 2]
        any_connection.execute(f"CREATE OR REPLACE TABLE m AS FROM {call}, labels := {labels})")
        any_connection.execute("CREATE OR REPLACE TABLE t AS SELECT *, ?[class_index + 1] AS y FROM frame", [values])
        predictions = fetch_rows(any_connection, "SELECT p, typeof(p) FROM (SELECT predict('m', t) AS p FROM t)")
        assert predictions == [(values[index], sql_type) for index in expected]
        assert fetch_value(any_connection, "SELECT accuracy FROM tree_evaluate('m', 't')") == np.mean(
            expected == target
        )
    assert fetch_value(any_connection, "SELECT tree_text('m')").startswith("Tree 0 in a boosted model of 9 for y")


def test_arguments_can_depend_on_an_outer_row(connection, tmp_path):
    path = save_model(train_xgboost(*generate_frame()), tmp_path)
    query = f"SELECT DISTINCT prediction FROM range(3) r(k), import_model('{path}', labels := [-1, k]) ORDER BY 1"
    assert fetch_column(connection, query) == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("labels := ['a']", "labels is ['a'], but the model has 2 classes"),
        ("labels := []", "labels is [], but"),
        ("labels := ['a', 'a']", "distinct labels"),
        ("labels := ['a', NULL]", "without NULL"),
        ("labels := 2", "labels cannot be '2'"),
        ("labels := [[1], [2]]", "labels has the type INTEGER[][]"),
        ("features := ['a']", "the model has 5 features"),
        ("features := ['a', 'A', 'b', 'c', 'd']", "distinct names"),
        ("features := 'x'", "features cannot be 'x'"),
        ("target := 1", "target cannot be 1"),
        ("categorical := ['color']", "only to LightGBM"),
        ("missing := 'zero'", "missing cannot be 'zero'"),
        ("missing := 1e39", "not a finite 32-bit float"),
        ("rounds := 3", "rounds cannot be 3"),
        ("categories := ['color']", "categories cannot be ['color']"),
        ("categories := 'codes'", "the file has the values of 'color'"),
        ("categories := {'colour': ['a']}", "did you mean 'color'?"),
        ("categories := {'size': [1, 2, 3]}", "other values for 'size'"),
        ("categories := {'size': [1, 1]}", "distinct texts or numbers"),
        ("categories := {'size': [1, NULL]}", "without NULL"),
    ],
)
def test_invalid_arguments(connection, tmp_path, arguments, phrase):
    path = save_model(train_xgboost(*generate_frame()), tmp_path)
    assert_query_error(connection, f"FROM import_model('{path}', {arguments})", "import_model: ", phrase)


def test_unsupported_models_are_refused_by_name(connection, tmp_path):
    frame, signal = generate_frame(has_names=False)
    numbers = frame[NUMERICAL_NAMES]
    zero_as_missing_booster = train_lightgbm(frame, signal, zero_as_missing=True)
    boosters = {
        "'gblinear'": train_xgboost(numbers, signal, booster="gblinear"),
        "'binary:hinge'": train_xgboost(frame, signal, "binary:hinge"),
        "2 targets": train_xgboost(frame, signal, "reg:quantileerror", quantile_alpha=[0.1, 0.9]),
        "vector leaves": train_xgboost(numbers, signal, "multi:softprob", multi_strategy="multi_output_tree"),
        "no trees": train_xgboost(frame, signal, round_count=0),
        "linear leaves": train_lightgbm(frame, signal, linear_tree=True),
        "'multiclassova'": train_lightgbm(frame, signal, "multiclassova", num_class=3),
        "'cross_entropy_lambda'": train_lightgbm(frame, signal, "cross_entropy_lambda"),
        "reg_sqrt": train_lightgbm(frame, signal, "regression", reg_sqrt=True),
        "with and without zero_as_missing": train_lightgbm(frame, signal, init_model=zero_as_missing_booster),
    }
    for phrase, booster in boosters.items():
        assert_query_error(connection, f"FROM import_model('{save_model(booster, tmp_path)}')", phrase)


def test_other_files_are_refused_by_name(connection, tmp_path):
    booster = train_xgboost(*generate_frame())
    contents = {
        "a pickle": pickle.dumps(booster),
        "UBJSON": booster.save_raw("ubj"),
        "dump_model": f"[{','.join(booster.get_dump(dump_format='json'))}]".encode(),
        "not an XGBoost model": json.dumps(train_lightgbm(*generate_frame()).dump_model()).encode(),
        "neither XGBoost JSON nor LightGBM text": b"",
        "non-ASCII category names": re.sub(rb'"version":\[.*?]', b'"version":[3,1,0]', booster.save_raw("json")),
        "truncated": booster.save_raw("json")[:-1],
    }
    for index, (phrase, content) in enumerate(contents.items()):
        (tmp_path / f"{index}.model").write_bytes(content)
        assert_query_error(connection, f"FROM import_model('{tmp_path}/{index}.model')", phrase)
    assert_query_error(connection, f"FROM import_model('{tmp_path}/*.model')", "matches several files")
    assert_query_error(connection, f"FROM import_model('{tmp_path}/absent.json')", "absent.json' matches no file")
    assert_query_error(connection, "FROM import_model(NULL)", "matches no file")


def test_file_access_follows_the_settings_of_duckdb(connection, tmp_path):
    path = save_model(train_xgboost(*generate_frame()), tmp_path)
    assert fetch_nodes(connection, f"import_model('{path}')")
    connection.execute("SET enable_external_access = false")
    with pytest.raises(duckdb.PermissionException):
        connection.execute(f"FROM import_model('{path}')")


@pytest.fixture(scope="module", params=["XGBoost", "LightGBM"])
def file_content(request):
    if request.param == "XGBoost":
        return bytes(train_xgboost(*generate_frame(), max_depth=3).save_raw("json"))
    return train_lightgbm(*generate_frame(), max_depth=3).model_to_string().encode().rstrip()


def test_every_truncation_is_refused(file_content):
    for length in range(5, len(file_content), 7):
        # LightGBM's command line ends its files there.
        if not file_content[:length].rstrip().endswith(b"end of parameters"):
            with pytest.raises(TreeError, match="truncated"):
                import_model(file_content[:length])


@settings(max_examples=2 * settings().max_examples)
@given(data=st.data())
def test_an_edited_file_gives_a_valid_model_or_is_refused(file_content, data):
    numbers = list(re.finditer(rb"-?\d[\d.E+-]*", file_content.partition(b"end of trees")[0]))
    start, stop = data.draw(st.sampled_from([match.span() for match in numbers]))
    text = data.draw(
        st.sampled_from([b"", b"0", b"1", b"-1", b"-7", b"0.5", b"9" * 12, b"1e300", b"NaN", b"[]", b"null"])
    )
    try:
        model = import_model(file_content[:start] + text + file_content[stop:])
    except TreeError:
        return
    assert read_node_table(write_node_table(model)).tree_count == 3
