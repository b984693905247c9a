import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import dask_distinf as di
from support.glm_data import draw_table
from support.layouts import split_evenly, split_sorted


def fit_separated(frame, family="binomial", **options):
    with pytest.warns(di.SeparationWarning):
        return di.GLM(family=family, **options).fit(frame, "y")


def draw_risky_level(rng, event_count, as_flag=False):
    is_risky = np.arange(5000) < 30
    y = np.where(is_risky, np.arange(5000) < event_count, rng.random(5000) < 0.02)
    return pd.DataFrame({"shop": is_risky if as_flag else np.where(is_risky, "risky", "common"), "y": y.astype(int)})


@pytest.mark.parametrize("as_flag", [False, True])
def test_29_events_in_30_rows_give_maximum_likelihood(rng, as_flag):
    frame = draw_risky_level(rng, 29, as_flag)
    fit = di.GLM(family="binomial").fit(frame, "y")
    np.testing.assert_allclose(fit.predict(frame[:1]), 29 / 30)
    assert fit.communication_.rounds <= 9


@pytest.mark.parametrize("as_flag", [False, True])
@pytest.mark.parametrize("event_count", [0, 30])
def test_level_with_one_outcome_gets_pseudo_count_and_one_sided_interval(rng, event_count, as_flag):
    frame = draw_risky_level(rng, event_count, as_flag)
    fit = fit_separated(split_evenly(frame, 3))
    rate = frame.y.mean()
    expected = 1 - 0.5 / (30 + 0.5 / (1 - rate)) if event_count else 0.5 / (30 + 0.5 / rate)
    np.testing.assert_allclose(fit.predict(frame[29:31]), [expected, frame.y[30:].mean()])
    intercept, row = fit.summary().itertuples()
    assert np.isfinite([intercept.ci_lower, intercept.ci_upper]).all()
    exact_bound = logit(0.025 ** (1 / 30))  # Clopper-Pearson.
    if event_count:
        assert row.ci_upper == np.inf
        assert exact_bound - 1 < intercept.estimate + row.ci_lower < exact_bound
        assert row.p_value < 1e-6
    else:
        assert row.ci_lower == -np.inf
        assert -exact_bound < intercept.estimate + row.ci_upper < -exact_bound + 1.5


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("options", [{}, {"cluster": "id"}, {"noise": "hc1"}, {"weights": "w"}])
@pytest.mark.parametrize("level", ["a first level", "z last level"])
def test_separated_level_barely_changes_other_coefficients(rng, family, options, level):
    frame = draw_table(rng, 2000, family).assign(id=rng.integers(200, size=2000), w=rng.uniform(100, 200, 2000))
    frame.loc[:5, ["g", "y"]] = level, 0
    fit = fit_separated(split_sorted(frame, "g"), family, **options)
    assert fit.separated_by_ == [f"g={level}"]
    assert fit.n_samples_ == 2000
    table = fit.summary()
    expected = di.GLM(family=family, **options).fit(frame[6:], "y").summary()
    assert list(table.index[np.isinf(table.ci_lower)]) == [f"g={level}"]
    assert np.isfinite(table.ci_upper).all()
    assert table.std_error[f"g={level}"] > 1.3
    assert table.ci_upper[f"g={level}"] < 2
    assert (np.abs(table.estimate - expected.estimate) / expected.std_error).max() < 0.05
    np.testing.assert_allclose(table.std_error[expected.index], expected.std_error, rtol=0.02)


def test_separated_fit_is_invariant_to_scale_of_sampling_weights(rng):
    frame = draw_risky_level(rng, 30)
    expected = fit_separated(frame).summary()
    pd.testing.assert_frame_equal(fit_separated(frame.assign(w=1e-4), weights="w").summary(), expected, rtol=1e-5)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_numeric_column_separating_some_rows_gets_one_sided_interval(rng, family):
    frame = draw_table(rng, 500, family)
    is_separated = (frame.y == 0) & (frame.b > 2)
    fit = fit_separated(split_evenly(frame.assign(refund=is_separated * frame.b), 3), family)
    assert fit.separated_by_ == ["refund"]
    table = fit.summary()
    assert list(table.index[np.isinf(table.ci_lower)]) == ["refund"]
    assert table.ci_upper["refund"] < 0
    expected = di.GLM(family=family).fit(frame[~is_separated], "y").summary()
    assert (np.abs(table.estimate - expected.estimate) / expected.std_error).max() < 0.2


