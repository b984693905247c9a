"""Seeded simulations of the tests of independent rows. `make validate` has those on real tables."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dask_distinf as di
from support.calibration import assert_error_rate
from support.layouts import split_sorted
from support.means_data import make_vector_dataset, simulate_rejections


def compute_noisy_group_pvalue(rng, row_count, p, shift=0.0, **options):
    """A quarter of the rows form the second group, which has three times the standard deviation."""
    is_second = np.arange(row_count) % 4 == 0
    X = rng.normal(size=(row_count, p)) * (1 + 2 * is_second[:, None]) + shift * is_second[:, None]
    return di.mean_test(make_vector_dataset(X, g=is_second), by="g", **options).pvalue


@pytest.mark.parametrize(
    ("row_count", "p", "method", "shift"), [(400, 5, "auto", 0.7), (120, 40, "auto", 0.7), (400, 40, "buckets", 0.4)]
)
def test_size_and_power_when_smaller_group_is_noisier(row_count, p, method, shift):
    assert_error_rate(simulate_rejections(lambda rng: compute_noisy_group_pvalue(rng, row_count, p, method=method)))
    detections = simulate_rejections(
        lambda rng: compute_noisy_group_pvalue(rng, row_count, p, shift, method=method), 20
    )
    assert detections.mean() >= 0.8


@pytest.mark.parametrize("method", ["auto", "buckets"])
@pytest.mark.parametrize("case", ["sorted factor", "sparse binary", "lognormal"])
def test_one_wide_sample_keeps_its_size(case, method):
    def compute_pvalue(rng):
        if case == "sorted factor":
            X = np.sort(rng.normal(size=(150, 1)), axis=0) + 0.6 * rng.normal(size=(150, 40))
        else:
            X = rng.lognormal(size=(150, 40)) if case == "lognormal" else rng.random((150, 40)) < 0.05
        mean = {"sorted factor": 0, "sparse binary": 0.05, "lognormal": np.exp(0.5)}[case]
        return di.mean_test(make_vector_dataset(X), mean, method=method, random_state=int(rng.integers(1000))).pvalue

    assert_error_rate(simulate_rejections(compute_pvalue), min_rate=0.02)


def test_rare_outliers_in_a_contrast_keep_the_size_where_hotelling_does_not():
    def compute_pvalue(rng, method):
        length = rng.normal(size=500)
        width = length + 0.01 * rng.normal(size=500) + 3 * (rng.random(500) < 0.001)
        return di.mean_test(make_vector_dataset(np.column_stack([length, width])), [0, 0.003], method=method).pvalue

    assert simulate_rejections(lambda rng: compute_pvalue(rng, "hotelling"), 40).mean() > 0.4
    assert_error_rate(simulate_rejections(lambda rng: compute_pvalue(rng, "auto")), min_rate=0.02)


@pytest.mark.parametrize("shift", [np.full(20, 0.06), np.eye(20)[0] * 0.24], ids=["dense", "sparse"])
def test_one_sample_default_has_power_of_hotelling(shift):
    def estimate_power(method):
        return simulate_rejections(
            lambda rng: di.mean_test(make_vector_dataset(rng.normal(size=(300, 20)) + shift), method=method).pvalue, 100
        ).mean()

    assert estimate_power("auto") > estimate_power("hotelling") - 0.1


def test_small_skewed_sample_keeps_its_size_and_coverage():
    def draw_dataset(rng):
        return make_vector_dataset(rng.lognormal(size=(50, 10)) - np.exp(0.5))

    assert (
        simulate_rejections(lambda rng: di.mean_test(draw_dataset(rng), method="hotelling").pvalue, 100).mean() > 0.15
    )
    assert_error_rate(simulate_rejections(lambda rng: di.mean_test(draw_dataset(rng)).pvalue), min_rate=0.02)
    tables = [di.estimate_mean(draw_dataset(np.random.default_rng(seed))).summary() for seed in range(100)]
    assert_error_rate(pd.concat(tables).eval("ci_lower > 0 or ci_upper < 0"))


def test_skewed_columns_and_rare_indicators_keep_the_size_where_welch_does_not():
    def compute_pvalue(rng, method):
        refunds = rng.exponential(size=2000) * (rng.random(2000) < 0.003)
        X = np.column_stack([rng.lognormal(0, 1.5, 2000), refunds, rng.random((2000, 4)) < 0.004])
        return di.mean_test(make_vector_dataset(X, g=np.arange(2000) < 100), by="g", method=method).pvalue

    assert simulate_rejections(lambda rng: compute_pvalue(rng, "welch"), 20).mean() > 0.5
    assert_error_rate(simulate_rejections(lambda rng: compute_pvalue(rng, "auto")), min_rate=0.02)


def test_levels_get_exact_tests():
    frame = pd.DataFrame({"kind": ["new"] * 3 + ["old"] * 997, "window": np.repeat([1, 0], [100, 900])})
    result = di.mean_test(frame, by="window")
    tail = stats.fisher_exact([[3, 97], [0, 900]], alternative="greater").pvalue
    np.testing.assert_allclose(result.summary().p_value, 2 * tail)
    assert result.pvalue == pytest.approx(tail)
    table = di.mean_test(frame[["kind"]], {"kind=old": 0.98}).summary()
    assert table.p_value["kind=new"] == pytest.approx(2 * stats.binom.cdf(3, 1000, 0.02))
    wilson = stats.binomtest(3, 1000).proportion_ci(method="wilson")
    np.testing.assert_allclose(table.loc["kind=new", ["ci_lower", "ci_upper"]], wilson)


def test_group_without_the_rare_large_values_is_not_significant(rng):
    refunds = np.append(rng.exponential(size=20_000) * (rng.random(20_000) < 0.003), np.zeros(200))
    frame = pd.DataFrame({"refund": refunds, "window": np.repeat([0, 1], [20_000, 200])})
    assert di.mean_test(frame, by="window", method="welch").pvalue < 1e-5
    for rows in (split_sorted(frame, "refund"), di.moments(frame, "window")):
        result = di.mean_test(rows, by="window")
        assert min(result.pvalue, result.summary().p_value.min()) > 0.3
        assert result.summary().eval("ci_lower < 0 < ci_upper").all()


@pytest.mark.parametrize("by", [None, "g"])
def test_traces_test_keeps_its_size_and_has_power(by):
    def compute_pvalue(rng, shift):
        is_shifted = np.arange(100) % 2 if by else np.ones(100)
        X = rng.normal(size=(100, 50)) + shift * is_shifted[:, None]
        dataset = make_vector_dataset(X, 2, **({"g": is_shifted} if by else {}))
        return di.mean_test(dataset, by=by, method="traces").pvalue

    assert_error_rate(simulate_rejections(lambda rng: compute_pvalue(rng, 0)))
    assert simulate_rejections(lambda rng: compute_pvalue(rng, 0.22 if by else 0.11), 20).mean() > 0.8


def test_blocks_restore_the_size_on_autocorrelated_rows():
    def compute_pvalue(rng, **options):
        noise = rng.normal(size=(2001, 10))
        return di.mean_test(make_vector_dataset(noise[1:] + noise[:-1]), method="buckets", **options).pvalue

    assert simulate_rejections(compute_pvalue, 20).mean() > 0.4
    assert_error_rate(simulate_rejections(lambda rng: compute_pvalue(rng, block_rows=50)))


def test_skewness_correction_is_equal_for_every_input_form(rng):
    x = np.exp(1.2 * stats.norm.ppf(np.linspace(0.005, 0.995, 60)))
    frame = pd.DataFrame({"x": x, "w": rng.integers(1, 3, 60)})
    rows = frame.loc[frame.index.repeat(frame.w), ["x"]].reset_index(drop=True)
    estimate = di.estimate_mean(split_sorted(rows, "x"))
    mu0 = estimate.summary().ci_upper["x"]
    assert mu0 > stats.ttest_1samp(rows.x, 0).confidence_interval().high
    assert "extreme rows dominate the variance of 'x'" in estimate.describe().findings[1]
    weighted = di.mean_test(frame, mu0, weights="w", weight_type="frequency")
    for result in (di.mean_test(split_sorted(rows, "x"), mu0), weighted):
        assert (result.pvalue, result.summary().p_value["x"]) == pytest.approx((0.05, 0.05))
        assert result.communication.rounds == 1
        assert "extreme rows" in result.notes[1]
    assert di.mean_test(rows, mu0, method="buckets").summary().p_value["x"] == pytest.approx(0.05)
    assert "no skewness" in di.mean_test(di.moments(rows), mu0).notes[1]
