"""Anytime-valid intervals."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from scipy import integrate, stats

import dask_distinf as di
from dask_distinf.numerics.confidence_sequence import ConfidenceSequence
from support.calibration import assert_error_rate
from support.methods import make_rows


@pytest.mark.parametrize(("statistic", "df"), [(3.0, 8.0), (4.0, 60.0)])
def test_p_value_is_the_inverse_of_the_averaged_likelihood_ratio(statistic, df):
    prior = stats.norm(scale=np.sqrt(8.2 * 300 / 1000))  # Of the noncentrality.
    evidence = integrate.quad(lambda shift: stats.nct.pdf(statistic, df, shift) * prior.pdf(shift), -8, 16)[0]
    log_p_value = ConfidenceSequence(300, 1000).compute_log_p_values(np.array(statistic), np.array(df))
    assert np.exp(log_p_value) == pytest.approx(stats.t.pdf(statistic, df) / evidence, rel=1e-5)


@given(row_count=st.integers(50, 10**9), df=st.floats(1, 1e12), confidence_level=st.floats(0.5, 0.9999))
def test_interval_inverts_the_test(row_count, df, confidence_level):
    sequence = ConfidenceSequence(row_count, 10_000)
    critical_value = sequence.compute_critical_values(np.array(df), confidence_level)
    p_value = np.exp(sequence.compute_log_p_values(np.minimum(critical_value, 1e150), np.array(df)))
    if np.isfinite(critical_value):
        assert p_value == pytest.approx(1 - confidence_level, rel=1e-5)
    else:
        assert p_value >= (1 - confidence_level) * (1 - 1e-9)


def test_null_that_is_retested_every_night_is_rarely_rejected(rng):
    """Skewed rows, 100 a night for a year, in 1,000 experiments."""
    values = rng.standard_exponential((1000, 365, 100), dtype=np.float32) - 1
    row_counts = 100 * np.arange(1, 366)
    means = values.sum(axis=2).cumsum(axis=1) / row_counts
    variances = (values**2).sum(axis=2).cumsum(axis=1) / row_counts - means**2
    statistics = np.abs(means) / np.sqrt(variances / (row_counts - 1))
    critical_values = [ConfidenceSequence(n, 3000).compute_critical_values(np.array(n - 1), 0.95) for n in row_counts]
    assert_error_rate((statistics > critical_values).any(axis=1), min_rate=0.02)
    assert (statistics > 1.96).any(axis=1).mean() > 0.4


@pytest.mark.parametrize("options", [{}, {"family": "binomial"}])
def test_option_widens_the_intervals_and_is_saved(tmp_path, options):
    frame = make_rows(5000)[["a", "shop", "late"]]
    fixed = di.GLM(**options).fit(frame, "late").summary()
    di.GLM(anytime_rows=5000, **options).fit(frame, "late").save(tmp_path / "fit.json")
    loaded = di.load(tmp_path / "fit.json")
    anytime = loaded.summary()
    pd.testing.assert_frame_equal(anytime[["estimate", "std_error"]], fixed[["estimate", "std_error"]])
    np.testing.assert_allclose((anytime.ci_upper - anytime.estimate) / anytime.std_error, 3.04, atol=0.03)
    assert list(anytime.p_value < 0.05) == list(anytime.ci_lower * anytime.ci_upper > 0)
    assert any("anytime-valid" in text for text in loaded.describe().assumptions)
