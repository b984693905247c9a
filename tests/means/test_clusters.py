from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from statsmodels.stats import multivariate

import dask_distinf as di
from support.calibration import assert_error_rate
from support.layouts import split_sorted
from support.means_data import make_vector_dataset, simulate_rejections


@pytest.fixture
def frame(rng):
    customer = np.repeat(np.arange(60), 5)
    X = rng.normal(size=(300, 3)) + rng.normal(size=(60, 3))[customer]
    return pd.DataFrame(X, columns=list("abc")).assign(customer=customer)


def test_wald_test_of_equal_clusters_equals_hotelling_of_their_means(frame):
    result = di.mean_test(split_sorted(frame, "a"), cluster="customer", method="clustered")
    assert result.pvalue == pytest.approx(multivariate.test_mvmean(frame.groupby("customer").mean()).pvalue)
    expected = sm.OLS(frame.a, np.ones(300)).fit(cov_type="cluster", cov_kwds={"groups": frame.customer}, use_t=True)
    actual = result.summary().loc["a", ["std_error", "p_value"]].tolist()
    assert actual == pytest.approx([*expected.bse, *expected.pvalues])
    assert di.estimate_mean(frame, cluster="customer").summary().std_error["a"] == pytest.approx(expected.bse.iloc[0])


def test_wald_test_of_two_groups_equals_hotelling_of_cluster_means(frame, tmp_path):
    frame["late"] = frame.customer >= 30
    di.mean_test(split_sorted(frame, "b"), by="late", cluster="customer", method="clustered").save(tmp_path / "t")
    means = frame.groupby("customer").mean()[list("abc")]
    expected = multivariate.test_mvmean_2indep(means[:30], means[30:]).pvalue
    assert di.load(tmp_path / "t").pvalue == pytest.approx(expected)


def test_permutation_p_value_equals_enumeration_of_cluster_means(frame):
    frame = frame[frame.customer < 10].assign(late=lambda rows: rows.customer < 3)
    frame[list("abc")] = frame.groupby("customer").transform("mean")[list("abc")]
    means = frame.groupby("customer").mean()[list("abc")].to_numpy()

    def compute_max_t(members):
        groups = means[list(members)], np.delete(means, members, axis=0)
        statistics = [stats.ttest_ind(*groups, equal_var=is_pooled).statistic for is_pooled in (True, False)]
        return np.abs(statistics).min(axis=0).max()

    observed, *others = map(compute_max_t, combinations(range(10), 3))
    result = di.mean_test(frame, by="late", cluster="customer")
    assert (result.method, result.statistic) == ("permutation", pytest.approx(observed))
    assert result.pvalue == pytest.approx(np.mean(np.array([observed, *others]) >= observed))
    assert result.summary().p_adjusted.min() == pytest.approx(result.pvalue)


@pytest.mark.parametrize("column_count", [3, 510])
def test_rows_without_cluster_are_left_out_once(frame, rng, column_count):
    frame = pd.DataFrame(rng.normal(size=(300, column_count))).assign(customer=frame.customer.astype(str))
    with pytest.warns(di.MissingValuesWarning, match="5 in 'customer'") as caught:
        result = di.mean_test(frame.assign(customer=frame.customer.where(frame.index >= 5)), cluster="customer")
    assert len(caught) == 1
    assert result.pvalue == pytest.approx(di.mean_test(frame[5:], cluster="customer").pvalue)


@pytest.mark.parametrize("column_count", [3, 40])
def test_clusters_that_span_both_groups_restore_the_size(column_count):
    def compute_pvalue(rng, is_clustered):
        customer = (rng.random(400) ** 1.5 * 80).astype(int)
        X = rng.normal(size=(400, column_count)) + rng.normal(size=(80, column_count))[customer]
        late = rng.random(400) < np.where(customer % 2, 0.9, 0.1)
        if is_clustered:
            return di.mean_test(make_vector_dataset(X, g=late, customer=customer), by="g", cluster="customer").pvalue
        return di.mean_test(make_vector_dataset(X, g=late), by="g").pvalue

    assert simulate_rejections(lambda rng: compute_pvalue(rng, False), 20).mean() > 0.3
    assert_error_rate(simulate_rejections(lambda rng: compute_pvalue(rng, True)), min_rate=0.02)


