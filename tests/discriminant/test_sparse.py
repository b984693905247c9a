import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Lasso

import dask_distinf as di
from support.layouts import split_evenly, split_sorted
from support.wide_data import (
    TwoClasses,
    draw_correlated,
    fit_tian_gu_programs,
    make_frame,
    make_vector_frame,
    partition_arrays,
)


def draw_three_classes(rng, n, p):
    y = rng.choice(3, n, p=[0.5, 0.3, 0.2])
    return draw_correlated(rng, n, p) + 2.5 * (y[:, None] == np.arange(p) / 4), y


def test_global_rule_is_lda_on_the_scores_of_scikit_learn_lassos(rng):
    X, y = draw_three_classes(rng, 100, 300)
    X /= X.std(axis=0)
    scores = X @ Lasso(0.08, tol=1e-13).fit(X, np.eye(3)[y]).coef_.T
    expected = LinearDiscriminantAnalysis(priors=[0.2, 0.3, 0.5], solver="svd").fit(scores, y)
    fit = di.SparseLinearDiscriminant(alpha=0.08, priors=[0.2, 0.3, 0.5]).fit(X, y)
    means = expected.means_
    precision = np.linalg.inv(np.cov((scores - means[y]).T, ddof=3))
    odds = (
        scores @ precision @ means.T - np.einsum("ij,jk,ik->i", means, precision, means) / 2 + np.log(expected.priors)
    )
    np.testing.assert_allclose(np.diff(fit.decision_function(X)), np.diff(odds), atol=1e-6)
    assert (fit.predict(X) == expected.predict(scores)).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_working_sets_on_class_sorted_partitions_match_full_matrix(rng, classes):
    X, y = draw_three_classes(rng, 120, 2001)
    df = make_vector_frame(X, np.array(["a", "b", "c"])[y % classes])
    expected = di.SparseLinearDiscriminant().fit(di.moments(df, by="y"), "y")
    fit = di.SparseLinearDiscriminant().fit(split_sorted(df, "y"), "y")
    np.testing.assert_allclose(fit.predict_proba(df), expected.predict_proba(df), atol=1e-7)
    assert 2 < fit.communication_.rounds <= 10


def test_error_rate_matches_linear_programs():
    errors = []
    for rng in map(np.random.default_rng, range(4)):
        model = TwoClasses(rng, 25, 5, 2.0)
        X, y = model.draw_rows(rng, 500)
        fits = [
            di.SparseLinearDiscriminant(method=name).fit(*partition_arrays(X, y, 5)) for name in ("average", "global")
        ]
        rules = [fit_tian_gu_programs(X, y, 5), *((fit.coef_[0], fit.intercept_[0]) for fit in fits)]
        errors.append([model.compute_error_rate(*rule) for rule in rules])
    programs, average, exact = np.mean(errors, axis=0)
    assert max(average, exact) < programs + 0.005
    assert fits[0].communication_.rounds == 1


@pytest.mark.parametrize("method", ["global", "average"])
def test_wide_rule_is_bounded_and_near_optimal(rng, method):
    model = TwoClasses(rng, 400, 3, 4.0)
    fit = di.SparseLinearDiscriminant(method=method).fit(*partition_arrays(*model.draw_rows(rng, 160), 2))
    assert model.compute_error_rate(fit.coef_[0], fit.intercept_[0]) < 0.04  # The best rule errs 2.3% of the time.
    assert np.abs(fit.coef_).sum() < 2 * np.abs(model.direction).sum()


@pytest.mark.parametrize("method", ["global", "average"])
@pytest.mark.parametrize("classes", [2, 3])
def test_probabilities_approach_those_of_plain_lda(rng, method, classes):
    X, y = draw_three_classes(rng, 12_000, 12)
    X = X[y < classes]
    y = y[y < classes]
    fit = di.SparseLinearDiscriminant(method=method).fit(*partition_arrays(X, y, 3))
    assert np.abs(fit.predict_proba(X) - LinearDiscriminantAnalysis().fit(X, y).predict_proba(X)).mean() < 0.01


def test_average_refuses_partitions_sorted_by_class(rng):
    df = make_frame(*TwoClasses(rng, 10, 2, 2.0).draw_rows(rng, 300))
    with pytest.raises(di.LayoutError):
        di.SparseLinearDiscriminant(method="average").fit(split_sorted(df, "y"), "y")
    with pytest.raises(di.DataError, match="method='global'"):
        di.SparseLinearDiscriminant(method="average", machine="m", check_layout=False).fit(df.assign(m=df.y), "y")


@pytest.mark.parametrize("method", ["global", "average"])
def test_perfect_separator_and_pure_noise_give_trivial_rules(rng, tmp_path, method):
    df = make_frame(rng.standard_normal((200, 30)), rng.random(200) < 0.3)
    fit = di.SparseLinearDiscriminant(method=method).fit(split_evenly(df.assign(x4=3.0 * df.y), 2), "y")
    assert (fit.selected_, fit.score(df.assign(x4=3.0 * df.y), "y")) == (["x4"], 1)
    empty = di.SparseLinearDiscriminant(method=method, alpha=1.0).fit(split_evenly(df, 2), "y")
    np.testing.assert_allclose(empty.predict_proba(df)[:, 1], df.y.mean())
    for original in (fit, empty):
        original.save(tmp_path / "fit.json")
        pd.testing.assert_frame_equal(di.load(tmp_path / "fit.json").summary(), original.summary())
        assert list(original.summary()) == ["coef", "importance"]
        original.report(tmp_path / "fit.html")


@pytest.mark.parametrize("method", ["global", "average"])
@pytest.mark.parametrize(("labels", "message"), [(np.zeros(60), "one class"), (np.arange(60) / 7, "continuous")])
def test_targets_that_are_not_classes_are_refused(rng, method, labels, message):
    with pytest.raises(di.DataError, match=message):
        di.SparseLinearDiscriminant(method=method).fit(rng.standard_normal((60, 4)), labels)
