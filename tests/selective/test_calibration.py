"""Seeded simulations of coverage and of the distribution of null p-values."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, kstest

import dask_distinf as di
from support.calibration import assert_error_rate
from support.selective_simulation import OPTIONS, RULES, simulate_linear
from tests.selective.cases import make_regression


def assert_uniform(p_values):
    assert kstest(p_values, "uniform").pvalue > 1e-3


def assert_calibrated(table):
    assert_error_rate(table["is_missed"], 0.1)
    assert binomtest((table["unbiased_estimate"] > table["truth"]).sum(), len(table)).pvalue > 1e-3
    assert_uniform(table.loc[table["is_null"], "p_value"])


@pytest.mark.parametrize("option", ["default", "selected"])
@pytest.mark.parametrize("rule", RULES)
def test_rule_is_calibrated(rule, option):
    assert_calibrated(simulate_linear(RULES[rule], 105, **OPTIONS[option]))


@pytest.mark.parametrize("option", [name for name in OPTIONS if name not in ("default", "selected")])
def test_option_is_calibrated(option):
    assert_calibrated(simulate_linear(RULES["lasso"], 105, **OPTIONS[option]))


def test_naive_p_values_are_not_uniform():
    table = simulate_linear(RULES["lasso"], 70, sigma=1)
    assert kstest(table.loc[table["is_null"], "naive_p_value"], "uniform").pvalue < 1e-6


@pytest.mark.parametrize("rule", [partial(di.SelectiveLasso, alpha=0.22), partial(di.SelectiveScreening, k=4)])
def test_truncated_t_is_calibrated_on_few_rows(rule):
    assert_calibrated(simulate_linear(rule, 95, n=14, p=6, z_scores=(9, -9), pivot="t"))


@pytest.mark.parametrize(("rule", "fit_count"), [(di.SelectiveLasso, 140), (partial(di.SelectiveScreening, k=6), 50)])
def test_debiased_intervals_cover_with_more_columns_than_rows(rule, fit_count):
    table = simulate_linear(rule, fit_count, n=80, p=120, z_scores=(7, -6), estimand="debiased")
    assert_error_rate(table["is_missed"], 0.1)


def test_carving_is_shorter_than_splitting_and_bounded():
    conditional, carved, split = (
        simulate_linear(RULES["lasso"], 50, **OPTIONS[name])["length"] for name in ("selected", "carve", "split")
    )
    assert (carved < split * (1 + 1e-6)).all()
    assert carved.mean() < 0.8 * split.mean()
    assert carved.max() < conditional.max() / 5


def test_default_covers_where_constant_noise_does_not(rng):
    errors = {"auto": [], "constant": []}
    for _ in range(330):
        X = rng.normal(size=(300, 3))
        y = 0.4 * X[:, 0] + rng.normal(size=300) * np.abs(X[:, 0])
        for noise, misses in errors.items():
            fit = di.SelectiveLasso(noise=noise, confidence_level=0.9).fit(X, y)
            if fit.coef_[0]:
                misses.append(not fit.table_.lower[0] < 0.4 < fit.table_.upper[0])
    assert_error_rate(errors["auto"], 0.1)
    assert np.mean(errors["constant"]) > 0.2


@pytest.mark.parametrize("estimand", ["auto", "selected"])
@pytest.mark.parametrize("size", [1, 2, 5, 30])
def test_rare_levels_keep_size(rng, size, estimand):
    levels = pd.Categorical([f"rare{j}" for j in range(30) for _ in range(size)] + ["common"] * 1000)
    estimator = di.SelectiveLasso(alpha=0.8 / np.sqrt(len(levels)), estimand=estimand)
    frames = (pd.DataFrame({"g": levels, "y": rng.normal(size=len(levels))}) for _ in range(30))
    log_p_values = np.concatenate([estimator.fit(frame, "y").table_.log_p_value for frame in frames])
    assert_error_rate(log_p_values < np.log(0.1), 0.1, min_rate=0.1 if size == 30 else 0.02)


def test_intervals_cover_with_few_residual_degrees_of_freedom():
    assert_calibrated(simulate_linear(partial(di.SelectiveScreening, k=2), 400, n=8, p=3, z_scores=(9,)))


@pytest.mark.parametrize("estimand", ["auto", "selected"])
@pytest.mark.parametrize("rule", [di.SelectiveScreening(k=2), di.SelectiveStepwise(steps=2), di.SelectiveLars(steps=2)])
def test_ties_in_discrete_data_keep_size_and_finite_intervals(rng, rule, estimand):
    X = np.indices([2] * 6).reshape(6, -1).T
    table = pd.concat(rule.set_params(estimand=estimand).fit(X, rng.integers(2, size=64)).summary() for _ in range(150))
    assert_error_rate(table["p_value"] < 0.1, 0.1, min_rate=0.04)
    assert table["p_value"].min() > 1e-4
    assert ((table["ci_upper"] - table["ci_lower"]) / table["std_error"]).max() < 40


def test_debiased_intervals_cover_when_large_effect_is_missed(rng):
    beta = np.r_[2, -2, 2, -2, 2, np.zeros(45)]
    estimator = di.SelectiveLasso(alpha=0.9, sigma=1, estimand="debiased", confidence_level=0.9)
    is_covered = []
    for X in rng.normal(size=(60, 25, 50)):
        fit = estimator.fit(X, X @ beta + rng.normal(size=25))
        if not fit.coef_[:5].all():
            truth = beta[fit.coef_ != 0]
            is_covered.extend((fit.table_.lower < truth) & (truth < fit.table_.upper))
    assert len(is_covered) > 100
    assert np.mean(is_covered) > 0.82  # The documented limit, below the nominal level.


def test_outlier_in_features_keeps_size(rng):
    def draw_p_values():
        X = rng.normal(size=(200, 10)) + 1e4 * np.eye(200, 10)
        return np.exp(di.SelectiveLasso(alpha=0.06).fit(X, rng.normal(size=200)).table_.log_p_value)

    assert_uniform(np.concatenate([draw_p_values() for _ in range(50)]))


def test_default_penalty_selects_strong_signals_and_little_noise(rng):
    frames = (make_regression(rng, 400, 40, [0.3, -0.3], correlation=0) for _ in range(50))
    selection_rates = np.mean([di.SelectiveLasso().fit(frame, "y").coef_ != 0 for frame in frames], axis=0)
    assert selection_rates[:2].min() > 0.95
    assert selection_rates[2:].sum() < 1


@pytest.mark.parametrize("rule", [partial(di.SelectiveLasso, alpha=0.15), partial(di.SelectiveScreening, k=2)])
def test_goodness_of_fit_is_uniform_when_nothing_is_missed(rng, rule):
    frames = (make_regression(rng, 100, 10, [2]) for _ in range(100))
    assert_uniform([rule(sigma=1, goodness_of_fit=True).fit(frame, "y").goodness_of_fit_.pvalue for frame in frames])


def test_goodness_of_fit_names_missed_feature(rng):
    fit = di.SelectiveScreening(k=1, goodness_of_fit=True).fit(make_regression(rng, 500, 6, [2, 0, -0.4]), "y")
    assert fit.goodness_of_fit_.name == "x2"
    assert fit.goodness_of_fit_.pvalue < 1e-6
    assert "miss something, most likely x2" in " ".join(fit.describe().findings)


@pytest.mark.parametrize(
    "estimator",
    [
        di.SelectiveStepwise(steps=2, groups=True),
        di.SelectiveStepwise(steps=2, groups=True, estimand="selected"),
        di.SelectiveLasso(alpha=0.09),
    ],
)
def test_joint_p_value_of_selected_column_is_uniform(rng, estimator):
    frame = pd.DataFrame({name: pd.Categorical(rng.choice(count, 400)) for count, name in enumerate("abcde", 3)})
    assert_uniform([test.pvalue for _ in range(60) for test in estimator.fit(frame, rng.normal(size=400)).group_tests_])
