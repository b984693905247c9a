import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from statsmodels.stats import multivariate

import dask_distinf as di
from dask_distinf.errors import EmptyGroupError
from support.layouts import split_sorted


@pytest.fixture
def frame(rng):
    X = rng.normal(size=(400, 4)) @ rng.normal(size=(4, 4)) + 0.1
    late = rng.random(400) < 0.3
    return pd.DataFrame(X * np.where(late, 2, 1)[:, None], columns=list("abcd")).assign(late=late)


def split_groups(frame):
    return [group.drop(columns="late") for _, group in frame.groupby("late")]


def test_one_sample_hotelling_equals_statsmodels_on_sorted_partitions(frame):
    X = frame.drop(columns="late")
    mu0 = np.array([0.1, 0.0, 0.2, 0.1])
    actual = di.mean_test(split_sorted(X, "a"), mu0, method="hotelling")
    expected = multivariate.test_mvmean(X, mu0)
    assert (actual.statistic, actual.pvalue, *actual.df) == pytest.approx((expected.t2, expected.pvalue, *expected.df))
    assert actual.communication.rounds == 1
    np.testing.assert_allclose(actual.summary().p_value, stats.ttest_1samp(X, mu0[None]).pvalue)


def test_one_sample_default_combines_student_tests(rng):
    X = rng.normal(size=(2000, 3)) + np.array([0.1, 0, 0])
    X = np.column_stack([X, rng.normal(size=(2000, 27))])
    pvalues = stats.ttest_1samp(X, 0).pvalue
    result = di.mean_test(X)
    assert result.method == "max_sum"
    assert result.statistic == pytest.approx(stats.chi2.isf(pvalues, 1).sum())
    smaller = min(30 * pvalues.min(), stats.chi2.sf(result.statistic, 30))
    assert result.pvalue == pytest.approx(1 - (1 - smaller) ** 2, rel=0.05)
    assert di.mean_test(X[:, :1]).pvalue == pytest.approx(pvalues[0])


def test_two_sample_hotelling_equals_statsmodels_from_rows_and_moments(frame):
    expected = multivariate.test_mvmean_2indep(*split_groups(frame))
    for X in (split_sorted(frame, "late"), di.moments(frame, by="late")):
        actual = di.mean_test(X, by="late", method="hotelling")
        assert (actual.statistic, actual.pvalue) == pytest.approx((expected.t2, expected.pvalue))


def test_welch_equals_scipy_on_one_column_and_in_table(frame):
    early, late = split_groups(frame)
    expected = stats.ttest_ind(late, early, equal_var=False)
    table = di.mean_test(frame, by="late").summary()
    assert di.mean_test(frame[["a", "late"]], by="late", method="welch").pvalue == pytest.approx(expected.pvalue[0])
    np.testing.assert_allclose(table.p_value, expected.pvalue)
    np.testing.assert_allclose(table[["ci_lower", "ci_upper"]].T, expected.confidence_interval())
    np.testing.assert_allclose(table.estimate / table.std_error, expected.statistic)


def test_two_sample_default_equals_krishnamoorthy_yu(frame):
    early, late = split_groups(frame)
    parts = [group.cov().to_numpy() / len(group) for group in (early, late)]
    inverse = np.linalg.inv(sum(parts))
    difference = (late.mean() - early.mean()).to_numpy()
    fractions = [(part @ inverse, len(group) - 1) for part, group in zip(parts, (early, late), strict=True)]
    df = 20 / sum(
        (np.trace(fraction @ fraction) + np.trace(fraction) ** 2) / group_df for fraction, group_df in fractions
    )
    result = di.mean_test(frame, by="late")
    assert result.method == "welch"
    assert result.pvalue == pytest.approx(
        stats.f.sf(difference @ inverse @ difference * (df - 3) / (4 * df), 4, df - 3)
    )


def test_mu0_can_be_named(frame):
    X = frame.drop(columns="late")
    assert di.mean_test(X, X.mean()[::-1]).statistic == pytest.approx(0, abs=1e-20)
    with pytest.raises(di.DistInfError, match="no mean for 'b'"):
        di.mean_test(X, {"a": 1})
    with pytest.raises(di.DistInfError, match="3 values for 4 features"):
        di.mean_test(X, [0, 0, 0])


