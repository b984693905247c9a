import itertools

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.datasets import load_diabetes

import dask_distinf as di
from dask_distinf.selective.alternatives.knockoffs import compute_q_values, draw_augmented_problem
from support.calibration import assert_error_rate
from support.means_data import make_vector_dataset

ALTERNATIVES = [di.CovarianceTest, di.Knockoffs, di.SimultaneousIntervals]


def make_design(n, p, correlation=0.5):
    covariance = correlation ** np.abs(np.subtract.outer(np.arange(p), np.arange(p)))
    return np.random.default_rng(1).standard_normal((n, p)) @ np.linalg.cholesky(covariance).T


def draw_heteroskedastic_noise(rng, X):
    noise = X[:, 0] ** 2 * rng.standard_normal(len(X))
    return noise / np.sqrt(3)


def compute_max_t_statistics(contrasts, noise, noise_stds):
    """Return the largest |t| of any row of `contrasts`, for each column of `noise`."""
    return np.abs(contrasts / np.linalg.norm(contrasts * noise_stds, axis=1, keepdims=True) @ noise).max(axis=0)


def get_submodel_contrasts(X, max_size):
    features = range(X.shape[1])
    models = [model for size in range(1, max_size + 1) for model in itertools.combinations(features, size)]
    return np.vstack([np.linalg.pinv(X[:, model]) for model in models])


def test_covariance_test_matches_r_on_diabetes_data():
    """The expected values are those of larInf in R's selectiveInference 1.2.5."""
    X, y = load_diabetes(return_X_y=True)
    table = di.CovarianceTest(steps=9, sigma=54.1542393280557).fit(X, y).summary()
    assert list(table.index) == [f"x{j}" for j in [2, 8, 3, 6, 1, 9, 4, 7, 5]]
    assert_allclose(table.knot[:3], [949.435260384038, 889.313785360488, 452.89570052673])
    expected = [3.523155e-09, 0, 0.003844111, 0.002473378, 0.007711029, 0.8554443, 0.03756724, 0.5438737, 0.8698936]
    assert_allclose(table.p_value, expected, rtol=1e-5, atol=1e-15)


@pytest.mark.parametrize(
    ("noise", "is_heteroskedastic", "min_rate"), [("constant", False, 0.1), ("auto", False, 0.1), ("auto", True, 0.05)]
)
def test_covariance_test_size_at_first_null_step(rng, noise, is_heteroskedastic, min_rate):
    """The heteroskedastic noise has heavy tails, which give the sandwich few df and make the test conservative."""
    X = make_design(400, 20)
    estimator = di.CovarianceTest(steps=2, significance=0.2, noise=noise)
    selections = []
    for _ in range(200):
        errors = draw_heteroskedastic_noise(rng, X) if is_heteroskedastic else rng.standard_normal(400)
        selections.append(estimator.fit(make_vector_dataset(X, y=2 * X[:, 4] + errors), "y").selected_)
    assert all("x[4]" in selected for selected in selections)
    assert_error_rate([len(selected) == 2 for selected in selections], 0.2, min_rate=min_rate)


def test_scheffe_multiplies_statsmodels_errors_by_f_quantile(rng):
    X = make_design(50, 4)
    y = X[:, 0] + rng.standard_normal(50)
    fit = di.SimultaneousIntervals(method="scheffe", noise="constant").fit(X, y)
    expected = sm.OLS(y, sm.add_constant(X)).fit()
    assert_allclose(fit.summary()[["estimate", "std_error"]], np.c_[expected.params, expected.bse][1:])
    assert fit.multiplier_ == pytest.approx(np.sqrt(4 * stats.f.ppf(0.95, 4, 45)))


def test_robust_errors_equal_those_of_glm_on_chosen_model(rng):
    X = make_design(200, 4)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=X[:, 1] + draw_heteroskedastic_noise(rng, X))
    actual = di.SimultaneousIntervals(model=["x0", "x2"]).fit(frame, "y").summary()
    expected = di.GLM().fit(frame[["x0", "x2", "y"]], "y").summary()[1:]
    assert_allclose(actual[["estimate", "std_error"]], expected[["estimate", "std_error"]])
    assert (actual.ci_upper > expected.ci_upper).all()


def test_scheffe_covers_all_contrasts(rng):
    X = make_design(30, 5)
    noise = rng.standard_normal((30, 40_000))
    noise -= noise.mean(axis=0)
    rss = np.linalg.lstsq(X - X.mean(axis=0), noise)[1]
    max_t = np.sqrt(((noise**2).sum(axis=0) - rss) / (rss / 24))
    fit = di.SimultaneousIntervals(method="scheffe", noise="constant").fit(X, noise[:, 0])
    assert_error_rate(max_t > fit.multiplier_)


