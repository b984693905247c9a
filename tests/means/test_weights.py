import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import dask_distinf as di
from support.calibration import assert_error_rate
from support.layouts import split_sorted
from support.means_data import make_vector_dataset, simulate_rejections


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame({"a": rng.normal(size=300), "b": rng.lognormal(size=300) - 1.8})
    return frame.assign(late=rng.random(300) < 0.4)


@pytest.mark.parametrize("options", [{"by": "late"}, {"cluster": "id"}, {}])
def test_frequency_weights_equal_repeated_rows(frame, rng, options):
    frame = frame.assign(id=np.arange(300) // 5)[["a", "b", *options.values()]]
    weights = rng.integers(0, 4, 300)
    expected = di.mean_test(frame.loc[frame.index.repeat(weights)], **options)
    actual = di.mean_test(frame.assign(w=weights), weights="w", weight_type="frequency", **options)
    assert actual.pvalue == pytest.approx(expected.pvalue)


def test_moments_keep_frequency_weights(frame, rng):
    frame = frame.assign(w=rng.integers(1, 4, 300))
    expected = di.mean_test(frame, by="late", weights="w", weight_type="frequency").pvalue
    assert di.mean_test(di.moments(frame, by="late", weights="w"), by="late").pvalue == pytest.approx(expected)


@pytest.mark.parametrize("weight", [1e-3, 250])
@pytest.mark.parametrize("by", [None, "late"])
def test_equal_sampling_weights_equal_no_weights(frame, weight, by):
    frame = frame if by else frame.drop(columns="late")
    expected = di.mean_test(frame, by=by)
    actual = di.mean_test(split_sorted(frame.assign(w=weight), "b"), by=by, weights="w")
    assert actual.pvalue == pytest.approx(expected.pvalue)
    pd.testing.assert_frame_equal(actual.summary(), expected.summary())


def test_sampling_weights_give_the_sandwich_error(frame, rng):
    weights = rng.lognormal(size=300) * (np.arange(300) > 20)
    table = di.estimate_mean(split_sorted(frame[["a"]].assign(w=weights), "w"), weights="w").summary()
    expected = sm.WLS(frame.a, np.ones(300), weights).fit(cov_type="HC0")
    effective_size = weights.sum() ** 2 / (weights @ weights)
    assert table.estimate["a"] == pytest.approx(expected.params.iloc[0])
    assert table.std_error["a"] == pytest.approx(expected.bse.iloc[0] * np.sqrt(effective_size / (effective_size - 1)))


@pytest.mark.parametrize("by", [None, "g"])
def test_rates_weighted_by_trials_keep_the_size(by):
    def compute_pvalue(rng):
        trials = rng.integers(50, 500, 200)
        rates = rng.binomial(trials[:, None], 0.2, (200, 3)) / trials[:, None]
        dataset = make_vector_dataset(rates - 0.2, trials=trials, **({"g": np.arange(200) % 3 > 0} if by else {}))
        return di.mean_test(dataset, by=by, weights="trials").pvalue

    assert_error_rate(simulate_rejections(compute_pvalue), min_rate=0.03)


def test_fractional_frequency_weights_are_refused(frame):
    with pytest.raises(di.DataError, match="'w'"):
        di.mean_test(frame.assign(w=0.5), weights="w", weight_type="frequency")