@pytest.mark.parametrize("method", ["auto", "hotelling", "welch"])
def test_redundant_columns_are_excluded_unless_they_contradict_null(frame, method):
    extra = frame.assign(flat=-0.0018, twin=frame.a * 1e8, total=frame.a + frame.b)
    result = di.mean_test(extra, by="late", method=method)
    assert result.pvalue == pytest.approx(di.mean_test(frame, by="late", method=method).pvalue)
    assert sorted(result.set_aside) == ["flat", "total", "twin"]
    for evidence in (frame.late * 1e-9, frame.a + 0.01 * frame.late):
        assert di.mean_test(frame.assign(z=evidence), by="late", method=method).pvalue == 0
    assert di.mean_test(frame[["a"]].assign(flat=-0.0018), method=method).pvalue == 0


def test_loaded_report_names_changed_features(frame, tmp_path):
    frame["b"] += 3 * frame.late
    frame["site"] = np.where(frame.late & (frame.index % 4 == 0), "a new one", "old")
    di.mean_test(frame, by="late").save(tmp_path / "test.json")
    result = di.load(tmp_path / "test.json")
    assert result.summary().query("p_adjusted < 0.01").index.tolist() == ["b", "site=a new one", "site=old"]
    assert "'b'" in result.describe().findings[1]
    result.report(tmp_path / "report.html")


def test_three_groups_and_too_few_rows_are_refused(frame, rng):
    with pytest.raises(di.DataError, match="two groups, but gives 3"):
        di.mean_test(frame.assign(late=frame.index % 3), by="late")
    with pytest.raises(di.DataError, match="method='auto'"):
        di.mean_test(rng.normal(size=(10, 20)), method="hotelling")


def test_too_few_rows_are_refused_without_searching_for_dependent_columns(rng, monkeypatch):
    monkeypatch.delattr("dask_distinf.summaries.design.find_dependent_columns")  # It takes O(p^3) time in Python.
    for method in ("hotelling", "welch", "bracketed"):
        with pytest.raises(di.DataError, match="20 rows are too few"):
            di.mean_test(rng.normal(size=(20, 300)), method=method)


@pytest.mark.parametrize("options", [{}, {"method": "buckets"}, {"budget_bits": 500}])
def test_empty_group_raises_empty_group_error(frame, options):
    with pytest.raises(EmptyGroupError, match="gives 1: 'only'") as caught:
        di.mean_test(split_sorted(frame.assign(late="only"), "a"), by="late", **options)
    assert caught.value.nonempty_labels == ("only",)


@pytest.mark.parametrize("by", [None, "late"])
def test_tiny_numbers_are_not_treated_as_binary(frame, by):
    frame = frame if by else frame.drop(columns="late")
    tiny = frame.assign(**{name: frame[name] * 1e-14 for name in "abcd"})
    actual = di.mean_test(tiny, 0 if by else 1e-15, by=by)
    expected = di.mean_test(frame, 0 if by else 0.1, by=by)
    assert actual.pvalue == pytest.approx(expected.pvalue)
    np.testing.assert_allclose(actual.summary().p_value, expected.summary().p_value)


def test_log_p_values_stay_finite_where_p_values_underflow(rng):
    frame = pd.DataFrame({"x": rng.normal(30, 1, 1000), "flag": np.arange(1000) < 400})
    result = di.mean_test(frame, {"x": 0, "flag": 0.001})
    table = result.summary()
    assert result.pvalue == table.p_value.max() == 0
    t = table.statistic["x"]
    ones = np.arange(400, 1001)
    ratio = integrate.quad(lambda step: np.exp(stats.t.logpdf(t + step, 999) - stats.t.logpdf(t, 999)), 0, np.inf)[0]
    expected = [stats.t.logpdf(t, 999) + np.log(ratio), np.logaddexp.reduce(stats.binom.logpmf(ones, 1000, 0.001))]
    np.testing.assert_allclose(table.log_p_value - np.log(2), expected, rtol=1e-7)
    assert -np.inf < result.log_pvalue < -1000
    assert di.mean_test(frame[["x"]]).log_pvalue == pytest.approx(table.log_p_value["x"])
    flags = pd.DataFrame({"flag": np.arange(3000) < 990, "late": np.arange(3000) < 1000})
    tail = stats.hypergeom.logpmf(990, 3000, 990, 1000)
    assert di.mean_test(flags, by="late").summary().log_p_value["flag"] == pytest.approx(np.log(2) + tail)