def test_posi_on_orthogonal_features_is_sidak_bound(rng):
    X = np.linalg.qr(rng.standard_normal((40, 6)))[0]
    fit = di.SimultaneousIntervals(sigma=1, fit_intercept=False).fit(X, rng.standard_normal(40))
    assert fit.multiplier_ == pytest.approx(stats.norm.isf((1 - 0.95 ** (1 / 6)) / 2), abs=0.015)


@pytest.mark.parametrize("max_size", [2, 5])
def test_posi_covers_all_coefficients_of_all_submodels(rng, max_size):
    X = make_design(30, 5, correlation=0.7)
    X -= X.mean(axis=0)
    noise = rng.standard_normal((30, 40_000))
    noise -= noise.mean(axis=0)
    sigmas = np.sqrt(np.linalg.lstsq(X, noise)[1] / 24)
    max_t = compute_max_t_statistics(get_submodel_contrasts(X, max_size), noise, 1) / sigmas
    fit = di.SimultaneousIntervals(model=["x1"], max_size=max_size, noise="constant").fit(X, noise[:, 0])
    assert_error_rate(max_t > fit.multiplier_)


def test_robust_posi_multiplier_matches_brute_force_under_heteroskedasticity(rng):
    X = make_design(20_000, 4, correlation=0.7)
    X -= X.mean(axis=0)
    noise_stds = np.exp(X[:, 0] / 2)
    fit = di.SimultaneousIntervals().fit(X, noise_stds * rng.standard_normal(len(X)))
    factor = np.linalg.qr((get_submodel_contrasts(X, 4) * noise_stds).T, mode="r").T
    assert_error_rate(compute_max_t_statistics(factor, rng.standard_normal((32, 20_000)), 1) > fit.multiplier_)


def test_posi_covers_level_effects_of_all_submodels(rng):
    frame = pd.DataFrame({"x": rng.standard_normal(40), "g": list("a" * 20 + "b" * 14 + "c" * 6)})
    fit = di.SimultaneousIntervals(sigma=1).fit(frame.assign(y=rng.standard_normal(40)), "y")
    X = pd.get_dummies(frame, dtype=float).to_numpy()
    fractions = X[:, 1:].mean(axis=0)
    X = X - X.mean(axis=0)
    contrasts = []
    for model in (model for size in range(1, 5) for model in itertools.combinations(range(4), size)):
        rows = np.linalg.pinv(X[:, model])
        if {1, 2, 3} <= set(model):
            rows[-3:] -= fractions @ rows[-3:]
        contrasts.append(rows)
    assert_error_rate(
        compute_max_t_statistics(np.vstack(contrasts), rng.standard_normal((40, 20_000)), 1) > fit.multiplier_
    )


def test_simultaneous_intervals_cover_under_heteroskedasticity(rng):
    misses = []
    for _ in range(150):
        X = rng.standard_normal((500, 2))
        table = di.SimultaneousIntervals(confidence_level=0.8).fit(X, draw_heteroskedastic_noise(rng, X)).summary()
        misses.append(((table.ci_lower > 0) | (table.ci_upper < 0)).any())
    assert_error_rate(misses, 0.2, min_rate=0.12)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (["g"], {"g=a": -4.0, "g=b": 0.0, "g=c": 16 / 3}),
        (["g=a"], {"g=a": -4.0}),
        (["g=a", "g=c"], {"g=a": -2.0, "g=c": 4.0}),
    ],
)
def test_levels_are_compared_with_other_rows(model, expected):
    frame = pd.DataFrame({"g": list("aabc" * 10), "y": np.tile([0, 0, 2, 6], 10) + np.repeat([-0.1, 0.1], 20)})
    assert di.SimultaneousIntervals(model=model).fit(frame, "y").summary().estimate.to_dict() == pytest.approx(expected)


def test_posi_past_its_limit_is_refused_and_auto_uses_scheffe(rng):
    X = make_design(200, 40)
    y = rng.standard_normal(200)
    with pytest.raises(di.LimitError, match="max_size"):
        di.SimultaneousIntervals(method="posi").fit(X, y)
    assert di.SimultaneousIntervals().fit(X, y).method_ == "scheffe"


def test_scheffe_log_p_value_is_finite_where_p_value_underflows(rng):
    X = rng.standard_normal((100, 2))
    y = 50 * X[:, 0] + rng.standard_normal(100)
    table = di.SimultaneousIntervals(method="scheffe", sigma=1).fit(X, y).summary()
    assert_allclose(table["log_p_value"], -((table["estimate"] / table["std_error"]) ** 2) / 2)
    assert table["p_value"].iloc[0] == 0


