import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import dask_distinf as di
from support.glm_data import FAMILIES, build_design_matrix, build_statsmodels, draw_table
from support.layouts import split_evenly, split_sorted
from support.wide_data import make_unreadable_array

FLIGHT_FEATURES = ["dep_delay", "distance", "carrier", "origin"]
FEATURES = ["a", "b", "g"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("errors", ["constant", "hc1", "cluster"])
def test_equals_statsmodels_on_sorted_flights(flights, family, errors):
    delay = flights.arr_delay
    frame = flights.assign(y={"gaussian": delay, "binomial": delay > 15, "poisson": delay.clip(0) // 15}[family])
    reference_options = {
        "constant": {},
        "hc1": {"cov_type": "HC1"},
        "cluster": {"cov_type": "cluster", "cov_kwds": {"groups": frame.tailnum.factorize()[0]}},
    }[errors]
    expected = build_statsmodels(frame.astype({"y": float}), family, FLIGHT_FEATURES).fit(
        tol=1e-12, **reference_options
    )
    options = {"noise": "hc1", "cluster": "tailnum"} if errors == "cluster" else {"noise": errors}
    columns = [*FLIGHT_FEATURES, "y", *(["tailnum"] if errors == "cluster" else [])]
    fit = di.GLM(family=family, **options).fit(split_sorted(frame[columns], "y"), "y")
    np.testing.assert_allclose(fit.summary().estimate, expected.params, rtol=1e-7)
    np.testing.assert_allclose(fit.summary().std_error, expected.bse, rtol=1e-6)
    np.testing.assert_allclose(fit.covariance_, expected.cov_params(), rtol=1e-4)
    np.testing.assert_allclose(fit.predict(frame), expected.predict(), rtol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"noise": "constant"}, {"cluster": "id"}, {"fit_intercept": False}])
def test_frequency_weights_equal_repeated_rows(rng, family, options):
    frame = draw_table(rng, 300, family).assign(w=rng.integers(4, size=300), id=rng.integers(40, size=300))
    weighted = di.GLM(family=family, weights="w", weight_type="frequency", **options).fit(frame, "y")
    repeated = di.GLM(family=family, **options).fit(frame.loc[frame.index.repeat(frame.w)].drop(columns="w"), "y")
    pd.testing.assert_frame_equal(weighted.summary(), repeated.summary(), rtol=1e-5)


@pytest.mark.parametrize("noise", ["constant", "hc1"])
def test_sampling_weights_equal_weighted_least_squares(rng, noise):
    frame = draw_table(rng, 300, "gaussian").assign(w=rng.exponential(size=300))
    model = sm.WLS(frame.y, build_design_matrix(frame, FEATURES), weights=frame.w)
    expected = model.fit(cov_type="HC1" if noise == "hc1" else "nonrobust", use_t=True)
    table = di.GLM(weights="w", noise=noise).fit(split_evenly(frame, 3), "y").summary()
    np.testing.assert_allclose(
        table[["estimate", "std_error", "p_value"]].T, [expected.params, expected.bse, expected.pvalues]
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"cluster": "id"}])
def test_scale_of_sampling_weights_is_irrelevant(rng, family, options):
    frame = draw_table(rng, 300, family).assign(w=rng.exponential(size=300), id=rng.integers(40, size=300))
    estimator = di.GLM(family=family, weights="w", **options)
    expected = estimator.fit(frame, "y").summary()
    for scale in [1e-4, 1e4]:
        pd.testing.assert_frame_equal(
            estimator.fit(frame.assign(w=frame.w * scale), "y").summary(), expected, rtol=1e-5
        )
    unweighted = di.GLM(family=family, **options).fit(frame.drop(columns="w"), "y").summary()
    pd.testing.assert_frame_equal(estimator.fit(frame.assign(w=7), "y").summary(), unweighted, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"cluster": "id"}, {"cluster": "id", "noise": "hc1"}, {"noise": "constant"}])
