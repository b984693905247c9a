"""The estimates and options of `QuantileRegression`. Its coverage is in test_quantile_coverage.py."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings, strategies as st

import dask_distinf as di
from support.layouts import split_evenly, split_sorted
from support.quantile_program import solve_quantile_program
from support.wide_data import make_unreadable_array


def draw_rows(rng, row_count):
    a = rng.normal(size=row_count)
    b = rng.random(row_count)
    return pd.DataFrame({"a": a, "b": b, "y": a + (1 + b) * rng.normal(size=row_count)})


def build_design_matrix(frame):
    return sm.add_constant(pd.get_dummies(frame.drop(columns="y"), drop_first=True, dtype=float))


def fit_exactly(frame, quantile):
    return solve_quantile_program(build_design_matrix(frame).to_numpy(), frame.y.to_numpy(), quantile)


@pytest.mark.parametrize("quantile", [0.5, 0.9])
def test_agrees_with_statsmodels_on_sorted_flights(flights, quantile):
    frame = flights[["dep_delay", "distance", "origin"]].assign(y=flights.arr_delay)
    table = di.QuantileRegression(quantile=quantile).fit(split_sorted(frame, "y"), "y").summary()
    expected = sm.QuantReg(frame.y, build_design_matrix(frame)).fit(quantile, max_iter=5000)
    assert (np.abs(table.estimate - expected.params.to_numpy()) < 0.4 * expected.bse.to_numpy()).all()


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.99])
@pytest.mark.parametrize("case", ["cauchy", "lognormal", "outlier", "rare levels", "group scales"])
def test_estimate_is_close_to_linear_program(rng, quantile, case):
    frame = draw_rows(rng, 1500)
    if case == "rare levels":
        frame["g"] = ["b", "c", "c", *["d"] * 5, *["a"] * 1492]
    elif case == "outlier":
        frame.loc[0, "y"] = 1e9
    elif case == "group scales":
        frame["g"] = rng.choice(["a", "b", "c"], 1500)
        frame["y"] *= np.where(frame.g == "c", 1000, 1)
    else:
        frame["y"] = frame.a + (rng.standard_cauchy(1500) if case == "cauchy" else rng.lognormal(0, 1.5, 1500))
    table = di.QuantileRegression(quantile=quantile).fit(frame, "y").summary()
    assert (np.abs(table.estimate - fit_exactly(frame, quantile)) < 0.7 * table.std_error).all()


def test_discrete_target_gets_exact_quantiles(rng):
    group = rng.choice(list("uvw"), 3000)
    frame = pd.DataFrame({"g": group, "y": rng.poisson(np.where(group == "w", 7, 3))})
    table = di.QuantileRegression().fit(frame, "y").summary()
    np.testing.assert_allclose(table.estimate, [3, 0, 4], atol=1e-3)
    assert table.p_value["g=v"] > 0.5
    assert table.p_value["g=w"] < 1e-6


@pytest.mark.parametrize("large_fraction", [0.05, 0.7])
@pytest.mark.parametrize(("quantile", "unit_error"), [(0.5, 1.253), (0.9, 1.709)])
def test_std_error_uses_scale_of_each_group(rng, large_fraction, quantile, unit_error):
    group = rng.choice(["a", "b", "large"], 8000, p=[(1 - large_fraction) / 2] * 2 + [large_fraction])
    frame = pd.DataFrame({"g": group, "y": np.where(group == "large", 1000, 1) * rng.normal(size=8000)})
    sizes = frame.g.value_counts()
    expected = unit_error * np.sqrt([1 / sizes.a, 1 / sizes.a + 1 / sizes.b, 1e6 / sizes.large])
    actual = di.QuantileRegression(quantile=quantile).fit(frame, "y").std_errors_[0]
    assert (expected / 1.5 < actual).all()
    assert (actual < 2 * expected).all()


@pytest.mark.parametrize("quantile", [0.5, 0.9])
@pytest.mark.parametrize("size", [2, 5, 30])
def test_std_error_of_rare_level_is_bounded(rng, quantile, size):
    frame = pd.DataFrame({"g": ["rare"] * size + ["common"] * 4000})
    fit = di.QuantileRegression(quantile=quantile).fit(frame, rng.normal(size=len(frame)))
    assert fit.std_errors_[0, 1] < 10 / np.sqrt(size)


@settings(max_examples=12)
@given(
    seed=st.integers(0, 2**16),
    columns=st.permutations(["a", "b", "g", "id", "y"]),
    labels=st.permutations(["p", "q", "r"]),
    partition_count=st.integers(1, 4),
    quantile=st.sampled_from([0.5, 0.8]),
    cluster=st.sampled_from([None, "id"]),
    has_ties=st.booleans(),
)
def test_result_is_invariant_to_column_order_level_names_and_partitioning(
    seed, columns, labels, partition_count, quantile, cluster, has_ties
):
    rng = np.random.default_rng(seed)
    codes = rng.integers(3, size=400)
    frame = draw_rows(rng, 400).assign(g=np.array(["p", "q", "r"])[codes], id=rng.integers(50, size=400))
    frame["y"] = (frame.y * 4.0**codes).round(0 if has_ties else 12)
    changed = frame.assign(g=np.array(labels)[codes])[columns]
    estimator = di.QuantileRegression(quantile=quantile, cluster=cluster)
    expected = estimator.fit(frame, "y").summary()
    expected_predictions = estimator.predict(frame)
    actual = estimator.fit(split_evenly(changed.sort_values("y"), partition_count), "y").summary()
    # The reference level changes with the names, but the contrast between the two references only changes its sign.
    pd.testing.assert_frame_equal(actual.loc[["a", "b"]], expected.loc[["a", "b"]], rtol=1e-5)
    np.testing.assert_allclose(estimator.predict(changed), expected_predictions, atol=1e-6)
    if labels[0] != "p":
        expected_p_value = expected.p_value[f"g={'pqr'[labels.index('p')]}"]
        assert actual.p_value[f"g={labels[0]}"] == pytest.approx(expected_p_value, rel=1e-5)


def test_statistics_are_invariant_to_units(rng):
    frame = draw_rows(rng, 1000)
    rescaled = frame.assign(a=frame.a + 1e9, b=frame.b * 1e8, y=frame.y * 1e-6, duplicate=frame.b)
    expected = di.QuantileRegression(quantile=0.8).fit(frame, "y").summary()
    with pytest.warns(di.ExcludedFeaturesWarning):
        actual = di.QuantileRegression(quantile=0.8).fit(split_sorted(rescaled, "y"), "y").summary()
    np.testing.assert_allclose(actual.statistic[1:], expected.statistic[1:], rtol=1e-5)


@pytest.mark.parametrize("cluster", [None, "id"])
def test_weights_count_repeated_rows(rng, cluster):
    frame = draw_rows(rng, 400).assign(w=rng.integers(4, size=400), id=rng.integers(60, size=400))
    repeated = frame.loc[frame.index.repeat(frame.w)].drop(columns="w")
    expected = di.QuantileRegression(cluster=cluster).fit(repeated, "y").summary()
    actual = di.QuantileRegression(weights="w", weight_type="frequency", cluster=cluster).fit(frame, "y").summary()
    pd.testing.assert_frame_equal(actual, expected)


def test_fit_without_intercept_agrees_with_statsmodels(rng):
    x = rng.random(2000)
    frame = pd.DataFrame({"x": x, "y": x * rng.exponential(size=2000)})
    table = di.QuantileRegression(quantile=0.9, fit_intercept=False).fit(frame, "y").summary()
    assert abs(table.estimate["x"] - sm.QuantReg(frame.y, frame.x).fit(0.9).params["x"]) < table.std_error["x"] / 2


def test_quantiles_share_rounds_and_survive_saving(rng, tmp_path):
    frame = draw_rows(rng, 1000)
    joint = di.QuantileRegression(quantile=[0.9, 0.25]).fit(frame, "y")
    separate = [di.QuantileRegression(quantile=quantile).fit(frame, "y") for quantile in (0.9, 0.25)]
    assert joint.communication_.rounds == max(fit.communication_.rounds for fit in separate)
    joint.save(tmp_path / "fit.json")
    loaded = di.load(tmp_path / "fit.json")
    pd.testing.assert_frame_equal(loaded.summary().loc[0.25], separate[1].summary())
    np.testing.assert_allclose(loaded.predict(frame), np.transpose([fit.predict(frame) for fit in separate]))


def test_effect_of_one_cluster_gets_no_p_value(rng, tmp_path):
    frame = draw_rows(rng, 1200).assign(id=np.arange(1200) // 30, is_first=np.arange(1200) < 30)
    di.QuantileRegression(quantile=[0.3, 0.5], cluster="id").fit(frame, "y").save(tmp_path / "fit.json")
    fit = di.load(tmp_path / "fit.json")
    assert fit.n_clusters_ == 40
    assert fit.summary().loc[0.5].p_value.isna().to_list() == [False, False, False, True]
    assert np.isinf(fit.process([0.4]).band_upper).to_list() == [False, False, False, True]
    assert any("is_first" in finding and "cannot" in finding for finding in fit.describe().findings)


def test_report_names_coefficients_that_rest_on_few_rows(rng):
    frame = draw_rows(rng, 2000).assign(g=["rare"] * 12 + ["common"] * 1988)
    findings = di.QuantileRegression(quantile=0.9).fit(frame, "y").describe().findings
    assert "g=rare" in findings[-1]
    assert "too short" in findings[-1]
    assert len(di.QuantileRegression(quantile=0.9).fit(frame.drop(columns="g"), "y").describe().findings) == 1


def test_spline_of_average_is_close_to_global_fit(rng):
    frame = draw_rows(rng, 12_000)
    quantiles = np.linspace(0.1, 0.9, 9).tolist()
    average = di.QuantileRegression(quantile=quantiles, method="average").fit(split_evenly(frame, 8), "y")
    expected = di.QuantileRegression(quantile=[0.35]).fit(frame, "y").summary()
    actual = average.process([0.35], knots=2)
    assert (np.abs(actual.estimate - expected.estimate) < expected.std_error).all()
    assert average.communication_.rounds == 1
    with pytest.raises(di.LayoutError):
        average.fit(split_sorted(frame[:500], "y"), "y")
    with pytest.raises(di.ParameterError, match="within the fitted quantiles"):
        average.process([0.95])


def test_quantile_with_too_few_tail_rows_is_refused(rng):
    with pytest.raises(di.DataError, match="less extreme"):
        di.QuantileRegression(quantile=0.98).fit(draw_rows(rng, 100), "y")
    with pytest.raises(di.DataError, match="fewer partitions"):
        di.QuantileRegression(quantile=0.9, method="average").fit(split_evenly(draw_rows(rng, 200), 4), "y")


def test_heavy_tail_does_not_inflate_bandwidth_of_small_sample(rng):
    differences = []
    for _ in range(30):
        frame = pd.DataFrame(rng.normal(size=(62, 4))).assign(y=rng.lognormal(size=62))
        differences.append(di.QuantileRegression(quantile=0.9).fit(frame, "y").intercept_ - fit_exactly(frame, 0.9)[0])
    assert np.mean(differences) < 0.22


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantile": np.linspace(0.1, 0.9, 50).tolist()}, di.LimitError, "fewer at a time"),
        ({"quantile": [0.5, 0.5]}, di.ParameterError, "same value twice"),
        ({"cluster": "id", "method": "average"}, di.ParameterError, "method='global' with cluster="),
        ({"check_layout": False}, di.ParameterError, "Leave out check_layout"),
    ],
)
def test_invalid_options_are_refused_before_any_read(options, error, message):
    with pytest.raises(error, match=message):
        di.QuantileRegression(**options).fit(make_unreadable_array(1000), np.zeros(100))
