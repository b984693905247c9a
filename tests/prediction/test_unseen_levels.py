"""An unseen level predicts as the average level, and `predict` reports unseen levels and null predictions."""

import warnings
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dask_distinf as di
from dask_distinf.jobs import Job, run_job
from dask_distinf.prediction.counts import PredictionCounts
from support.layouts import split_evenly

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "results" / "saved" / "v1"
ESTIMATORS = [
    (di.GLM(), "y"),
    (di.GLM(family="binomial"), "label"),
    (di.GLM(family="poisson"), "count"),
    (di.GLM(method="average"), "y"),
    (di.GLM(method="one_step"), "y"),
    (di.QuantileRegression(quantile=[0.25, 0.75]), "y"),
    (di.QuantileRegression(method="average"), "y"),
    (di.SelectiveLasso(), "y"),
    (di.SelectiveLasso(family="binomial"), "label"),
    (di.SelectiveStepwise(), "y"),
    (di.DebiasedLasso(), "y"),
    (di.DebiasedLasso(coefficients=["x"]), "y"),
    (di.DebiasedLasso(method="average"), "y"),
    (di.SimultaneousIntervals(), "y"),
    (di.LinearDiscriminant(), "count"),
    (di.LinearDiscriminant(method="one_shot"), "label"),
    (di.LinearDiscriminant(method="two_round"), "label"),
    (di.SparseLinearDiscriminant(), "label"),
    (di.SparseLinearDiscriminant(method="average"), "label"),
]


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    shop_index = rng.choice(3, size=1500, p=[0.2, 0.5, 0.3])
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=1500),
            "shop": np.array(["a", "b", "c"])[shop_index],
            "size": rng.choice(["large", "small"], 1500, p=[0.3, 0.7]),
        }
    )
    y = frame.x + shop_index + (frame["size"] == "small") + rng.normal(size=1500)
    return frame.assign(y=y, label=y > 2, count=np.digitize(y, [1, 3]))


@pytest.fixture(scope="module")
def fit(rows):
    return di.GLM().fit(rows[["x", "shop", "size"]], rows.y)


@pytest.fixture
def new_rows():
    return pd.DataFrame(
        {"x": [0, 0, 0, np.nan, 0], "shop": ["a", "new", "new", "b", None], "size": ["small", "small", *["new"] * 3]}
    )


def compute_scores(fit, X):
    with warnings.catch_warnings(action="ignore", category=di.UnseenLevelsWarning):
        return fit.rule_.apply(X, "score")


@pytest.mark.parametrize(("estimator", "target"), ESTIMATORS, ids=str)
def test_unseen_level_has_the_mean_score_of_the_fitted_rows(estimator, target, rows, tmp_path):
    X = rows[["x", "shop", "size"]]
    estimator.fit(split_evenly(rows[[*X, target]], 2), target).save(tmp_path / "fit.json")
    fit = di.load(tmp_path / "fit.json")
    assert fit.count_predictions(X) == PredictionCounts(row_count=len(X))
    assert {"shop", "size"} <= set(fit.rule_.input_columns)
    for column in "shop", "size":
        actual = compute_scores(fit, X.assign(**{column: "unseen"})).mean(axis=0)
        assert_allclose(actual, compute_scores(fit, X).mean(axis=0), atol=1e-12)


def test_unseen_level_follows_the_weights(rows):
    frame = rows[["shop", "y"]].assign(weight=1 + 4 * (rows.shop == "c"))
    fit = di.GLM(weights="weight").fit(frame, "y")
    assert_allclose(compute_scores(fit, pd.DataFrame({"shop": ["new"]})), np.average(frame.y, weights=frame.weight))


def test_format_1_rule_counts_an_unseen_level_and_predicts_the_reference():
    fit = di.load(FORMAT_1_DIRECTORY / "labels" / "levels-integer.json")
    with pytest.warns(di.UnseenLevelsWarning, match="1 of 2 rows"):
        assert fit.predict(pd.DataFrame({"integer": [-1, 7]})).tolist() == [fit.intercept_] * 2


def test_predict_warns_with_counts_at_the_call_site(fit, new_rows):
    with warnings.catch_warnings(record=True, action="always") as records:
        fit.predict(new_rows)
    assert [(record.category, str(record.message), record.filename) for record in records] == [
        (
            di.UnseenLevelsWarning,
            "4 of 5 rows have a level that the fit did not see (3 in 'size', 2 in 'shop').",
            __file__,
        ),
        (di.MissingValuesWarning, "2 of 5 rows got a null prediction.", __file__),
    ]


@pytest.mark.filterwarnings("error")
def test_predict_is_silent_for_complete_rows_and_unused_categories(fit, rows):
    shop = pd.Categorical(rows.shop, categories=["new", "a", "b", "c"])
    assert_allclose(fit.predict(rows.assign(shop=shop)), fit.predict(rows))


def test_lazy_predict_warns_once_per_message_when_computed(fit, new_rows):
    with warnings.catch_warnings(record=True, action="default") as records:
        predictions = fit.predict(split_evenly(pd.concat([new_rows] * 4), 4))
        assert not records
        assert predictions.compute(scheduler="sync").isna().sum() == 8
    categories = [record.category for record in records]
    assert categories == [di.UnseenLevelsWarning, di.UnseenLevelsWarning, di.MissingValuesWarning]


@pytest.mark.parametrize("partition_count", [1, 3])
def test_count_predictions_totals_partitions(fit, new_rows, partition_count):
    counts = fit.count_predictions(split_evenly(new_rows, partition_count))
    assert counts == PredictionCounts(5, null_count=2, unseen_count=4, unseen_by_column={"shop": 2, "size": 3})
    assert str(counts) == (
        "Of 5 rows, 4 had a level that the fit did not see (3 in 'size', 2 in 'shop'), and 2 got a null prediction."
    )


def test_arrays_are_matched_by_position(rows):
    fit = di.GLM().fit(rows[["x", "count"]].astype({"count": "category"}), rows.y)
    X = np.array([[0.5, 0], [0.5, 2], [0.5, 7]])
    expected = compute_scores(fit, pd.DataFrame(X, columns=["x", "count"]))
    assert_allclose(compute_scores(fit, X), expected)
    assert fit.count_predictions(da.from_array(X, chunks=2)).unseen_count == 1


def test_grouped_result_counts_unseen_groups(rows, new_rows, tmp_path):
    rows.to_parquet(tmp_path / "rows.parquet")
    analysis = {"method": "glm", "target": "y", "features": ["x", "size"], "group_by": "shop"}
    run_job(Job(input=str(tmp_path / "rows.parquet"), output=str(tmp_path / "output"), analyses={"fit": analysis}))
    (path,) = (tmp_path / "output").rglob("fit.json")
    counts = di.load(path).count_predictions(new_rows)
    assert counts == PredictionCounts(5, null_count=4, unseen_count=3, unseen_by_column={"shop": 2, "size": 1})


@pytest.mark.parametrize("classes", [[1, 2**63 + 1], [-1, 10**30 + 1], [2**53, 2**53 + 1]])
def test_large_integer_classes_are_predicted_exactly(classes, rows):
    X = rows[["x"]]
    fit = di.LinearDiscriminant().fit(X, pd.Series([classes[label] for label in rows.label], dtype=object))
    expected = [classes[label] for label in di.LinearDiscriminant().fit(X, rows.label).predict(X).tolist()]
    assert fit.classes_.tolist() == classes
    assert fit.predict(X).tolist() == expected
    assert fit.predict(split_evenly(X, 2)).compute().tolist() == expected
