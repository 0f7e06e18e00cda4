"""Training XGBoost and LightGBM models, and comparing their imports with the libraries' own predictions."""

import json
import re

import lightgbm
import numpy as np
import pandas as pd
import xgboost

from tests.support.sql import fetch_info, fetch_rows, fetch_value

COLORS = ["red", "it's", "grün", "", "a b", *(f"c{index}" for index in range(70))]
NUMERICAL_NAMES = ["x", "sparse", "n"]
XGBOOST_OBJECTIVES = {
    **{name: {} for name in ("reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror")},
    **{name: {} for name in ("binary:logistic", "reg:logistic", "binary:logitraw", "rank:pairwise", "rank:ndcg")},
    **{name: {} for name in ("rank:map", "count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft")},
    "reg:squaredlog1perror": {},
    "reg:quantileerror": {"quantile_alpha": 0.8},
    "reg:expectileerror": {"expectile_alpha": 0.8},
    "multi:softprob": {"num_class": 3},
}
LIGHTGBM_OBJECTIVES = {
    **{name: {} for name in ("regression", "regression_l1", "huber", "fair", "quantile", "mape", "lambdarank")},
    **{name: {} for name in ("rank_xendcg", "poisson", "gamma", "tweedie", "cross_entropy")},
    "binary": {"sigmoid": 0.7},
    "multiclass": {"num_class": 3},
}


def generate_frame(seed=0, missing_rate=0.1, has_names=True, row_count=300):
    """Return features and a signal. Without `has_names`, the categorical columns hold integer codes."""
    generator = np.random.default_rng(seed)
    numbers = {
        "x": generator.normal(size=row_count) * 10.0 ** generator.integers(-3, 8),
        "sparse": generator.normal(size=row_count).round(1) * np.where(generator.random(row_count) < 0.6, 1, 0),
        "n": generator.integers(-3, 4, row_count).astype(float),
        "color": (len(COLORS) * generator.random(row_count) ** 3).astype(int).astype(float),
        "size": generator.integers(0, 3, row_count).astype(float),
    }
    frame = pd.DataFrame(numbers).mask(generator.random((row_count, len(numbers))) < missing_rate)
    signal = sum(np.sin(3 * (frame[name] / frame[name].std()).fillna(generator.normal())) for name in frame)
    signal += np.where(frame["sparse"] == 0, 1, 0)
    if has_names:
        for name, values in (("color", COLORS), ("size", [30, -10, 20])):
            frame[name] = pd.Categorical.from_codes(frame[name].fillna(-1).astype(int), values)
    return frame, signal.to_numpy()


def create_target(signal, objective):
    if "multi" in objective:
        return np.digitize(signal, np.quantile(signal, [0.2, 0.6]))
    return signal > 0.5 if re.search("binary|logistic|entropy|rank", objective) else np.exp(signal / 4)


def train_xgboost(frame, signal, objective="binary:logistic", round_count=3, **parameters):
    target = create_target(signal, objective)
    types = ["c" if name in ("color", "size") else "q" for name in frame]
    bounds = {"label_lower_bound": target, "label_upper_bound": target} if objective == "survival:aft" else {}
    dataset = xgboost.DMatrix(frame, target, feature_types=types, enable_categorical=True, **bounds)
    parameters = {"objective": objective, "nthread": 1} | XGBOOST_OBJECTIVES.get(objective, {}) | parameters
    return xgboost.train(parameters, dataset, round_count)


def train_lightgbm(frame, signal, objective="binary", categorical=("color", "size"), init_model=None, **parameters):
    group = [len(frame)] if "rank" in objective else None
    dataset = lightgbm.Dataset(frame, create_target(signal, objective), group=group, categorical_feature=[*categorical])
    defaults = {"objective": objective, "num_threads": 1, "verbose": -1, "min_data_in_leaf": 2, "min_data_per_group": 2}
    defaults |= {"cat_smooth": 1} | LIGHTGBM_OBJECTIVES.get(objective, {})
    return lightgbm.train(defaults | parameters, dataset, 3, init_model=init_model)


