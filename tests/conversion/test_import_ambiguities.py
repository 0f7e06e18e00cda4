"""Files that do not say how to score them, or that early releases wrote. The libraries' predictions are the oracle."""

import json
import re

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from scipy.special import logit

from duckdb_tree.conversion import foreign_categories, foreign_trees
from duckdb_tree.conversion.importing import import_model
from duckdb_tree.errors import TreeError
from tests.support.foreign_models import (
    assert_same_predictions,
    create_boundary_rows,
    generate_frame,
    predict_in_library,
    save_model,
    train_lightgbm,
    train_xgboost,
)
from tests.support.sql import assert_query_error, fetch_column, fetch_info, fetch_rows, fetch_value

ROW_COUNT = 400
LIGHTGBM_OPTIONS = {"n_estimators": 5, "n_jobs": 1, "verbose": -1, "min_data_per_group": 2}


def generate_matrix(kind):
    """Return features that are mostly zero, and a target."""
    generator = np.random.default_rng(0)
    one_hot = np.hstack([np.eye(5)[generator.integers(0, 5, ROW_COUNT)] for _ in range(2)])
    matrix = {
        "one_hot": one_hot,
        "scaled_one_hot": one_hot / one_hot.std(axis=0),
        "one_hot_and_numbers": np.hstack([one_hot, generator.normal(size=(ROW_COUNT, 2))]),
        "counts": generator.poisson(0.6, (ROW_COUNT, 6)).astype(float),
        "frequencies": generator.random((ROW_COUNT, 8)) * (generator.random((ROW_COUNT, 8)) < 0.2),
    }[kind]
    return matrix, (matrix[:, 0] > 0) + matrix[:, 1] + generator.normal(0, 0.5, ROW_COUNT)


def name_columns(matrix):
    return pd.DataFrame(matrix).add_prefix("f")


def edit_xgboost_file(path, edit_document):
    document = json.loads(path.read_text())
    edit_document(document)
    path.write_text(json.dumps(document))


def convert_to_release_1_5(path, **attributes):
    """That release saves no size of a round, and other `attributes`."""

    def edit_document(document):
        model = document["learner"]["gradient_booster"]["model"]
        del model["iteration_indptr"], model["gbtree_model_param"]["num_parallel_tree"], model["cats"]
        document["learner"]["attributes"] = {name: str(value) for name, value in attributes.items()}
        document["version"] = [1, 5, 2]

    edit_xgboost_file(path, edit_document)


@pytest.mark.parametrize("tree_method", ["hist", "exact"])
@pytest.mark.parametrize("kind", ["one_hot", "scaled_one_hot", "one_hot_and_numbers", "counts", "frequencies"])
def test_only_a_model_from_a_sparse_matrix_needs_missing(connection, tmp_path, kind, tree_method):
    matrix, target = generate_matrix(kind)
    estimator = xgboost.XGBRegressor(n_estimators=15, max_depth=4, tree_method=tree_method, n_jobs=1)
    path = save_model(estimator.fit(matrix, target), tmp_path)
    assert_same_predictions(connection, path, name_columns(matrix), estimator.predict(matrix))
    sparse_matrix = scipy.sparse.csr_matrix(matrix)
    save_model(estimator.fit(sparse_matrix, target), tmp_path)
    assert_query_error(connection, f"FROM import_model('{path}')", "sparse matrix", "pass 0 as missing")
    assert_same_predictions(connection, path, name_columns(matrix), estimator.predict(sparse_matrix), ", missing := 0")
    assert_same_predictions(connection, path, name_columns(matrix), estimator.predict(matrix), ", missing := 'nan'")