def test_complete_separation_by_several_columns_gives_finite_predictions(rng):
    frame = draw_table(rng, 60).assign(y=lambda frame: frame.a + frame.b > 1)
    fit = fit_separated(frame)
    assert (fit.summary().ci_upper[["a", "b"]] == np.inf).all()
    assert np.mean((fit.predict(frame) > 0.5) == frame.y) > 0.95
    assert np.abs(fit.coef_).max() < 20


def test_row_unique_in_several_columns_gets_one_pseudo_count(rng):
    frame = draw_table(rng, 300)
    is_unknown = np.arange(300) == 0
    frame.loc[0, "y"] = 0
    columns = {f"c{j}": np.where(is_unknown, "unknown", rng.choice(["m", "n"], 300)) for j in range(6)}
    with pytest.warns(di.ExcludedFeaturesWarning):
        fit = fit_separated(frame.assign(**columns))
    np.testing.assert_allclose(fit.predict(frame.assign(**columns)[:1]), 0.5 / (1 + 0.5 / frame.y.mean()))


@pytest.mark.parametrize(
    "make_leak",
    [
        lambda frame: frame.y + frame.b / 100,
        lambda frame: 1 - frame.y,
        lambda frame: np.where(frame.y, "paid", frame.g),
    ],
)
def test_column_leaking_whole_target_is_refused(rng, make_leak):
    frame = draw_table(rng, 500)
    with pytest.raises(di.DataError, match="separated by 'leak'.*leaks the target"):
        di.GLM(family="binomial").fit(split_evenly(frame.assign(leak=make_leak(frame)), 3), "y")


@pytest.mark.parametrize("outlier", [1e6, 1e8])
def test_feature_outlier_is_not_separation(rng, outlier):
    frame = draw_table(rng, 2000)
    frame.loc[0, ["a", "y"]] = outlier, 1
    expected = di.GLM(family="binomial").fit(frame[1:], "y")
    fit = di.GLM(family="binomial").fit(frame, "y")
    np.testing.assert_allclose(fit.coef_, expected.coef_, rtol=1e-5)
    np.testing.assert_allclose(fit.std_errors_, expected.std_errors_, rtol=1e-2)


def test_slow_convergence_names_column(rng, monkeypatch):
    monkeypatch.setattr("dask_distinf.models.newton.MAX_ROUNDS", 6)
    frame = draw_table(rng, 500)
    frame.loc[0, ["a", "y"]] = 1e6, 1
    with pytest.raises(di.DataError, match="the coefficient of 'a' is still moving"):
        di.GLM(family="binomial").fit(frame, "y")


@pytest.mark.filterwarnings("ignore::dask_distinf.SeparationWarning", "ignore::dask_distinf.ExcludedFeaturesWarning")
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_small_sparse_tables_always_give_finite_fits(rng, family):
    for _ in range(60):
        frame = pd.DataFrame(rng.exponential(size=(50, 3)) * (rng.random((50, 3)) < 0.15)).add_prefix("x")
        frame = frame.assign(g=rng.choice(list("abcdef"), 50), h=rng.choice(list("abc"), 50), z=rng.normal(size=50))
        frame["y"] = rng.random(50) < expit(frame.z - 1)
        table = di.GLM(family=family).fit(frame, "y").summary()
        assert np.isfinite(table[["estimate", "std_error", "p_value"]]).all(axis=None)


def test_average_refuses_separated_partition(rng):
    frame = draw_table(rng, 600)
    frame.loc[frame.g == "w", "y"] = 0
    with pytest.raises(di.DataError, match="separated by 'g=w'"):
        di.GLM(family="binomial", method="average").fit(split_evenly(frame, 3), "y")