def save_model(booster, directory):
    booster.save_model(path := directory / ("model.txt" if isinstance(booster, lightgbm.Booster) else "model.json"))
    return path


def find_file_thresholds(path):
    """Return the thresholds of each numerical feature, as the file has them."""
    if path.suffix == ".json":
        booster = json.loads(path.read_text())["learner"]["gradient_booster"]
        trees = booster.get("gbtree", booster)["model"]["trees"]
        features, values = ([x for tree in trees for x in tree[key]] for key in ("split_indices", "split_conditions"))
        values = np.float32(values)
    else:
        lines = (re.findall(f"^{key}=(.*)", path.read_text(), re.MULTILINE) for key in ("split_feature", "threshold"))
        features, values = (" ".join(texts).split() for texts in lines)
    return {name: np.float64(values)[np.int64(features) == index] for index, name in enumerate(NUMERICAL_NAMES)}


def create_boundary_rows(frame, path, dtype):
    """Return the training rows, and copies with values at and around each threshold, missing and unseen."""
    generator = np.random.default_rng(0)
    rows = pd.concat([frame] * 4, ignore_index=True)
    for name, thresholds in find_file_thresholds(path).items():
        thresholds = thresholds[abs(thresholds) < 1e38]
        floats = np.float32(thresholds)
        neighbors = np.float64([np.nextafter(floats, -np.inf), floats, np.nextafter(floats, np.inf)])
        values = np.concatenate([thresholds, *neighbors, neighbors[:2].mean(axis=0), [0, -0.0, 1e-36, -1e-36, 1e30]])
        values = np.concatenate([values, np.nextafter(values, -np.inf), np.nextafter(values, np.inf)])
        rows.loc[len(frame) :, name] = generator.choice(values, 3 * len(frame))
    rows = rows.astype(dict.fromkeys(NUMERICAL_NAMES, dtype))
    is_unseen = generator.random(len(rows)) < 0.1
    if rows["color"].dtype == "category":
        rows["color"] = rows["color"].cat.add_categories("unseen").mask(is_unseen, "unseen")
    else:
        rows["color"] = rows["color"].mask(is_unseen, generator.choice([-2, len(COLORS), 5000], len(rows)))
    return rows.mask(generator.random(rows.shape) < 0.05)


def predict_in_library(booster, rows):
    if isinstance(booster, lightgbm.Booster):
        return booster.predict(rows)
    # XGBoost rejects an unseen name, so it gets codes, of which that name's is beyond those of training.
    codes = {name: rows[name].cat.codes.replace(-1, np.nan) for name in rows.select_dtypes("category")}
    return booster.inplace_predict(rows.assign(**codes).to_numpy(np.float64))


def assert_same_predictions(connection, path, rows, expected, arguments=""):
    connection.execute(f"CREATE OR REPLACE TABLE m AS FROM import_model('{path}'{arguments})")
    connection.register("frame", rows.astype(dict.fromkeys(rows.select_dtypes("category"), object)))
    connection.execute("CREATE OR REPLACE TABLE t AS FROM frame")
    classes = fetch_info(connection)["classes"]
    function, label = ("predict_proba", f", '{classes[-1]}'") if classes else ("predict", "")
    expression = fetch_value(connection, f"SELECT tree_sql('m'{label})")
    actual, exported = np.array(fetch_rows(connection, f"SELECT {function}('m', t{label}), {expression} FROM t")).T
    np.testing.assert_allclose(actual, expected.reshape(len(rows), -1)[:, -1], rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(exported, actual, rtol=1e-12)


def assert_agrees_with_library(connection, directory, booster, frame, dtype=np.float64, arguments=""):
    rows = create_boundary_rows(frame, path := save_model(booster, directory), dtype)
    assert_same_predictions(connection, path, rows, predict_in_library(booster, rows), arguments)