@pytest.mark.parametrize("missing", [0, 1, -999, 0.1])
def test_a_missing_value_applies_to_numbers_and_codes(any_connection, tmp_path, missing):
    frame, signal = generate_frame(has_names=False)
    frame["n"] = frame["n"].fillna(missing)
    types = ["q", "q", "q", "c", "c"]
    dataset = xgboost.DMatrix(frame, signal, missing=missing, feature_types=types, enable_categorical=True)
    booster = xgboost.train({"nthread": 1}, dataset, 3)
    path = save_model(booster, tmp_path)
    rows = create_boundary_rows(frame, path, np.float64)
    rows.loc[::7, "n"] = missing * (1 + 1e-9)  # the same float32
    rows.loc[::11, "n"] = missing + 1e-3
    expected = booster.inplace_predict(rows.to_numpy(), missing=missing)
    assert_same_predictions(any_connection, path, rows, expected, f", missing := {missing}")


@pytest.mark.parametrize("objective", ["reg:logistic", "binary:logistic", "cross_entropy", "reg:squaredlog1perror"])
def test_a_regressor_predicts_its_rate(any_connection, tmp_path, objective):
    frame, signal = generate_frame(has_names=False)
    rates = 1 / (1 + np.exp(-signal))
    if objective == "cross_entropy":
        estimator = lightgbm.LGBMRegressor(objective=objective, **LIGHTGBM_OPTIONS).fit(frame, rates)
        path = save_model(estimator.booster_, tmp_path)
        contributions = estimator.predict(frame, pred_contrib=True)
    else:
        estimator = xgboost.XGBRegressor(objective=objective, n_estimators=3, max_depth=3, n_jobs=1).fit(frame, rates)
        path = save_model(estimator, tmp_path)
        contributions = estimator.get_booster().predict(xgboost.DMatrix(frame), pred_contribs=True)
    expected = estimator.predict(frame)
    assert_same_predictions(any_connection, path, frame.assign(target=rates), expected)
    assert fetch_info(any_connection)["task"] == "regression"
    rmse = fetch_value(any_connection, "SELECT rmse FROM tree_evaluate('m', 't')")
    assert rmse == pytest.approx(np.sqrt(np.mean((expected - rates) ** 2)), rel=1e-5)

    explanations = fetch_column(any_connection, "SELECT predict_explain('m', t) FROM t")
    assert {explanation["scale"] for explanation in explanations} == {"raw_score"}
    actual = [explanation["contributions"].get("n", 0) for explanation in explanations]
    np.testing.assert_allclose(actual, contributions[:, 2], atol=1e-5)
    link = "log1p" if "log1p" in objective else "logit"
    np.testing.assert_allclose(
        contributions.sum(axis=1), {"log1p": np.log1p, "logit": logit}[link](expected), atol=1e-5
    )
    for function in ("tree_text", "tree_svg"):
        assert f"Adds to the raw score (link {link}" in fetch_value(any_connection, f"SELECT {function}('m')")
    assert fetch_rows(any_connection, "FROM tree_rules('m', tree_id := 0)")


def test_a_rate_objective_classifies_with_labels_or_in_a_classifier(connection, tmp_path):
    frame, signal = generate_frame()
    booster = train_lightgbm(frame, signal, "cross_entropy")
    path = save_model(booster, tmp_path)
    assert_same_predictions(connection, path, frame, booster.predict(frame), ", labels := ['no', 'yes']")
    assert fetch_info(connection)["classes"] == ["no", "yes"]
    estimator = xgboost.XGBClassifier(objective="reg:logistic", n_estimators=3, enable_categorical=True, n_jobs=1)
    path = save_model(estimator.fit(frame, signal > 0), tmp_path)
    assert_same_predictions(connection, path, frame, estimator.predict_proba(frame))
    assert fetch_info(connection)["classes"] == ["0", "1"]


def generate_ratings(store_count=3):
    generator = np.random.default_rng(0)
    stars = pd.Categorical(generator.integers(1, 6, ROW_COUNT))
    frame = pd.DataFrame({"store": generator.integers(0, store_count, ROW_COUNT), "stars": stars})
    return frame, frame["store"] % 2 + 2 * frame["stars"].isin([2, 5])