def test_skewed_clusters_keep_the_size_where_wald_test_does_not():
    def compute_pvalue(rng, method):
        X = rng.lognormal(size=(50, 5)).repeat(3, axis=0) - np.exp(0.5)
        return di.mean_test(make_vector_dataset(X, id=np.arange(150) // 3), cluster="id", method=method).pvalue

    assert simulate_rejections(lambda rng: compute_pvalue(rng, "clustered"), 100).mean() > 0.12
    assert_error_rate(simulate_rejections(lambda rng: compute_pvalue(rng, "auto")), min_rate=0.02)


@pytest.mark.parametrize(("baseline_count", "current_count"), [(28, 1), (8, 3)])
def test_few_skewed_clusters_with_many_features_keep_the_size(baseline_count, current_count):
    def compute_pvalue(rng):
        count = baseline_count + current_count
        day = np.arange(count).repeat(rng.integers(3, 12, count))
        X = rng.exponential(size=(count, 40))[day] + rng.normal(size=(len(day), 40))
        return di.mean_test(make_vector_dataset(X, day=day, g=day >= baseline_count), by="g", cluster="day").pvalue

    assert_error_rate(simulate_rejections(compute_pvalue), min_rate=1 / 29)


@pytest.mark.parametrize("vector_length", [0, 600, 2100])
def test_large_shift_in_one_cluster_passes_any_threshold(rng, vector_length):
    day = np.arange(29).repeat(40)
    frame = pd.DataFrame({"day": day, "late": day == 28, "delay": rng.normal(size=29)[day] + rng.normal(size=len(day))})
    frame["carrier"] = rng.zipf(2, len(day)).clip(max=16).astype(str)
    frame["batch_id"] = day.astype(str)  # Every cluster has a level of its own.
    if vector_length:
        frame["embedding"] = list(rng.normal(size=(len(day), vector_length)))
    assert di.mean_test(frame, by="late", cluster="day").pvalue >= 1 / 29
    result = di.mean_test(frame.assign(delay=frame.delay + 1e5 * frame.late), by="late", cluster="day")
    assert (result.method, result.min_pvalue) == ("permutation", 0)
    assert result.pvalue < 1e-50
    assert result.summary().query("p_adjusted < 0.001").index.tolist() == ["delay"]


@pytest.mark.parametrize("vector_length", [600, 2100])
def test_one_wide_sample_of_few_clusters_uses_cluster_errors(rng, vector_length):
    X = rng.normal(size=(12, vector_length))
    result = di.mean_test(make_vector_dataset(X.repeat(3, axis=0), id=np.arange(36) // 3), cluster="id")
    assert (result.method, result.pvalue > 0.01) == ("max_sum", True)
    np.testing.assert_allclose(result.summary().std_error, stats.sem(X))


def test_bucket_test_reports_its_least_p_value(rng):
    day = np.arange(20).repeat(20)
    dataset = make_vector_dataset(rng.normal(size=(400, 3)) + 1e5 * (day >= 10)[:, None], day=day, g=day >= 10)
    result = di.mean_test(dataset, by="g", cluster="day", method="buckets")
    assert 0.001 < result.min_pvalue <= result.pvalue < 2 * result.min_pvalue


def test_proportion_of_rare_clusters_is_covered():
    misses = []
    for seed in range(600):
        flags = (np.random.default_rng(seed).random((30, 1)) < 0.04).repeat(10, axis=0)
        result = di.mean_test(make_vector_dataset(flags, id=np.arange(300) // 10), 0.04, cluster="id")
        (row,) = result.summary().itertuples()
        misses.append(result.pvalue < 0.05 or not row.ci_lower <= 0.04 <= row.ci_upper)
    assert_error_rate(misses, min_rate=0)


def test_too_few_clusters_are_refused(frame):
    with pytest.raises(di.DataError, match="many clusters"):
        di.mean_test(frame.assign(customer=1), cluster="customer")
    with pytest.raises(di.DataError, match="at least 3 clusters"):
        di.mean_test(frame.assign(customer=frame.index % 2, late=frame.index % 2), by="late", cluster="customer")
    with pytest.raises(di.DataError, match="method='auto'"):
        di.mean_test(frame.assign(customer=frame.index % 3), cluster="customer", method="clustered")