def test_knockoff_scores_have_distribution_of_real_knockoff_columns(rng):
    X = make_design(25, 4)
    X /= np.linalg.norm(X, axis=0)
    inverse = np.linalg.inv(X.T @ X)
    unit_stds = np.sqrt(inverse.diagonal())
    truth = np.array([3.0, 0, 0, -2])
    scores = []
    for y in X @ truth + rng.standard_normal((3000, 25)):
        coef, (rss,), *_ = np.linalg.lstsq(X, y)
        sigma = np.sqrt(rss / 21)
        augmented = draw_augmented_problem(coef / unit_stds / sigma, inverse / np.outer(unit_stds, unit_stds), 21, rng)
        scores.append(sigma * augmented.score)
    assert_allclose(augmented.gram[:4, :4], X.T @ X)
    assert np.linalg.eigvalsh(augmented.gram).min() > 0.01
    assert_allclose(np.mean(scores, axis=0), augmented.gram[:, :4] @ truth, atol=0.07)
    assert_allclose(np.cov(np.transpose(scores)), augmented.gram, atol=0.08)


def test_knockoff_scores_of_singular_estimates_have_their_gram_as_covariance(rng):
    factor = (np.eye(3) - 1 / 3) * np.sqrt(1.5)
    draws = [
        draw_augmented_problem(factor @ rng.standard_normal(3), factor @ factor, np.inf, rng, 1) for _ in range(2000)
    ]
    assert_allclose(np.cov(np.transpose([draw.score for draw in draws])), draws[0].gram, atol=0.08)


@given(st.lists(st.integers(-6, 12), min_size=1, max_size=30), st.sampled_from([0.1, 0.2, 0.5]))
def test_q_values_match_knockoff_plus_threshold(values, fdr):
    w = np.array(values, dtype=float)
    thresholds = [t for t in np.abs(w[w != 0]) if (1 + (w <= -t).sum()) / max((w >= t).sum(), 1) <= fdr]
    assert ((compute_q_values(w) <= fdr) == (w >= min(thresholds, default=np.inf))).all()


@pytest.mark.parametrize("noise", ["constant", "auto"])
def test_knockoffs_control_false_discovery_rate_and_have_power(rng, noise):
    """For "auto", the variance is much higher where any of the sparse null features is nonzero."""
    X = make_design(1500, 30)
    noise_stds = np.ones(1500)
    if noise == "auto":
        X[:, 12:] *= rng.random((1500, 18)) < 0.02
        noise_stds += 3 * X[:, 12:].any(axis=1)
    signals = {f"x{j}" for j in range(12)}
    false_discoveries = []
    powers = []
    for seed in range(200):
        y = 0.3 * X[:, :12].sum(axis=1) + noise_stds * rng.standard_normal(1500)
        selected = di.Knockoffs(fdr=0.2, noise=noise, random_state=seed).fit(X, y).selected_
        false_discoveries.append(bool(selected) and rng.choice(selected) not in signals)
        powers.append(len(signals.intersection(selected)) / 12)
    assert_error_rate(false_discoveries, 0.2, min_rate=0.1)
    assert np.mean(powers) > 0.8


def test_default_knockoffs_select_one_strong_feature(rng):
    X = make_design(300, 6)
    y = X[:, 2] + rng.standard_normal(300)
    assert di.Knockoffs().fit(X, y).selected_ == ["x2"]
    assert di.Knockoffs(noise="constant").fit(X, y).selected_ == []


@pytest.mark.parametrize("estimator", ALTERNATIVES)
def test_constant_noise_needs_only_moments(estimator, rng):
    frame = pd.DataFrame(make_design(100, 5)).add_prefix("x").eval("y = x0") + rng.standard_normal((100, 6))
    expected = estimator(noise="constant").fit(frame, "y").summary()
    incremental = estimator(noise="constant").partial_fit(frame[:40], "y").partial_fit(frame[40:], "y")
    pd.testing.assert_frame_equal(incremental.summary(), expected)
    with pytest.warns(UserWarning, match="same noise variance"):
        fit = estimator().fit(di.moments(frame), "y")
    pd.testing.assert_frame_equal(fit.summary(), expected)
    assert fit.noise_ == "constant"
    assert not hasattr(estimator(), "partial_fit")
    with pytest.raises(di.ParameterError, match="residuals"):
        estimator(noise="robust").fit(di.moments(frame), "y")


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (di.CovarianceTest(sigma=1, noise="robust"), "sigma="),
        (di.SimultaneousIntervals(sigma=1, noise="hc1"), "sigma="),
        (di.SimultaneousIntervals(method="scheffe", max_size=2), "max_size"),
        (di.SimultaneousIntervals(model=["x0", "x1"], max_size=1), "max_size=1"),
        (di.SimultaneousIntervals(model=["x11"]), "Did you mean"),
    ],
)
def test_invalid_options_are_named(rng, estimator, message):
    with pytest.raises(di.DistInfError, match=message):
        estimator.fit(make_design(50, 3), rng.standard_normal(50))