def test_rows_of_zero_sampling_weight_are_not_observations(rng, options):
    frame = draw_table(rng, 300, "gaussian").assign(id=np.arange(300) // 5)
    frame["w"] = rng.exponential(size=300) * (frame.id < 10)
    estimator = di.GLM(weights="w", **options)
    expected = estimator.fit(frame[:50], "y").summary()
    pd.testing.assert_frame_equal(estimator.fit(split_evenly(frame, 3), "y").summary(), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_offset_has_coefficient_one(rng, family):
    frame = draw_table(rng, 500, family).assign(o=rng.normal(3, 0.5, 500))
    expected = build_statsmodels(frame, family, FEATURES, offset=frame.o).fit(tol=1e-12)
    fit = di.GLM(family=family, offset="o", noise="constant").fit(frame, "y")
    np.testing.assert_allclose(fit.summary()[["estimate", "std_error"]].T, [expected.params, expected.bse], rtol=1e-6)
    np.testing.assert_allclose(fit.predict(frame), expected.predict(), rtol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_statistics_are_invariant_to_layout_units_and_redundant_columns(rng, family):
    frame = draw_table(rng, 800, family)
    transformed = frame.assign(a=frame.a + 1e9, b=frame.b * 1e-8, constant=-0.0018, duplicate=frame.b)
    expected = di.GLM(family=family).fit(frame, "y")
    with pytest.warns(di.ExcludedFeaturesWarning):
        fit = di.GLM(family=family).fit(split_sorted(transformed, "y"), "y")
    assert set(fit.set_aside_) == {"constant", "duplicate"}
    np.testing.assert_allclose(fit.summary().statistic[1:], expected.summary().statistic[1:], rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"cluster": "id"}])
@pytest.mark.parametrize("column", ["a", "y"])
@pytest.mark.parametrize("scale", [1e-80, 1e80, 1e140])
def test_extreme_units_do_not_change_p_values(rng, options, column, scale):
    frame = draw_table(rng, 300, "gaussian").assign(id=rng.integers(40, size=300))
    expected = di.GLM(**options).fit(frame, "y").summary().p_value
    actual = di.GLM(**options).fit(frame.assign(**{column: frame[column] * scale}), "y").summary().p_value
    np.testing.assert_allclose(actual, expected, rtol=1e-8)


def test_later_of_two_labels_is_event(rng):
    frame = draw_table(rng, 300)
    labeled = frame.assign(y=np.where(frame.y, "yes", "no"))
    fit = di.GLM(family="binomial").fit(split_sorted(labeled, "y"), "y")
    assert fit.outcome_ == "y=yes"
    numeric = di.GLM(family="binomial").fit(frame, "y")
    np.testing.assert_allclose(fit.coef_, numeric.coef_)
    assert fit.score(split_sorted(labeled, "y"), "y") == pytest.approx(numeric.score(frame, "y"))


def test_round_counts(rng):
    assert di.GLM(family="binomial").fit(draw_table(rng, 20_000), "y").communication_.rounds <= 4
    assert di.GLM().fit(draw_table(rng, 100, "gaussian"), "y").communication_.rounds == 2


def test_moments_suffice_for_least_squares(rng):
    frame = draw_table(rng, 100, "gaussian")
    expected = build_statsmodels(frame, "gaussian", FEATURES).fit()
    np.testing.assert_allclose(di.GLM(noise="constant").fit(di.moments(frame), "y").summary().p_value, expected.pvalues)
    with pytest.raises(di.ParameterError, match="constant"):
        di.GLM().fit(di.moments(frame), "y")


@pytest.mark.parametrize("options", [{}, {"weights": "b"}, {"offset": "b"}])
def test_partial_fit_equals_fit(rng, options):
    frame = draw_table(rng, 100, "gaussian")
    estimator = di.GLM(noise="constant", **options).partial_fit(frame[:2], "y").partial_fit(frame[2:], "y")
    pd.testing.assert_frame_equal(estimator.summary(), di.GLM(noise="constant", **options).fit(frame, "y").summary())
    assert not hasattr(di.GLM(), "partial_fit")
    assert not hasattr(di.GLM(family="poisson", noise="constant"), "partial_fit")


def test_auto_noise_is_robust_from_15_rows(rng):
    frame = draw_table(rng, 15, "gaussian").drop(columns="g")
    assert di.GLM().fit(frame, "y").noise_ == "robust"
    assert di.GLM().fit(frame[:14], "y").noise_ == "constant"


def test_exact_fit_finds_no_effect_in_rounding_errors(rng):
    frame = draw_table(rng, 50).assign(y=lambda frame: 2 * frame.a)
    table = di.GLM().fit(frame, "y").summary()
    assert list(table.index[table.p_value < 0.5]) == ["a"]
    assert np.isfinite(table).all(axis=None)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"family": "binomial"}, {"y": lambda frame: frame.y + 1}, "0 or 1"),
        ({"family": "poisson"}, {"y": lambda frame: frame.y - 2}, "not negative"),
        ({"family": "binomial"}, {"y": lambda frame: frame.g}, "two labels"),
        ({"family": "binomial"}, {"y": 1}, "constant"),
        ({"weights": "b", "weight_type": "frequency"}, {}, "whole numbers|integers"),
        ({"weight_type": "frequency"}, {}, "weights=, which is not given"),
        ({"weights": "y"}, {}, "both the target and weights="),
        ({"offset": "g"}, {}, "must hold numbers"),
        ({"cluster": "id"}, {"id": 1}, "many clusters"),
        ({"cluster": "g", "noise": "constant"}, {}, "cannot be combined"),
        ({"subsamples": 5}, {}, "draws no subsamples"),
        ({"subsamples": 5, "method": "average"}, {}, "draws no subsamples"),
        ({"check_layout": False}, {}, "Leave out check_layout"),
        ({}, {"wide": [str(i) for i in range(60)]}, "too few"),
        ({}, {"a": lambda frame: frame.a * 1e151}, "too large"),
    ],
)
def test_invalid_input_is_explained(rng, options, change, message):
    with pytest.raises(di.DistInfError, match=message):
        di.GLM(**options).fit(draw_table(rng, 60).assign(**change), "y")


