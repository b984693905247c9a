import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from scipy import stats

import dask_distinf as di
from dask_distinf.numerics.dither import BitReader, BitWriter, read_vector, write_vector
from dask_distinf.numerics.gray import GrayCode
from support.calibration import assert_error_rate
from support.layouts import split_evenly, split_sorted
from support.means_data import make_vector_dataset, simulate_rejections


def round_trip(values, bits, seed):
    writer = BitWriter()
    write_vector(writer, values, bits, np.random.default_rng(seed))
    message = writer.to_bytes()
    return message, read_vector(BitReader(message), len(values), bits, np.random.default_rng(seed))


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=40), st.integers(0, 600))
def test_vector_fits_its_bits_with_error_of_at_most_half_a_step(values, extra_bits):
    bits = 8 + len(values) + extra_bits
    message, (decoded, noise) = round_trip(np.array(values), bits, 0)
    assert len(message) <= -(-bits // 8)
    assert (np.abs(decoded - values) <= np.sqrt(noise) * np.sqrt(3) * (1 + 1e-6)).all()


@pytest.mark.parametrize("bits", [14, 20, 60])
def test_rounding_is_unbiased_with_the_stated_variance(rng, bits):
    values = np.append(rng.normal(size=11), 40)
    decoded, noise = np.array([round_trip(values, bits, seed)[1] for seed in range(600)]).transpose(1, 0, 2)
    assert (np.abs(decoded.mean(axis=0) - values) < 4 * np.sqrt(noise.mean(axis=0) / 600)).all()
    ratios = decoded.var(axis=0) / noise.mean(axis=0)
    assert (ratios < 1.25).all()
    assert bits < 20 or (ratios > 0.75).all()


def test_intervals_without_budget_equal_student_intervals(rng):
    frame = pd.DataFrame(rng.normal(size=(50, 3)))
    for rows in (split_sorted(frame, 0), di.moments(frame)):
        table = di.estimate_mean(rows).summary()
        np.testing.assert_allclose(table[["ci_lower", "ci_upper"]].T, stats.ttest_1samp(frame, 0).confidence_interval())


def test_eight_bits_a_column_add_under_two_percent(rng):
    X = rng.normal(size=(5000, 40)) * np.logspace(-8, 8, 40) + 1e9 * (np.arange(40) > 20)
    result = di.estimate_mean(make_vector_dataset(X, 10), budget_bits=8 * 40)
    errors = X.std(axis=0) / np.sqrt(5000)
    assert 8 * result.communication.most_up <= 8 * 40
    assert np.mean(((result.estimates - X[0] - (X - X[0]).mean(axis=0)) / errors) ** 2) < 0.02
    np.testing.assert_allclose(result.summary().std_error, errors, rtol=0.05)


@pytest.mark.parametrize("bits", [64, 200, 400])
@pytest.mark.parametrize("order", ["random", "sorted"])
def test_intervals_cover_under_any_budget_and_layout(rng, bits, order):
    misses = []
    for seed in range(30):
        X = rng.normal(size=(600, 50))
        X = X[X[:, 0].argsort()] if order == "sorted" else X
        dataset = make_vector_dataset(X, [0, 1, 100, 200, 330, 450])
        result = di.estimate_mean(dataset, budget_bits=bits, random_state=seed)
        assert 8 * result.communication.most_up <= bits
        misses.append(result.summary().eval("ci_lower > 0 or ci_upper < 0"))
    assert_error_rate(misses, min_rate=None if bits == 400 else 0)


def test_left_out_rows_are_counted_within_the_budget_and_the_result_is_saved(rng, tmp_path):
    frame = pd.DataFrame(rng.normal(size=(300, 4)), columns=list("abcd"))
    frame.loc[[3, 200], "c"] = np.nan
    with pytest.warns(di.MissingValuesWarning, match="2 in 'c'"):
        di.estimate_mean(split_evenly(frame, 3), budget_bits=128).save(tmp_path / "means.json")
    result = di.load(tmp_path / "means.json")
    np.testing.assert_allclose(result.estimates, frame.dropna().mean(), atol=0.005)
    assert "128 bits" in result.describe().findings[1]
    assert result.communication.most_up <= 16


def test_cai_wei_error_follows_each_regime_and_intervals_cover(rng):
    options = {"method": "cai_wei", "bounds": (0, 1), "sigma": 2**-7, "machine_rows": 4, "check_layout": False}
    squared_errors = []
    for partition_count, column_bits in [(4, 1), (16, 1), (16, 6)]:
        means = rng.random(600)
        X = means + rng.normal(size=(4 * partition_count, 600)) * 2**-7
        result = di.estimate_mean(make_vector_dataset(X, partition_count), budget_bits=600 * column_bits, **options)
        table = result.summary()
        assert 8 * result.communication.most_up == 600 * column_bits
        assert_error_rate((means < table.ci_lower) | (means > table.ci_upper), min_rate=0)
        squared_errors.append(np.mean((result.estimates - means) ** 2) * 4**8)
    assert squared_errors[0] == pytest.approx(256 / 12, rel=0.35)
    assert squared_errors[1] < 2
    assert squared_errors[2] < 2.5 / 16


def test_cai_wei_accepts_unequal_partitions_and_validates_assumptions(rng):
    X = rng.normal(3, 1, size=(4000, 2))
    options = {"method": "cai_wei", "bounds": (0, 10), "sigma": 1}
    parts = [0, 1, 30, 500, 1500, 2200]
    result = di.estimate_mean(make_vector_dataset(X, parts), budget_bits=48, check_layout=False, **options)
    np.testing.assert_allclose(result.estimates, X.mean(axis=0), atol=0.03)
    assert result.communication.most_up <= 6
    with pytest.raises(di.LimitError, match="method='dither'"):
        di.estimate_mean(make_vector_dataset(X, parts), budget_bits=48, **options)
    with pytest.raises(di.LayoutError):
        di.estimate_mean(make_vector_dataset(np.sort(X, axis=0), parts), budget_bits=4000, **options)
    with pytest.raises(di.DataError, match="outside bounds"):
        di.estimate_mean(make_vector_dataset(X + 10, parts), budget_bits=4000, **options)


@pytest.mark.parametrize("by", [None, "g"])
def test_each_budget_is_respected_and_selects_a_method(rng, by):
    X = rng.normal(size=(3000, 60))
    groups = {"g": np.arange(3000) % 3 > 0} if by else {}
    X += 0.15 * groups.get("g", np.ones(3000))[:, None]
    methods = []
    for bits in [*range(152, 1400, 112), 10**4, 10**6]:
        result = di.mean_test(make_vector_dataset(X, [0, 1, 700, 1400, 2000], **groups), by=by, budget_bits=bits)
        assert 8 * result.communication.most_up <= bits
        assert result.pvalue < 1e-4
        methods.append(result.method)
    assert list(dict.fromkeys(methods))[-3:] == ["signs", "sums", "welch" if by else "max_sum"]
    assert result.pvalue == pytest.approx(di.mean_test(make_vector_dataset(X, **groups), by=by).pvalue)


@pytest.mark.parametrize(("bits", "method"), [(40, "scalar"), (160, "signs"), (800, "sums")])
def test_budgeted_tests_keep_their_size_on_sorted_skewed_rows(bits, method):
    def compute_pvalue(rng):
        X = rng.exponential(size=(120, 64)) - 1 + rng.exponential(size=(120, 1)) - 1
        dataset = make_vector_dataset(X[X[:, 0].argsort()], 3)
        result = di.mean_test(dataset, budget_bits=bits, random_state=int(rng.integers(1000)))
        assert result.method == method
        return result.pvalue

    assert_error_rate(simulate_rejections(compute_pvalue), min_rate=0)  # They are conservative on sorted rows.


def test_method_that_exceeds_budget_is_refused(rng):
    frame = pd.DataFrame(rng.normal(size=(300, 20)))
    for options in [{"budget_bits": 16}, {"budget_bits": 4000, "method": "hotelling"}]:
        with pytest.raises(di.LimitError, match="too small"):
            di.mean_test(split_evenly(frame, 3), **options)
    with pytest.raises(di.LimitError, match="too small"):
        di.mean_test(split_evenly(frame, 3), method="dc_hotelling", budget_bits=400)
    assert (
        di.mean_test(split_evenly(frame, 3), method="dc_hotelling", budget_bits=400, check_layout=False).pvalue > 0.01
    )
    with pytest.raises(di.DataError, match="'kind' holds text"):
        di.estimate_mean(split_evenly(frame.assign(kind="a"), 3), budget_bits=400)


def test_budgets_are_respected_on_a_dask_cluster(rng, client):
    rows = split_sorted(pd.DataFrame(rng.normal(size=(400, 30))).assign(week=np.repeat(["a", "b"], 200)), "week")
    for bits in (200, 2000):
        result = di.mean_test(rows, by="week", budget_bits=bits)
        assert result.groups == ("a", "b")
        assert 8 * result.communication.most_up <= bits
        assert "'a' and 'b'" in result.describe().findings[0]


def test_cai_wei_covers_where_the_bits_just_complete_the_gray_code(rng):
    means = rng.random(1500)
    std_error = 2.0**-6
    code = GrayCode(np.full(6, std_error), bits=1500, size=1500)
    _, _, lower, upper = code.decode([code.encode(k, rng.normal(means, std_error)) for k in range(6)], 1.96)
    assert_error_rate((means < lower) | (means > upper), min_rate=0.02)