@pytest.mark.parametrize("store_count", [3, 5, 20])
@pytest.mark.parametrize("columns", [["store", "stars"], ["stars", "store"]])
def test_lightgbm_category_names_of_a_numerical_feature(connection, tmp_path, store_count, columns):
    frame, target = generate_ratings(store_count)
    frame = frame[columns]
    estimator = lightgbm.LGBMRegressor(**LIGHTGBM_OPTIONS).fit(frame, target, categorical_feature=["store"])
    path = save_model(estimator.booster_, tmp_path)
    assert_query_error(connection, f"FROM import_model('{path}')", "'store'", "category dtype in categorical")
    assert_same_predictions(connection, path, frame, estimator.predict(frame), ", categorical := ['stars']")


@pytest.mark.parametrize("store_count", [2, 20])
def test_lightgbm_category_names_that_fit_one_feature(connection, tmp_path, store_count):
    frame, target = generate_ratings(store_count)
    estimator = lightgbm.LGBMRegressor(**LIGHTGBM_OPTIONS).fit(frame, target)
    assert_same_predictions(connection, save_model(estimator.booster_, tmp_path), frame, estimator.predict(frame))


@pytest.mark.parametrize("version", [[2, 1, 4], [3, 2, 0], [3, 5, 1]])
def test_xgboost_categories_without_an_encoding(connection, tmp_path, version):
    frame, target = generate_ratings()
    estimator = xgboost.XGBRegressor(n_estimators=3, enable_categorical=True, n_jobs=1).fit(frame, target)
    path = save_model(estimator, tmp_path)

    def remove_encoding(document):
        del document["learner"]["gradient_booster"]["model"]["cats"]
        document["version"] = version

    edit_xgboost_file(path, remove_encoding)
    assert_query_error(connection, f"FROM import_model('{path}')", "codes of 'stars'", "values in categories")
    assert_query_error(connection, f"FROM import_model('{path}', categories := {{'stars': [1]}})", "has the code")
    expected = estimator.predict(frame)
    for categories in ("{'stars': [1, 2, 3, 4, 5]}", "MAP {'STARS': range(1, 6)}"):
        assert_same_predictions(connection, path, frame, expected, f", categories := {categories}")
    codes = frame.assign(stars=frame["stars"].cat.codes)
    assert_same_predictions(connection, path, codes, expected, ", categories := 'codes'")


@pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")
def test_a_forest_from_xgboost_1_5_has_all_its_trees(connection, tmp_path):
    frame, signal = generate_frame(has_names=False)
    estimator = xgboost.XGBRFRegressor(n_estimators=20, max_depth=2, n_jobs=1).fit(frame, signal)
    path = save_model(estimator, tmp_path)
    convert_to_release_1_5(path, best_iteration=0, best_ntree_limit=20, scikit_learn='{"missing": NaN}')
    assert_same_predictions(connection, path, frame, estimator.predict(frame))


@pytest.mark.parametrize(
    ("attributes", "round_count"),
    [
        ({"best_ntree_limit": 4, "scikit_learn": "{}"}, 2),
        ({"best_ntree_limit": 4}, 5),  # Python's Booster
        ({"niter": 4}, 2),  # R
    ],
)
def test_early_stopping_in_xgboost_1_5(connection, tmp_path, attributes, round_count):
    frame, signal = generate_frame(has_names=False)
    booster = train_xgboost(frame, signal, "multi:softprob", 5, num_parallel_tree=2, subsample=0.5, max_depth=2)
    path = save_model(booster, tmp_path)
    convert_to_release_1_5(path, best_iteration=1, best_score=0.5, **attributes)
    expected = predict_in_library(booster[:round_count], frame)
    assert_same_predictions(connection, path, frame, expected, ", categories := 'codes'")