def test_too_many_features_are_refused_before_any_read():
    with pytest.raises(di.LimitError, match="SelectiveLasso"):
        di.GLM().fit(make_unreadable_array(20_000), np.zeros(100))


def test_rows_without_cluster_are_left_out(rng):
    frame = draw_table(rng, 300).assign(id=rng.integers(50, size=300).astype(float))
    frame.loc[:4, "id"] = np.nan
    with pytest.warns(di.MissingValuesWarning, match="5 in 'id'"):
        fit = di.GLM(cluster="id").fit(split_evenly(frame, 3), "y")
    pd.testing.assert_frame_equal(fit.summary(), di.GLM(cluster="id").fit(frame[5:], "y").summary())


def test_saved_fit_gives_same_table_and_report(rng, tmp_path):
    frame = draw_table(rng, 200, "poisson")
    frame.loc[:4, ["g", "y"]] = "without events", 0
    with pytest.warns(di.SeparationWarning):
        fit = di.GLM(family="poisson").fit(frame, "y")
    fit.save(tmp_path / "fit.json")
    loaded = di.load(tmp_path / "fit.json")
    pd.testing.assert_frame_equal(loaded.summary(), fit.summary())
    loaded.report(tmp_path / "fit.html")
    report = (tmp_path / "fit.html").read_text()
    assert "Poisson regression of y" in report
    assert "one-sided" in report


def test_average_weights_partitions_by_row_count(rng):
    frame = draw_table(rng, 900).assign(site=rng.choice(3, 900, p=[0.2, 0.3, 0.5]))
    fit = di.GLM(family="binomial", method="average", machine="site").fit(split_evenly(frame, 2), "y")
    sites = [rows for _, rows in frame.groupby("site")]
    expected = sum(len(rows) * build_statsmodels(rows, "binomial", FEATURES).fit().params for rows in sites) / 900
    np.testing.assert_allclose(fit.summary().estimate, expected, rtol=1e-6)
    assert fit.communication_.rounds == 1


def test_subsamples_and_one_step_remove_most_bias(rng):
    X = rng.normal(size=(12_000, 8))
    frame = split_evenly(pd.DataFrame(X).assign(y=rng.random(len(X)) < expit(X.sum(axis=1) / 2)), 40)
    methods = ["global", "average", "subsampled", "one_step"]
    fits = {method: di.GLM(family="binomial", method=method).fit(frame, "y") for method in methods}
    totals = {method: fit.coef_.sum() for method, fit in fits.items()}
    bias = totals["average"] - totals["global"]
    assert bias > 0.1
    assert abs(totals["subsampled"] - totals["global"]) < bias / 2
    assert abs(totals["one_step"] - totals["global"]) < bias / 10
    estimated_bias = np.sqrt(fits["average"].std_errors_[1:] ** 2 - fits["subsampled"].std_errors_[1:] ** 2)
    assert bias / 1.5 < estimated_bias.sum() < 1.5 * bias
    assert fits["one_step"].communication_.rounds == 3


@pytest.mark.parametrize("method", ["average", "subsampled", "one_step"])
def test_averages_refuse_sorted_rows(rng, method):
    with pytest.raises(di.LayoutError, match="'y'"):
        di.GLM(family="binomial", method=method).fit(split_sorted(draw_table(rng, 600), "y"), "y")


def test_average_names_level_missing_from_some_partition(rng):
    frame = draw_table(rng, 600, "gaussian")
    frame.loc[0, "g"] = "rare"
    with pytest.raises(di.DataError, match="g=rare"):
        di.GLM(method="average").fit(split_evenly(frame, 3), "y")
