"""The truncated distributions and their pivots, against arithmetic at 60 digits and plain quadrature."""

import math

import mpmath
import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats
from scipy.integrate import quad

from dask_distinf.numerics.pivots import EqualTailed, Unbiased, apply_pivot, compute_log_probabilities
from dask_distinf.numerics.regions import (
    intersect_regions,
    solve_quadratic_inequalities,
    solve_trigonometric_inequalities,
)
from dask_distinf.numerics.studentized import Studentized, TruncatedChi, TruncatedT, average_over_scale, log_t_sf
from dask_distinf.numerics.truncated import BlurredNormal, TruncatedNormal

INF = math.inf
REGIONS = [[(-INF, INF)], [(-1e-3, INF)], [(-1e-6, 2e-6)], [(-INF, -7), (-0.5, 3), (40, 41)], [(-9997, 0.01)]]


@mpmath.workdps(60)
def compute_exact_log_probabilities(region, mean):
    def mass(side):
        ends = [sorted([mpmath.mpf(a) - mean, mpmath.mpf(b) - mean]) for a, b in intersect_regions(region, [side])]
        return sum(mpmath.ncdf(b) - mpmath.ncdf(a) if a < 0 else mpmath.ncdf(-a) - mpmath.ncdf(-b) for a, b in ends)

    lower = mass((-INF, 0))
    upper = mass((0, INF))
    return float(mpmath.log(lower / (lower + upper))), float(mpmath.log(upper / (lower + upper)))


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize("mean", [0.0, 0.3, -2.5, 29.0, -35.0, 1e4, -1e4])
def test_tails_keep_their_digits(region, mean):
    distribution = TruncatedNormal(region)
    expected = compute_exact_log_probabilities(region, mean)
    np.testing.assert_allclose(compute_log_probabilities(distribution, mean), expected, rtol=1e-8, atol=1e-9)
    np.testing.assert_allclose(
        [distribution.integrate(mean, -INF, 0)[0], distribution.integrate(mean, 0, INF)[0]],
        distribution.compute_log_tails(mean),
        rtol=1e-7,
        atol=1e-7,
    )


@pytest.mark.parametrize("region", REGIONS)
def test_interval_ends_have_the_stated_tails_although_only_a_window_is_searched(region):
    actual = apply_pivot(lambda window: intersect_regions(region, [window]), -1e4, EqualTailed(0.9))
    tails = [compute_exact_log_probabilities(region, mean)[1] for mean in actual[1:]]
    np.testing.assert_allclose(np.exp(tails), [0.05, 0.95, 0.5], rtol=1e-7)
    assert actual.log_p_value == pytest.approx(math.log(2) + min(compute_exact_log_probabilities(region, -1e4)))


def test_the_window_widens_to_find_a_far_part_that_matters():
    region = [(-INF, -60.0), (-0.01, INF)]
    assert apply_pivot(lambda window: intersect_regions(region, [window]), -3, EqualTailed()).lower == pytest.approx(
        -30, abs=0.1
    )


def test_one_sided_answers_are_halves_of_the_two_sided_one():
    distribution = TruncatedNormal([(-0.5, 3)])
    both = EqualTailed(0.9)(distribution, -3)
    greater = EqualTailed(0.95, "greater")(distribution, -3)
    less = EqualTailed(0.95, "less")(distribution, -3)
    assert (greater.lower, greater.upper, less.lower, less.upper) == pytest.approx((both.lower, INF, -INF, both.upper))
    assert np.exp([greater.log_p_value, less.log_p_value]) @ [[2, 1], [0, 1]] == pytest.approx([np.exp(both[0]), 1])


@pytest.mark.parametrize("blur", [0.01, 0.5, 3.0])
@pytest.mark.parametrize("mean", [-6.0, 0.5])
def test_blurred_distribution_equals_its_integral(blur, mean):
    region = [(-INF, -5), (-0.3, 2)]

    def density(x):
        return stats.norm.pdf(x - mean) * sum(np.diff(stats.norm.cdf(interval, x, blur))[0] for interval in region)

    lower, upper = (
        quad(density, *side, points=points, epsabs=0)[0] for side, points in [((-20, 0), [-5, -0.3]), ((0, 20), [2])]
    )
    actual = np.exp(compute_log_probabilities(BlurredNormal(region, blur), mean))
    np.testing.assert_allclose(actual, np.array([lower, upper]) / (lower + upper), rtol=1e-6)


