"""Against the figures of R's selectiveInference, selectinf and si4pipeline; see data/README.md."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.stats import t
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet, Lars

import dask_distinf as di
from dask_distinf.numerics.pivots import EqualTailed, apply_pivot
from dask_distinf.numerics.regions import intersect_regions, solve_linear_inequalities
from dask_distinf.selective import SelectiveLars
from dask_distinf.selective.rules.criteria import Criterion
from dask_distinf.selective.rules.forward import Lars as LarsRule, Stepwise
from dask_distinf.selective.rules.lasso import Lasso
from dask_distinf.selective.rules.line import Projection
from dask_distinf.selective.rules.screening import Screening
from support.layouts import split_sorted
from tests.selective.cases import make_line, make_problem, make_regression

DATA = Path(__file__).parent / "data"
CASES = json.loads((DATA / "figures.json").read_text())


def list_runs(*prefixes):
    return [(case, run) for case in CASES for run in CASES[case]["runs"] if run.startswith(prefixes)]


@cache
def load_frame(case):
    diabetes = case == "diabetes"
    values = np.column_stack(load_diabetes(return_X_y=True)) if diabetes else np.load(DATA / "inputs.npz")[case] / 1e5
    return pd.DataFrame(values, columns=[*map(str, range(values.shape[1] - 1)), "y"])


def load_figures(case, run):
    return {
        k: v if k in ("truncation_set", "searched") else np.array(v, float) for k, v in CASES[case]["runs"][run].items()
    }


def make_estimator(case, run, **overrides):
    options = {"sigma": CASES[case]["sigma"], "fit_intercept": CASES[case]["intercept"], "standardize": False}
    options |= {"confidence_level": 0.9, "condition": "model" if "union" in run else "signs"} | overrides
    if run.startswith("screening"):
        return di.SelectiveScreening(k=3, **options)
    if run.startswith("stepwise"):
        return di.SelectiveStepwise(steps=3, **options)
    if run.startswith(("lasso_full", "rosi")):
        options |= {"estimand": "full", "condition": "feature" if "rosi" in run else "signs"}
    return di.SelectiveLasso(alpha=float(run.split("lam")[1]) / len(load_frame(case)), **options)


def assert_agrees(table, reference):
    names = [str(int(j)) for j in reference["selected"]]
    sd = reference["sd"]
    assert set(table.index) == set(names)
    table = table.loc[names]
    is_reliable = reference.get("ci_independent_of_window", np.ones(len(sd))) == 1
    np.testing.assert_allclose((table["estimate"] - reference["estimate"]) / sd, 0, atol=1e-6)
    np.testing.assert_allclose(table["std_error"], sd, rtol=1e-6)
    if "ci_lo" in reference:
        np.testing.assert_allclose(table["p_value"], reference["p_two_sided"], rtol=1e-4, atol=1e-300)
        np.testing.assert_allclose(((table["ci_lower"] - reference["ci_lo"]) / sd)[is_reliable], 0, atol=1e-5)
        np.testing.assert_allclose(((table["ci_upper"] - reference["ci_hi"]) / sd)[is_reliable], 0, atol=1e-5)


@pytest.mark.parametrize(
    ("case", "run"), list_runs("lasso_partial", "lasso_full", "lasso_union", "screening", "stepwise")
)
def test_summaries_agree_in_memory_and_partitioned(case, run):
    reference = load_figures(case, run)
    for rows in (load_frame(case), split_sorted(load_frame(case), "y")):
        fit = make_estimator(case, run).fit(rows, "y")
        assert_agrees(fit.summary(), reference)
    if "lasso_coef" in reference:
        np.testing.assert_allclose(fit.coef_, reference["lasso_coef"], rtol=1e-6)
        assert fit.intercept_ == pytest.approx(reference["lasso_intercept"])


@pytest.mark.parametrize(("case", "run"), list_runs("lasso_umau"))
def test_umau_intervals_agree(case, run):
    reference = load_figures(case, run)
    table = make_estimator(case, run, pivot="umau").fit(load_frame(case), "y").summary()
    for actual, expected in [("ci_lower", "umau_lo"), ("ci_upper", "umau_hi")]:
        # selectinf solves its equations to about 1e-3, and an end that lies far out moves far with that.
        distance = ((table[actual] - table["estimate"]) / table["std_error"]).abs()
        assert np.nanmax((table[actual] - reference[expected]).abs() / table["std_error"] / distance**2) < 3e-3


def to_limits(region, estimate, sd):
    return estimate + sd * np.array(region)


def assert_same_points(actual, expected, estimate, sd):
    actual, expected = (np.clip((np.array(points, float) - estimate) / sd, -1e6, 1e6) for points in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("case", "run"), list_runs("lasso_partial", "lasso_union", "screening", "stepwise"))
def test_truncation_sets_agree(case, run):
    reference = load_figures(case, run)
    problem = make_problem(load_frame(case), CASES[case]["intercept"], standardize=False)
    rule = Screening(3) if "screening" in run else Stepwise(3, Criterion("aic"), stops_early=False)
    selection = (Lasso(float(run.split("lam")[1]) / problem.row_count) if "lasso" in run else rule).select(problem)
    for i, (j, estimate, sd) in enumerate(
        zip(reference["selected"], reference["estimate"], reference["sd"], strict=True)
    ):
        line, _ = make_line(problem, selection.active, int(j), CASES[case]["sigma"])
        if "union" in run:
            searched, expected = (
                (np.array(reference[key][i], float) - estimate) / sd for key in ("searched", "truncation_set")
            )
            window = max(searched[0, 0], -1500), min(searched[0, 1], 1500)
            assert_same_points(
                selection.find_model_region(line, window), intersect_regions(expected.tolist(), [window]), 0, 1
            )
        else:
            actual = to_limits(selection.find_sign_region(line, (-1e7, 1e7)), estimate, sd)
            assert_same_points(actual, [[reference["trunc_lo"][i], reference["trunc_hi"][i]]], estimate, sd)


@pytest.mark.parametrize(("case", "run"), list_runs("rosi"))
def test_feature_conditioning_excludes_same_interval(case, run):
    reference = load_figures(case, run)
    problem = make_problem(load_frame(case), CASES[case]["intercept"], standardize=False)
    assert_agrees(make_estimator(case, run).fit(load_frame(case), "y").summary(), reference)
    selection = Lasso(float(run.split("lam")[1]) / problem.row_count).select(problem)
    for i, j in enumerate(selection.active):
        line, _ = make_line(problem, np.arange(problem.feature_count), j, CASES[case]["sigma"])
        (_, low), (high, _) = selection.find_inclusion_region(line, (-500, 500), np.array([j]))
        expected = (
            np.array([reference["excluded_lo"][i], reference["excluded_hi"][i]]) - reference["estimate"][i]
        ) / reference["sd"][i]
        np.testing.assert_allclose([low, high], expected, atol=3e-3)


def find_extra_region_of_r(run, line, order, sigma):
    """R also fixes, for least angles, the sign of every left-out feature's residual score at every step but the
    first; and with its AIC stop, whether each step lowered AIC."""
    rows = [[1.0, 0.0]]
    for step, j in enumerate(order):
        fit = Projection(line.problem.gram, np.sort(np.array(order[:step], dtype=int)))
        scores = fit.compute_residual_scores(line.scores)
        if run.startswith("lar") and step:
            rows += list((scores * np.sign(scores[:, :1]))[fit.is_independent])
        if run.endswith("aic"):
            excess = np.sign(scores[j, 0]) * scores[j] / np.sqrt(fit.residual_squares[j]) - [np.sqrt(2) * sigma, 0]
            rows.append(excess * np.sign(excess[0]))
    return solve_linear_inequalities(np.array(rows))


@pytest.mark.parametrize(("case", "run"), list_runs("fs_", "lar_"))
def test_stepwise_and_lars_limits_agree_with_r(case, run):
    reference = load_figures(case, run)
    sigma = CASES[case]["sigma"]
    problem = make_problem(load_frame(case), CASES[case]["intercept"])
    order = reference["path"].astype(int).tolist()
    problem = replace(
        problem, penalty_scales=np.ones(problem.feature_count)
    )  # R scales columns to unit norm, even if it does not center.
    for i, (j, estimate, sd) in enumerate(zip(order, reference["estimate"], reference["sd"], strict=False)):
        size = i + 1 if run.endswith("active") else len(reference["selected"])
        steps = min(size + 2, int(reference["k"])) if run.endswith("aic") else size
        selection = (
            LarsRule(steps) if run.startswith("lar") else Stepwise(steps, Criterion("aic"), stops_early=False)
        ).select(problem)
        assert [added for added, _ in selection.path] == order[:steps]
        line, z = make_line(problem, np.sort(order[:size]), j, sigma)
        assert z == pytest.approx(estimate / sd, abs=1e-6)
        extra_region = find_extra_region_of_r(run, line, order[:steps], sigma)
        if not run.endswith("active"):
            extra_region = intersect_regions(extra_region, [(-z, np.inf) if z > 0 else (-np.inf, -z)])

        def find_region(window, selection=selection, line=line, extra_region=extra_region):
            return intersect_regions(selection.find_sign_region(line, window), extra_region)

        actual = to_limits(find_region((-1e7, 1e7)), estimate, sd)
        assert_same_points(actual, [[reference["trunc_lo"][i], reference["trunc_hi"][i]]], estimate, sd)
        result = apply_pivot(find_region, -z, EqualTailed(0.9))
        assert_same_points(
            to_limits(result[1:3], estimate, sd), [reference["ci_lo"][i], reference["ci_hi"][i]], estimate, 10 * sd
        )


def test_default_sigma_is_from_full_fit():
    fit = di.SelectiveLasso().fit(load_frame("diabetes"), "y")
    assert fit.sigma_ == pytest.approx(CASES["diabetes"]["sigma"])


@pytest.mark.parametrize("estimand", ["selected", "full"])
@pytest.mark.parametrize("intercept", [True, False])
def test_hc1_errors_equal_statsmodels(rng, estimand, intercept):
    data = make_regression(rng, 400, 8, [0.5, -0.4], is_heteroskedastic=True).assign(g=rng.choice(list("ab"), 400))
    data["y"] += 2 * (data["g"] == "b")
    fit = di.SelectiveLasso(noise="hc1", estimand=estimand, fit_intercept=intercept).fit(split_sorted(data, "g"), "y")
    X = pd.get_dummies(data.drop(columns="y"), prefix_sep="=", drop_first=True, dtype=float)
    X = X[fit.selected_] if estimand == "selected" else X
    reference = sm.OLS(data["y"], sm.add_constant(X) if intercept else X).fit(cov_type="HC1")
    assert "g=b" in fit.selected_
    np.testing.assert_allclose(fit.summary()["estimate"], reference.params[fit.selected_])
    np.testing.assert_allclose(fit.summary()["std_error"], reference.bse[fit.selected_])
    np.testing.assert_allclose(
        fit.summary()["naive_p_value"], 2 * t.sf(reference.tvalues[fit.selected_].abs(), reference.df_resid), atol=1e-12
    )


def test_unpenalized_fit_gives_t_and_f_tests(rng):
    data = make_regression(rng, 18, 2, [1]).assign(g=list("abc") * 6)
    fit = di.SelectiveLasso(alpha=0, noise="constant").fit(split_sorted(data, "g"), "y")
    reference = sm.OLS(
        data["y"], sm.add_constant(pd.get_dummies(data.drop(columns="y"), drop_first=True, dtype=float))
    ).fit()
    for prefix in "", "naive_":
        actual = fit.summary()[[prefix + name for name in ("p_value", "ci_lower", "ci_upper")]][:2]
        np.testing.assert_allclose(actual, np.column_stack([reference.pvalues, reference.conf_int()])[1:3], rtol=1e-3)
    assert fit.group_summary().loc["g", "p_value"] == pytest.approx(reference.f_test("g_b, g_c").pvalue, rel=1e-3)
    np.testing.assert_allclose([fit.estimates_[:2], fit.std_errors_[:2]], [reference.params[1:3], reference.bse[1:3]])


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("positive", [True, False])
def test_elastic_net_equals_scikit_learn(rng, standardize, positive):
    data = make_regression(rng, 80, 10, [1, -1, 0.5])
    X = data.drop(columns="y") * np.arange(1, 11) + 5
    y = data["y"]
    scale = X.std(ddof=0).to_numpy() if standardize else 1
    reference = ElasticNet(alpha=0.1, l1_ratio=0.6, positive=positive, tol=1e-13).fit(X / scale, y)
    fit = di.SelectiveLasso(alpha=0.1, l1_ratio=0.6, positive=positive, standardize=standardize).fit(X, y)
    np.testing.assert_allclose(fit.coef_, reference.coef_ / scale, atol=1e-9)
    np.testing.assert_allclose(fit.predict(X), reference.predict(X / scale), atol=1e-8)


def test_lars_equals_scikit_learn():
    X, y = load_diabetes(return_X_y=True)
    np.testing.assert_allclose(
        SelectiveLars(steps=6).fit(X, y).coef_, Lars(n_nonzero_coefs=6).fit(X, y).coef_, atol=1e-7
    )
