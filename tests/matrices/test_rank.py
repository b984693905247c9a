import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from sklearn.decomposition import FactorAnalysis

import dask_distinf as di
from dask_distinf.matrices.rank import apply_stopping_rule
from support.calibration import assert_error_rate
from support.layouts import split_sorted


def make_frame(rng, row_count, column_count, rank, noise_levels=1.0):
    signal = 2 * rng.normal(size=(row_count, rank)) @ rng.normal(size=(rank, column_count))
    return pd.DataFrame(signal + noise_levels * rng.normal(size=signal.shape)).add_prefix("c")


@pytest.mark.parametrize("shape", [(30, 5), (5, 12)])
def test_p_values_equal_the_integral_over_singular_values(rng, shape):
    X = 1.5 * rng.normal(size=shape)
    singular_values = np.linalg.svd(X, compute_uv=False)
    edges = [40, *singular_values, 0]
    expected = []
    for k in range(5):

        def compute_density(z, k=k):
            repulsion = np.abs(z**2 - np.delete(singular_values, k) ** 2).prod()
            return np.exp(-(z**2) / 4.5) * z ** abs(shape[0] - shape[1]) * repulsion

        above, below = (integrate.quad(compute_density, edges[j + 1], edges[j])[0] for j in (k, k + 1))
        expected.append(above / (above + below))
    summary = di.rank_test(X, sigma=1.5, center=False, stop="forward").summary()
    np.testing.assert_allclose(summary.p_value, expected, rtol=1e-7)
    np.testing.assert_allclose(summary.singular_value, singular_values / 1.5)


@pytest.mark.parametrize("sigma", [1.0, "equal"])
def test_p_values_are_uniform_at_the_true_rank(rng, sigma):
    results = [di.rank_test(make_frame(rng, 40, 6, 1), sigma=sigma, stop="strong", max_rank=2) for _ in range(200)]
    assert stats.kstest([np.exp(result.log_pvalues[1]) for result in results], "uniform").pvalue > 0.01


def test_independent_columns_with_rare_large_values_have_rank_zero(rng):
    arrays = [(rng.random((400, 12)) < 0.015) * rng.lognormal(size=(400, 12)) for _ in range(600)]
    arrays = [X[:, X.any(axis=0)] for X in arrays]
    assert_error_rate([di.rank_test(X, max_rank=1).rank > 0 for X in arrays], min_rate=0)
    assert np.mean([di.rank_test(di.moments(X), max_rank=1).rank > 0 for X in arrays[:100]]) > 0.2


def test_a_signal_under_heavy_tailed_noise_is_detected(rng):
    frames = [make_frame(rng, 1000, 10, 2, 0) + rng.lognormal(size=(1000, 10)) for _ in range(30)]
    assert np.mean([di.rank_test(frame).rank == 2 for frame in frames]) > 0.85


def test_frequency_weights_equal_repeated_rows(rng):
    frame = make_frame(rng, 300, 6, 1, rng.lognormal(size=(300, 6)))
    counts = rng.integers(1, 4, len(frame))
    weighted = di.rank_test(frame.assign(w=counts), weights="w")
    pd.testing.assert_frame_equal(weighted.summary(), di.rank_test(frame.loc[frame.index.repeat(counts)]).summary())


def test_unequal_noise_misleads_only_the_test_that_assumes_it_equal(rng):
    frames = [make_frame(rng, 1000, 8, 2, rng.uniform(0.5, 2, 8)) for _ in range(60)]
    assert np.mean([di.rank_test(frame).rank == 2 for frame in frames]) > 0.88
    assert di.rank_test((frames[0] - frames[0].mean()) / frames[0].std(), sigma="equal").rank > 2


@pytest.mark.parametrize(("row_count", "column_count"), [(500, 12), (600, 120)])
def test_noise_levels_match_scikit_learn_factor_analysis(rng, row_count, column_count):
    frame = make_frame(rng, row_count, column_count, 2, rng.uniform(2, 4, column_count))
    peer = FactorAnalysis(2, tol=1e-9, svd_method="lapack", max_iter=5000).fit(frame)
    np.testing.assert_allclose(di.rank_test(frame).noise_levels ** 2, peer.noise_variance_, rtol=5e-3)


@pytest.mark.parametrize("convert", [lambda frame: frame, di.moments], ids=["rows", "moments"])
def test_result_is_invariant_to_layout_and_units(rng, tmp_path, convert):
    frame = make_frame(rng, 500, 8, 2)
    rescaled = split_sorted(frame.assign(c0=frame.c0 * 1e8, c1=frame.c1 + 1e9, flat=-0.0018), "c2")
    di.rank_test(convert(rescaled)).save(tmp_path / "rank.json")
    loaded = di.load(tmp_path / "rank.json")
    pd.testing.assert_frame_equal(loaded.summary(), di.rank_test(convert(frame)).summary(), rtol=1e-3)
    assert loaded.set_aside == {"flat": "constant"}


def test_a_huge_signal_has_a_finite_log_p_value(rng):
    moments = di.moments(make_frame(rng, 300, 6, 1).assign(w=10**7), weights="w")
    result = di.rank_test(moments, sigma=1.0, max_rank=1)
    assert result.log_pvalues[0] == pytest.approx(-(result.statistic**2) / 2, rel=0.3)


def test_stopping_rules():
    log_pvalues = np.log([1e-9, 0.08, 1e-9, 0.7, 0.4])
    assert [apply_stopping_rule(log_pvalues, stop, 0.05) for stop in ("first", "strong", "forward")] == [1, 3, 3]


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda frame: frame.assign(g=["u", "v"] * 10), {}, "'g'"),
        (lambda frame: frame[:5], {}, 'sigma="equal"'),
        (lambda frame: frame[["c0"]], {}, "two columns"),
        (lambda frame: frame, {"sigma": {"c0": 1.0}}, "'c1'"),
    ],
)
def test_invalid_input_is_explained(rng, transform, options, message):
    with pytest.raises(di.DistInfError, match=message):
        di.rank_test(transform(make_frame(rng, 20, 6, 0)), **options)


def test_a_column_with_almost_no_noise_does_not_increase_the_rank(rng):
    noise_levels = np.array([1e-4, 1e-3, 1, 1, 1, 1, 1, 1])
    assert np.mean([di.rank_test(make_frame(rng, 1000, 8, 2, noise_levels)).rank == 2 for _ in range(30)]) > 0.8