def test_the_missing_value_and_classes_that_xgboost_1_5_saves(connection, tmp_path):
    frame, signal = generate_frame(has_names=False)
    frame = frame.fillna(-999)
    estimator = xgboost.XGBClassifier(n_estimators=3, missing=-999, n_jobs=1).fit(frame, signal > 0)
    expected = estimator.predict_proba(frame)

    path = save_model(estimator, tmp_path)
    convert_to_release_1_5(path, scikit_learn=json.dumps({"missing": -999, "classes_": [-1, 7]}))
    assert_same_predictions(connection, path, frame, expected)
    assert fetch_column(connection, "SELECT predict('m', t) FROM t") == [[-1, 7][i] for i in estimator.predict(frame)]

    path = save_model(estimator, tmp_path)
    convert_to_release_1_5(path, scikit_learn=json.dumps({"missing": -999, "classes_": ["no", "yes"]}))
    assert_query_error(connection, f"FROM import_model('{path}')", "classes are ['no', 'yes']", "labels")
    assert_query_error(connection, f"FROM import_model('{path}', labels := ['yes', 'no'])", "another order")
    assert_same_predictions(connection, path, frame, expected, ", labels := ['no', 'yes']")


def test_lightgbm_on_an_integer_array_agrees_after_a_cast_to_float(connection, tmp_path):
    days = 20240101 + np.arange(ROW_COUNT)[:, None] % 30
    booster = lightgbm.train({"num_threads": 1, "verbose": -1}, lightgbm.Dataset(days, days[:, 0] % 7), 3)
    connection.execute(f"CREATE TABLE m AS FROM import_model('{save_model(booster, tmp_path)}', features := ['day'])")
    connection.register("t", pd.DataFrame({"day": days[:, 0]}))
    actual = fetch_column(connection, "SELECT predict('m', r) FROM (SELECT day::FLOAT AS day FROM t) r")
    np.testing.assert_allclose(actual, booster.predict(days))


@pytest.mark.parametrize(
    "replacements",
    [
        {r"\nparameters:.*end of parameters\n": ""},
        {r"\nparameters:.*end of parameters\n": "", "end of trees\n\nfeature_importances": "feature importances"},
        {r"tree_sizes=[^\n]*\n": ""},
    ],
)
def test_lightgbm_files_without_optional_sections(connection, tmp_path, replacements):
    frame, signal = generate_frame()
    path = save_model(train_lightgbm(frame, signal), tmp_path)
    for pattern, replacement in replacements.items():
        text, match_count = re.subn(pattern, replacement, path.read_text(), flags=re.DOTALL)
        assert match_count == 1
        path.write_text(text)
    assert_same_predictions(connection, path, frame, lightgbm.Booster(model_file=path).predict(frame))


def test_splits_that_share_categories_are_refused():
    frame, signal = generate_frame(has_names=False)
    frame = frame[["color", "size"]]
    text = train_lightgbm(frame, signal).model_to_string()
    text = re.sub(r"(?m)^threshold=.*", lambda match: re.sub(r"\d+", "0", match[0]), text)
    with pytest.raises(TreeError, match="share one bitset"):
        import_model(text.encode())
    document = json.loads(train_xgboost(frame, signal).save_raw("json"))
    tree = document["learner"]["gradient_booster"]["model"]["trees"][0]
    tree["categories_segments"] = [0] * len(tree["categories_nodes"])
    tree["categories_sizes"] = [len(tree["categories"])] * len(tree["categories_nodes"])
    with pytest.raises(TreeError, match="share one list"):
        import_model(json.dumps(document).encode())


@pytest.mark.parametrize(
    ("module", "limit"),
    [(foreign_categories, "MAX_IMPORTED_CATEGORIES"), (foreign_trees, "MAX_IMPORTED_CATEGORY_CHARACTERS")],
)
def test_the_categories_of_all_splits_are_limited(monkeypatch, module, limit):
    content = bytes(train_xgboost(*generate_frame()).save_raw("json"))
    monkeypatch.setattr(module, limit, 5)
    with pytest.raises(TreeError, match="categories in all splits, and the limit is 5"):
        import_model(content)