@pytest.mark.parametrize("region", [[(-0.3, INF)], [(-INF, -6), (-1, 2)], [(-1e-3, 4)]])
def test_umau_ends_meet_the_condition_of_unbiasedness(region):
    actual = Unbiased(0.9)(TruncatedNormal(region), -3)
    for mean, side in [(actual.lower, 1), (actual.upper, -1)]:
        edges = np.concatenate([np.linspace(max(a, -25), min(b, 25), 20_001) for a, b in region])
        edges = np.union1d(edges, np.linspace(-1e-3, 0.02, 42_001))
        x = (edges[1:] + edges[:-1]) / 2
        inside = sum((a < x) & (x < b) for a, b in region) > 0
        x, log_mass = x[inside], (np.log(np.diff(edges)) + mean * x - x**2 / 2)[inside]
        x = (side * x)[::side]
        mass = np.exp(log_mass - log_mass.max())[::side]
        mass /= mass.sum()
        below = mass.cumsum()
        accepted = np.clip((below - (below[x < 0][-1] - 0.9)) / np.maximum(mass, 1e-300), 0, 1) * (x < 0) * mass
        assert accepted.sum() == pytest.approx(0.9)
        assert abs(accepted @ (x - mass @ x)) < 2e-3 * np.sqrt(mass @ (x - mass @ x) ** 2)


def test_without_truncation_each_distribution_is_the_usual_one():
    assert Unbiased(0.9)(TruncatedNormal([(-INF, INF)]), -2) == pytest.approx(
        (math.log(2 * stats.norm.sf(2)), *stats.norm.interval(0.9), 0), abs=1e-6
    )
    actual = EqualTailed(0.9)(TruncatedT([np.array([[1.0, 0, 0]])], 5, 1e5), -2)
    assert actual == pytest.approx((math.log(2 * stats.t.sf(2, 5)), *stats.t.interval(0.9, 5), 0), abs=1e-6)
    assert TruncatedChi([(-3, INF)], 4, 3).log_p_value() == pytest.approx(stats.chi.logsf(3, 4))


@mpmath.workdps(60)
def test_t_and_chi_tails_stay_accurate_where_floats_underflow():
    for t, df in [(60, 5000), (1e4, 300)]:
        expected = mpmath.betainc(df / 2, 0.5, 0, df / (df + mpmath.mpf(t) ** 2), regularized=True) / 2
        assert log_t_sf(t, df) == pytest.approx(float(mpmath.log(expected)), rel=1e-10)
    expected = mpmath.gammainc(3.5, 100**2 / 2) / mpmath.gammainc(3.5, 99**2 / 2)
    assert TruncatedChi([(-1, INF)], 7, 100).log_p_value() == pytest.approx(float(mpmath.log(expected)))


@given(st.lists(st.tuples(st.integers(-2, 9), st.integers(-4, 4), st.integers(-2, 4)), min_size=1, max_size=5))
def test_regions_hold_the_points_that_meet_every_inequality(rows):
    rows = np.array(rows, float)
    t = np.linspace(-1.5, 1.5, 300) + 1e-4
    for region, basis in [
        (solve_quadratic_inequalities(rows), [t**0, t, t**2]),
        (solve_trigonometric_inequalities(rows), [t**0, np.sin(t), np.cos(t)]),
    ]:
        inside = sum(((a <= t) & (t <= b) for a, b in region), np.zeros(len(t)))
        np.testing.assert_array_equal(inside, (rows @ basis >= 0).all(axis=0))


@pytest.mark.parametrize("df", [2, 11, 300])
def test_averaging_over_the_scale_gives_t_and_f_distributions(df):
    for z in 3, 300:
        expected = math.log(2) + log_t_sf(z, df), *stats.t.interval(0.9, df), 0
        for pivot in EqualTailed(0.9), Unbiased(0.9):
            assert apply_pivot(lambda window: [window], -z, pivot, df=df) == pytest.approx(expected, rel=2e-3, abs=1e-6)
    joint = average_over_scale(TruncatedChi([(-4, INF)], 3, 4).log_p_value, df)
    assert joint == pytest.approx(stats.f.logsf(16 / 3, 3, df), rel=2e-3)


@pytest.mark.parametrize("distribution", [TruncatedNormal([(-INF, -7), (-0.1, 2)]), BlurredNormal([(-0.3, INF)], 0.5)])
@pytest.mark.parametrize("mean", [-8.0, -3.4, -0.5, 2.0])
def test_a_studentized_tail_equals_its_integral(distribution, mean):
    def weighted(f):
        return stats.chi.pdf(f, 11, scale=11**-0.5) * np.exp(
            compute_log_probabilities(distribution.rescale(f), mean * f)[1]
        )

    assert np.exp(Studentized(distribution, 11).compute_log_tails(mean)[1]) == pytest.approx(
        quad(weighted, 1e-3, 3)[0], rel=2e-3
    )


def test_tiny_interval_adds_nothing_to_a_blurred_distribution():
    with_tiny_interval = BlurredNormal([(-0.3, np.nextafter(-0.3, 0)), (-0.1, 3)], 0.6)
    assert with_tiny_interval.compute_log_tails(-1) == pytest.approx(
        BlurredNormal([(-0.1, 3)], 0.6).compute_log_tails(-1)
    )
