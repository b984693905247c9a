"""The default estimand, conditioning and penalty."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

import dask_distinf as di
from support.calibration import assert_error_rate
from support.selective_simulation import add_truth, simulate_linear
from tests.selective.cases import make_regression

ESTIMATORS = {
    "lasso": di.SelectiveLasso(),
    "selected model": di.SelectiveLasso(estimand="selected", noise="constant"),
    "clustered": di.SelectiveLasso(cluster="id"),
    "logistic": di.SelectiveLasso(family="binomial"),
    "randomized": di.SelectiveLasso(holdout=0.2, holdout_method="randomize"),
    "square root": di.SelectiveSqrtLasso(),
    "cross-validated": di.SelectiveLassoCV(cv=3, row_key="id"),
    "screening": di.SelectiveScreening(k=3),
    "stepwise": di.SelectiveStepwise(),
    "least angles": di.SelectiveLars(steps=3),
    "subset": di.SelectiveSubset(),
}


def get_length_ratios(table):
    return (table["ci_upper"] - table["ci_lower"]) / (table["naive_ci_upper"] - table["naive_ci_lower"])


@pytest.mark.parametrize("name", ESTIMATORS)
@settings(max_examples=4)
@given(seed=st.integers(0, 10**6), partition_count=st.integers(1, 4))
def test_column_order_level_names_and_partitioning_change_nothing(name, seed, partition_count):
    estimator = ESTIMATORS[name]
    rng = np.random.default_rng(seed)
    levels = rng.choice(4, 400, p=[0.4, 0.3, 0.2, 0.1])
    flags = rng.integers(2, size=400)
    frame = make_regression(rng, 400, 4, [0.5, -0.15], is_heteroskedastic=True)
    frame["y"] += 0.5 * rng.normal(size=4)[levels] + 0.3 * flags
    if name == "logistic":
        frame["y"] = frame["y"] > 0
    if estimator.cluster or estimator.row_key:
        frame["id"] = np.arange(400) // 5
    names = np.array(list("abcd"))
    new_names = rng.permutation(list("wxyz"))
    original = frame.assign(shop=names[levels], flag=np.array(["no", "yes"])[flags])
    renamed = frame.assign(shop=new_names[levels], flag=np.array(["on", "off"])[flags])
    renamed = renamed[rng.permutation(renamed.columns)]
    original_names = {f"shop={new}": f"shop={old}" for new, old in zip(new_names, names, strict=True)}

    def get_results(training_rows, rows):
        fit = estimator.fit(training_rows, "y")
        p_values = fit.summary()["p_value"].rename({**original_names, "flag=on": "flag=yes"}).to_dict()
        return p_values | {test.name: test.pvalue for test in fit.group_tests_}, fit.predict(rows)

    expected_p_values, expected_predictions = get_results(original, original)
    partitioned = dd.from_pandas(renamed.sort_values("y", ignore_index=True), npartitions=partition_count)
    p_values, predictions = get_results(partitioned, renamed)
    assert p_values == pytest.approx(expected_p_values, rel=1e-2 if name == "logistic" else 1e-4, abs=1e-9)
    assert_allclose(predictions, expected_predictions, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "row_count", "expected"),
    [
        ({}, 22, ("full", "feature")),
        ({}, 21, ("selected", "hybrid")),
        ({"condition": "feature"}, 21, ("full", "feature")),
        ({"condition": "model"}, 99, ("selected", "model")),
        ({"condition": "signs"}, 99, ("selected", "signs")),
        ({"estimand": "full"}, 99, ("full", "model")),
        ({"estimand": "debiased"}, 99, ("debiased", "model")),
        ({"holdout": 0.2}, 99, ("selected", "model")),
        ({"goodness_of_fit": True}, 99, ("selected", "model")),
        ({"pivot": "t", "alpha": 0.3}, 99, ("selected", "model")),
    ],
)
def test_auto_resolves_estimand_and_condition(rng, options, row_count, expected):
    fit = di.SelectiveLasso(**options).fit(make_regression(rng, row_count, 10, [2]), "y")
    assert (fit.estimand_, fit.condition_) == expected


def test_each_level_is_compared_with_other_rows_in_full_model(rng):
    frame = make_regression(rng, 500, 3, [0.5]).assign(g=rng.choice(list("abcd"), 500, p=[0.1, 0.2, 0.3, 0.4]))
    frame["y"] += frame["g"] == "a"
    fit = di.SelectiveLasso(noise="hc1").fit(frame, "y")
    reference = sm.OLS(frame["y"], pd.get_dummies(frame.drop(columns="y"), dtype=float)).fit(cov_type="HC1")
    fractions = frame["g"].value_counts(normalize=True).sort_index().to_numpy()
    expected = reference.t_test(np.pad((np.eye(4) - fractions) / (1 - fractions[:, None]), [(0, 0), (3, 0)]))
    actual = fit.summary().loc[["g=a", "g=b", "g=c", "g=d"]]
    assert_allclose(actual[["estimate", "std_error"]], np.column_stack([expected.effect, expected.sd]))
    wald = reference.wald_test("g_a = g_b, g_a = g_c, g_a = g_d", scalar=True)
    assert_allclose(fit.group_summary().loc["g", ["statistic", "df"]], [wald.statistic, 3])
    assert fit.communication_.rounds == 2


@pytest.mark.parametrize("estimator", [di.SelectiveLasso(), di.SelectiveStepwise(steps=1)])
def test_first_level_in_sort_order_is_selectable(rng, estimator):
    shops = rng.integers(20, size=3000)
    frame = pd.DataFrame({"shop": [f"s{shop:02}" for shop in shops], "y": (shops == 0) + rng.normal(size=3000)})
    assert estimator.fit(frame, "y").summary().loc["shop=s00", "p_value"] < 1e-10


def test_levels_of_marginal_column_are_covered(rng):
    levels = rng.choice(5, 400, p=[0.35, 0.3, 0.2, 0.1, 0.05])
    fractions = np.bincount(levels) / 400
    effects = np.array([0, 0.25, 0, 0, 0])
    truth = (effects - fractions @ effects) / (1 - fractions)
    frame = pd.DataFrame({"g": pd.Categorical(levels), "x": rng.normal(size=400) + levels / 4})
    errors = []
    for draw in range(520):
        y = effects[levels] + 0.3 * frame["x"] + rng.normal(size=400) * (0.7 + levels / 4)
        fit = di.SelectiveLasso(confidence_level=0.9).fit(frame, y)
        if "g=0" in fit.selected_:  # One level per fit keeps the draws independent.
            errors.append(add_truth(fit.summary()[:5], truth)["is_missed"].iloc[draw % 5])
    assert_error_rate(errors, 0.1, min_rate=0.08)


def test_intervals_are_short_with_correlated_features(rng):
    beta = np.r_[0.3, 0.3, np.full(10, 0.02)]
    fits = (di.SelectiveLasso().fit(make_regression(rng, 2000, 12, beta, 0.5), "y") for _ in range(40))
    assert get_length_ratios(pd.concat(fit.summary() for fit in fits)).max() < 3


@pytest.mark.parametrize("rule", [di.SelectiveLasso, di.SelectiveScreening])
def test_hybrid_intervals_are_bounded_and_cover(rule):
    table = simulate_linear(rule, 120 if rule is di.SelectiveLasso else 35, n=80, p=120, z_scores=(6, -5, 4, 4, 3))
    assert_error_rate(table["is_missed"], 0.1, min_rate=0.05)
    assert get_length_ratios(table).max() < 3
    assert ((table["p_value"] < 0.1) == ((table["ci_lower"] > 0) | (table["ci_upper"] < 0))).all()


@pytest.mark.parametrize(("row_count", "feature_count"), [(400, 10), (100, 60)])
def test_forced_treatment_keeps_size_under_confounding(rng, row_count, feature_count):
    estimator = di.SelectiveLasso(penalty_weights={"x0": 0}, noise="constant")
    rejections = []
    for _ in range(300):
        X = rng.normal(size=(row_count, feature_count))
        X[:, 0] = X[:, 1] + X[:, 2] + 0.5 * X[:, 0]
        y = 3 * (X[:, 1] + X[:, 2]) / np.sqrt(row_count) + rng.normal(size=row_count)
        rejections.append(estimator.fit(X, y).table_.log_p_value[0] < np.log(0.1))
    assert_error_rate(rejections, 0.1, min_rate=0.05)


@pytest.mark.parametrize("estimator", [di.SelectiveLasso, di.SelectiveSqrtLasso])
@pytest.mark.parametrize("options", [{}, {"estimand": "selected"}])
def test_default_penalty_allows_for_clusters(rng, estimator, options):
    days = np.arange(200).repeat(50)
    frame = pd.DataFrame(rng.normal(size=(200, 20))[days]).add_prefix("x").assign(day=days)
    frame["y"] = 0.5 * frame["x0"] + rng.normal(size=200)[days] + rng.normal(size=len(days))
    assert len(estimator(**options).fit(frame.drop(columns="day"), "y").selected_) > 10
    selected = estimator(cluster="day", **options).fit(frame, "y").selected_
    assert selected[0] == "x0"
    assert len(selected) <= 3


def test_default_penalty_allows_for_uneven_variance(rng):
    scale = np.where(np.arange(4000) < 200, 10, 1)
    X = rng.normal(size=(4000, 40)) * scale[:, None]
    y = rng.normal(size=4000) * scale
    assert len(di.SelectiveLasso(noise="constant").fit(X, y).selected_) > 10
    fit = di.SelectiveLasso().fit(X, y)
    assert len(fit.selected_) <= 2
    assert fit.communication_.rounds == 2


def test_averaged_leverage_gives_errors_between_hc2_and_glm(rng):
    frame = make_regression(rng, 1000, 60, [0.5, -0.5], is_heteroskedastic=True)
    frame.loc[:4, "x0"] *= 10
    fit = di.SelectiveLasso().fit(frame, "y")
    hc2 = sm.OLS(frame["y"], sm.add_constant(frame.drop(columns="y"))).fit(cov_type="HC2").bse[fit.selected_]
    assert (fit.std_errors_ > 0.99 * hc2).all()
    assert (fit.std_errors_ < di.GLM().fit(frame, "y").summary()["std_error"][fit.selected_]).all()
    assert fit.communication_.rounds == 2


def test_default_stepwise_stops_with_more_columns_than_rows(rng):
    X = rng.normal(size=(200, 600))
    fit = di.SelectiveStepwise().fit(X, X[:, :5].sum(axis=1) + rng.normal(size=200))
    assert fit.criterion_ == "ebic"
    assert fit.selected_ == ["x0", "x1", "x2", "x3", "x4"]


def test_unit_effects_clustered_by_unit_get_no_p_value(rng):
    units = np.arange(30).repeat(8)
    frame = pd.DataFrame({"id": units, "unit": units.astype(str), "x": rng.normal(size=240)})
    frame["y"] = frame["x"] + 2 * rng.normal(size=30)[units] + rng.normal(size=240)
    fit = di.SelectiveLasso(cluster="id").fit(frame, "y")
    assert fit.summary()["p_value"].dropna().index.tolist() == ["x"]
    assert fit.group_summary()["p_value"].isna().tolist() == [True]
    assert "no p-value" in " ".join(fit.describe().findings)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("noise", ["robust", "hc1"])
@pytest.mark.parametrize("cluster", [None, "id"])
def test_unpenalized_lasso_equals_glm(rng, family, noise, cluster):
    ids = np.arange(12).repeat(50)
    frame = pd.DataFrame({"x": rng.normal(size=12)[ids] + rng.normal(size=600), "flag": rng.random(600) < 0.2})
    eta = 0.3 * frame["x"] + 0.5 * rng.normal(size=12)[ids]
    frame["y"] = eta + rng.normal(size=600) if family == "gaussian" else rng.binomial(1, expit(eta))
    frame = frame.assign(id=ids) if cluster else frame
    options = {"family": family, "noise": noise, "cluster": cluster}
    expected = di.GLM(**options).fit(frame, "y").summary()[1:]
    actual = di.SelectiveLasso(alpha=0, **options).fit(frame, "y").summary()
    tolerance = 1e-8 if family == "gaussian" else 2e-3
    assert_allclose(actual[["estimate", "std_error"]], expected[["estimate", "std_error"]], rtol=tolerance)
    assert_allclose(actual["naive_ci_upper"], expected["ci_upper"], rtol=tolerance)
    if family == "gaussian":
        assert_allclose(actual["p_value"], expected["p_value"], rtol=1e-6)
