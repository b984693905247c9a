import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import dask_distinf as di
from support.discriminant_data import compute_error_percentage, draw_two_classes
from support.layouts import split_at, split_evenly, split_sorted
from support.means_data import make_vector_dataset

PROTOCOLS = ["two_round", "one_shot"]


@pytest.fixture
def frame(rng):
    y = rng.choice(3, 1500, p=[0.2, 0.3, 0.5])
    X = rng.normal(size=(1500, 3)) + np.eye(3)[y]
    return pd.DataFrame(X, columns=list("abc")).assign(y=y)


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("method", PROTOCOLS)
def test_rule_matches_formula_on_unequal_partitions(frame, method, published):
    X = frame[list("abc")].to_numpy()
    p = X.shape[1]
    local_scores = []
    weights = []
    for part in (frame[2:100], frame[100:400], frame[400:]):
        groups = part.groupby("y")
        residuals = (part[list("abc")] - groups.transform("mean")).to_numpy()
        sizes = groups.size().to_numpy()
        df = len(part) - 3
        means = (groups if method == "one_shot" else frame.groupby("y")).mean().to_numpy()
        precision = np.linalg.inv(residuals.T @ residuals) * (len(part) if published else df - p - 1)
        scores = X @ precision @ means.T - np.diag(means @ precision @ means.T) / 2
        weight = (df - p) * (df - p - 3) / (df - p - 1)
        if method == "one_shot":
            scores += (not published) * p / (2 * sizes)
            weight = (df - p - 1) / np.sum(len(part) / sizes)
        local_scores.append(scores)
        weights.append(1 if published else weight)
    expected = softmax(np.average(local_scores, axis=0, weights=weights) + np.log(np.bincount(frame.y)), axis=1)
    fit = di.LinearDiscriminant(method=method, published=published).fit(split_at(frame, [0, 2, 100, 400]), "y")
    np.testing.assert_allclose(fit.predict_proba(frame), expected, atol=1e-10)
    assert (fit.communication_.rounds, fit.machines_used_) == (2 if method == "two_round" else 1, 3)


def test_correction_removes_bias_under_unequal_priors(rng):
    X, y = draw_two_classes(rng, 8000, 40, prior=0.2)
    rules = [{}, {"method": "two_round"}, {"method": "two_round", "published": True}]
    exact, corrected, published = (
        compute_error_percentage(di.LinearDiscriminant(**options).fit(make_vector_dataset(X, 100, y=y), "y"), 0.2)
        for options in rules
    )
    assert corrected < exact + 0.1
    assert published > exact + 1


def test_sorted_rows_are_refused_except_by_class_in_two_rounds(frame):
    by_class = split_evenly(frame.sort_values("y", kind="stable"), 10)
    fit = di.LinearDiscriminant(method="two_round").fit(by_class, "y")
    np.testing.assert_allclose(fit.coef_, di.LinearDiscriminant().fit(frame, "y").coef_, atol=0.05)
    with pytest.raises(di.LayoutError, match="column 'y'"):
        di.LinearDiscriminant(method="one_shot").fit(by_class, "y")
    with pytest.raises(di.DataError, match="every class"):
        di.LinearDiscriminant(method="one_shot", check_layout=False).fit(by_class, "y")
    with pytest.raises(di.LayoutError, match="column 'b'"):
        di.LinearDiscriminant(method="two_round").fit(split_sorted(frame, "b"), "y")


@pytest.mark.parametrize("method", PROTOCOLS)
def test_rule_is_invariant_to_redundant_columns_units_and_offsets(frame, method):
    modified = frame.assign(a=frame.a * 1e-8, b=frame.b + 1e9, constant=-0.0018, copy=frame.c * 2)
    clean, fit = (di.LinearDiscriminant(method=method).fit(split_evenly(rows, 4), "y") for rows in (frame, modified))
    np.testing.assert_allclose(fit.predict_proba(modified), clean.predict_proba(frame), atol=1e-5)
    assert fit.set_aside_ == {"constant": "constant", "copy": "duplicate of c"}


@pytest.mark.parametrize("method", PROTOCOLS)
def test_level_missing_from_some_partitions_is_matched_by_label(frame, rng, method):
    frame["kind"] = np.where(rng.random(1500) < 0.3 + 0.2 * frame.y, "m", "n")
    frame.loc[[5, 9], "kind"] = "a rare reference"
    fit = di.LinearDiscriminant(method=method).fit(split_evenly(frame, 3), "y")
    exact = di.LinearDiscriminant().fit(frame, "y")
    assert fit.coef_names_ == exact.coef_names_
    np.testing.assert_allclose(fit.predict_proba(frame[10:]), exact.predict_proba(frame[10:]), atol=0.04)


@pytest.mark.parametrize("method", PROTOCOLS)
def test_machine_column_defines_partitions_on_cluster(frame, client, method):
    with_sites = split_sorted(frame.assign(site=frame.index // 500), "a")
    named = di.LinearDiscriminant(method=method, machine="site").fit(with_sites, "y")
    np.testing.assert_allclose(named.coef_, di.LinearDiscriminant(method=method).fit(split_evenly(frame, 3), "y").coef_)


@pytest.mark.parametrize("method", PROTOCOLS)
def test_traffic_is_linear_in_p_and_small_partitions_are_refused(rng, method):
    def fit_protocol(feature_count, partition_count=2):
        X, y = draw_two_classes(rng, 600, feature_count, prior=0.5)
        return di.LinearDiscriminant(method=method).fit(make_vector_dataset(X, partition_count, y=y), "y")

    assert fit_protocol(100).communication_.bytes_up < 4 * fit_protocol(25).communication_.bytes_up
    with pytest.raises(di.DataError, match="more than 105 rows"):
        fit_protocol(100, partition_count=10)


@pytest.mark.parametrize("method", PROTOCOLS)
@pytest.mark.parametrize("df", [np.inf, 4])
def test_heavy_tails_cost_one_round_and_do_not_inflate_slopes(rng, method, df):
    X, y = draw_two_classes(rng, 6000, 30, prior=0.3, df=df)
    fit = di.LinearDiscriminant(method=method, check_layout=False).fit(make_vector_dataset(X, 100, y=y), "y")
    exact = di.LinearDiscriminant().fit(X, y)
    assert fit.coef_[0, 0] == pytest.approx(exact.coef_[0, 0], rel=0.07)
    assert fit.communication_.rounds == (2 if method == "two_round" else 1) + (df == 4)


@pytest.mark.parametrize("method", PROTOCOLS)
@pytest.mark.parametrize("columns", [1, 8])
def test_rescaled_rule_is_exact_rule_on_its_scores(rng, method, columns):
    y = rng.integers(3, size=1200)
    X = rng.normal(size=(1200, columns)) / np.sqrt(rng.chisquare(3, (1200, 1))) + 0.5 * np.eye(3, columns)[y]
    fit = di.LinearDiscriminant(method=method, check_layout=False).fit(make_vector_dataset(X, 40, y=y), "y")
    scores = X @ fit.coef_.T + fit.intercept_
    np.testing.assert_allclose(
        softmax(scores, axis=1), di.LinearDiscriminant().fit(scores, y).predict_proba(scores), atol=1e-6
    )
