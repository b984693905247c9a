"""The coverage of `QuantileRegression`. To save time, one fit holds many independent two-group experiments."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtri

import dask_distinf as di
from support.calibration import assert_error_rate

EXPERIMENT_COUNT = 20
FIT_COUNT = 30


def simulate_differences(draw_target, arm_size, **options):
    """Return a row of the summary for each experiment. `draw_target` maps the rows' arms to their targets."""
    experiment = np.arange(EXPERIMENT_COUNT).repeat(2 * arm_size)
    arm = np.tile(np.repeat([0, 1], arm_size), EXPERIMENT_COUNT)
    frame = pd.DataFrame(np.eye(EXPERIMENT_COUNT)[experiment] * arm[:, None]).add_prefix("arm")
    frame["experiment"] = experiment.astype(str)
    if "cluster" in options:
        frame["id"] = np.arange(len(frame)) // 10
    tables = [di.QuantileRegression(**options).fit(frame, draw_target(arm)).summary() for _ in range(FIT_COUNT)]
    return pd.concat(tables).filter(like="arm", axis="index")


def find_misses(table, expected):
    return (table.ci_lower > expected + 1e-6) | (table.ci_upper < expected - 1e-6)


@pytest.mark.parametrize(
    ("draw_target", "expected", "max_length"),
    [
        (lambda rng, arm: rng.poisson(2.2 + 0.5 * arm), 1, 3),
        (lambda rng, arm: rng.poisson(3.67, len(arm)), 0, 4),
        (lambda rng, arm: rng.poisson(30.6, len(arm)), 0, 5),
        (lambda rng, arm: rng.choice([1, 1.5, 10, 20], len(arm)), 0, 30),
        (lambda rng, arm: (rng.random(len(arm)) < 0.5) * rng.exponential(size=len(arm)), 0, 1),
    ],
    ids=["one arm at an edge", "counts", "large counts", "few values", "half zeros"],
)
def test_median_at_edge_of_tied_value_is_covered(rng, draw_target, expected, max_length):
    """The sample medians fall on either side of the edge by chance. Intervals that span the gap are conservative."""
    table = simulate_differences(lambda arm: draw_target(rng, arm), arm_size=200)
    assert_error_rate(find_misses(table, expected), min_rate=0.002)
    assert (table.ci_upper - table.ci_lower).median() < max_length


def test_skewed_tail_is_covered_in_groups_on_different_scales(rng):
    scales = (10.0 ** np.linspace(0, 3, EXPERIMENT_COUNT)).repeat(400)
    table = simulate_differences(lambda arm: scales * (1 + arm) * rng.lognormal(0, 1.5, len(arm)), 200, quantile=0.9)
    expected = np.tile(scales[::400], FIT_COUNT) * np.exp(1.5 * ndtri(0.9))
    assert_error_rate(find_misses(table, expected), min_rate=0.02)


@pytest.mark.parametrize("quantile", [0.5, 0.8])
def test_cluster_level_effect_is_covered(rng, quantile):
    def draw_target(arm):
        return rng.normal(size=len(arm) // 10).repeat(10) + rng.normal(size=len(arm))

    table = simulate_differences(draw_target, arm_size=200, quantile=quantile, cluster="id")
    assert_error_rate(find_misses(table, 0), min_rate=0.03)


def test_intervals_and_bands_cover_under_heteroskedasticity(rng):
    quantiles = [0.2, 0.4, 0.6, 0.8]
    expected = np.outer(ndtri(quantiles), np.eye(10)[0]) * 2 + np.ones(10)
    interval_misses = []
    band_misses = []
    for _ in range(60):
        X = rng.random((1000, 10))
        y = X.sum(axis=1) + (1 + 2 * X[:, 0]) * rng.normal(size=1000)
        table = di.QuantileRegression(quantile=quantiles).fit(X, y).process().drop("intercept", level="feature")
        interval_misses.append(find_misses(table, expected.ravel()).loc[0.8])
        is_covered = (table.band_lower < expected.ravel()) & (expected.ravel() < table.band_upper)
        band_misses.append(~is_covered.groupby("feature").all())
    assert_error_rate(interval_misses, min_rate=0.03)
    assert_error_rate(band_misses, min_rate=0.03)


def test_extreme_quantile_of_skewed_target_is_covered(rng):
    expected = np.exp(ndtri(0.99)) * np.eye(6)[0]
    misses = []
    for _ in range(100):
        X = rng.random((5000, 6))
        table = di.QuantileRegression(quantile=0.99).fit(X, (1 + X[:, 0]) * rng.lognormal(size=5000)).summary()
        misses.append(find_misses(table[1:], expected))
    assert_error_rate(misses, min_rate=0.015)
