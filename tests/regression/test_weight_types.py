"""`weight_type` in `QuantileRegression` and `IsotonicRegression`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dask_distinf as di
from support.calibration import assert_error_rate
from support.layouts import split_sorted

ESTIMATORS = [di.QuantileRegression, di.IsotonicRegression]
parametrize_cases = pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (di.QuantileRegression, {"quantile": [0.5, 0.9]}),
        (di.QuantileRegression, {"cluster": "id"}),
        (di.IsotonicRegression, {}),
        (di.IsotonicRegression, {"sigma": 1.0, "min_level_size": 1}),
    ],
)


def draw_rows(rng, options, row_count=600):
    x = rng.random(row_count)
    frame = pd.DataFrame({"x": x, "y": 3 * x + (0.5 + x) * rng.normal(size=row_count)})
    return frame.assign(id=rng.integers(60, size=row_count)) if "cluster" in options else frame


@parametrize_cases
@pytest.mark.parametrize("scale", [1e-9, 300, 1e12])
def test_summary_is_invariant_to_weight_scale_and_partitioning(rng, estimator, options, scale):
    frame = draw_rows(rng, options)
    weights = rng.lognormal(size=len(frame))
    expected = estimator(weights="w", **options).fit(frame.assign(w=weights), "y").summary()
    partitioned = split_sorted(frame.assign(w=scale * weights), "y")
    actual = estimator(weights="w", **options).fit(partitioned, "y").summary()
    pd.testing.assert_frame_equal(actual, expected)


@parametrize_cases
@pytest.mark.parametrize("weight", [0.37, 300])
def test_constant_sampling_weights_equal_unweighted_fit_of_rows_with_positive_weight(rng, estimator, options, weight):
    frame = draw_rows(rng, options)
    is_positive = frame.index >= 100
    expected = estimator(**options).fit(frame[is_positive], "y").summary()
    actual = estimator(weights="w", **options).fit(frame.assign(w=weight * is_positive), "y").summary()
    pd.testing.assert_frame_equal(actual, expected)


@parametrize_cases
def test_frequency_weights_equal_repeated_rows(rng, estimator, options):
    frame = draw_rows(rng, options)
    weights = rng.integers(4, size=len(frame))
    expected = estimator(**options).fit(frame.loc[frame.index.repeat(weights)], "y").summary()
    actual = estimator(weights="w", weight_type="frequency", **options).fit(frame.assign(w=weights), "y").summary()
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_invalid_weight_options_are_refused(rng, estimator):
    frame = draw_rows(rng, {}).assign(w=1.5)
    with pytest.raises(di.ParameterError, match="weight_type='sampling'"):
        estimator(weights="w", method="average").fit(frame, "y")
    with pytest.raises(di.ParameterError, match="weights=, which is not given"):
        estimator(weight_type="frequency").fit(frame, "y")
    with pytest.raises(di.DataError, match=r"whole numbers|integers"):
        estimator(weights="w", weight_type="frequency").fit(frame, "y")


def test_quantile_refuses_too_few_effective_rows(rng):
    frame = draw_rows(rng, {})
    with pytest.raises(di.DataError, match="effective sample"):
        di.QuantileRegression(weights="w").fit(frame.assign(w=np.where(frame.index < 2, 1e6, 1)), "y")


@pytest.mark.parametrize(
    ("quantile", "cluster", "min_rate"),
    [
        (0.3, None, 0.02),
        (0.5, None, 0.02),
        (0.5, "id", 0.02),
        # The tail has the small weights, so the lower bound tau (1 - tau) X'W^2X is 0.448 / 0.232 times the score's
        # variance. The asymptotic error rate is then 0.0065.
        (0.8, None, 0.005),
    ],
)
def test_quantile_intervals_cover_when_weights_depend_on_target(rng, quantile, cluster, min_rate):
    """The population's target is uniform in each group. Values above 0.6 are sampled four times as often."""
    group_count = 20
    groups = np.arange(group_count).repeat(400)
    frame = pd.DataFrame(np.eye(group_count)[groups]).add_prefix("group")
    if cluster:
        frame[cluster] = np.arange(len(frame)) // 5
    estimator = di.QuantileRegression(quantile=quantile, cluster=cluster, weights="w", fit_intercept=False)
    misses = []
    for _ in range(30):
        y = np.interp(rng.random(len(frame)), [0, 0.6 / 2.2, 1], [0, 0.6, 1])
        weights = np.where(y > 0.6, 1, 4) * rng.lognormal(sigma=0.7, size=len(frame)) * (1 + groups)
        table = estimator.fit(frame.assign(y=y, w=weights), "y").summary()
        misses += list((table.ci_lower > quantile) | (table.ci_upper < quantile))
    assert_error_rate(misses, min_rate=min_rate)


@pytest.mark.parametrize("options", [{}, {"min_level_size": 1, "condition": "model"}])
def test_isotonic_intervals_cover_under_uneven_weights(rng, options):
    x = np.linspace(0, 1, 600)
    misses = []
    for _ in range(80):
        weights = 300 * rng.lognormal(size=len(x))
        frame = pd.DataFrame({"x": x, "y": x + (0.1 + x) * rng.normal(size=len(x)), "w": weights})
        table = di.IsotonicRegression(weights="w", **options).fit(frame, "y").summary()
        level_weights = weights * ((table.x_low.to_numpy()[:, None] <= x) & (x <= table.x_high.to_numpy()[:, None]))
        true_means = level_weights @ x / level_weights.sum(axis=1)
        misses += list((table.ci_lower > true_means) | (table.ci_upper < true_means))
    assert_error_rate(misses, min_rate=0.03)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_format_1_weights_load_as_frequencies(estimator):
    directory = Path(__file__).parents[1] / "results" / "saved" / "v1"
    assert di.load(directory / "options" / f"{estimator.__name__}-weights.json").weight_type == "frequency"
    assert di.load(directory / f"{estimator.__name__}.json").weight_type == "sampling"
