import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from scipy.special import expit

from dask_distinf.engine.cluster_sums import sum_by_cluster
from dask_distinf.engine.inputs import to_dataset
from dask_distinf.models.families import FAMILIES
from dask_distinf.models.likelihood import build_likelihood
from dask_distinf.models.newton import run_newton
from dask_distinf.models.predictor import QuadraticForm
from dask_distinf.summaries.design import choose_design
from dask_distinf.summaries.moments_request import MomentsRequest
from support.layouts import split_evenly, split_sorted


def test_l1_penalty_satisfies_optimality_conditions_of_logistic_lasso(rng):
    frame = pd.DataFrame(rng.normal(size=(600, 6)), columns=list("abcdef"))
    y = rng.random(600) < expit(frame.a - frame.b / 2)
    dataset, _ = to_dataset(split_sorted(frame.assign(y=y), "y"))
    moments = dataset.compute_moments(MomentsRequest((*frame.columns, "y")))
    likelihood = build_likelihood(moments, choose_design(moments, list("abcdef")).terms, "y", "binomial")
    solution = run_newton(dataset, likelihood, moments, l1=np.r_[0, np.full(6, 20.0)])
    coef = likelihood.predictor.get_uncentering_matrix() @ solution.coef
    slopes = coef[1:]
    residuals = y - expit(coef[0] + frame @ slopes)
    score = frame.T.to_numpy() @ residuals
    assert 0 < np.count_nonzero(slopes) < 6
    assert residuals.sum() == pytest.approx(0, abs=1e-8)
    np.testing.assert_allclose(score[slopes != 0], 20 * np.sign(slopes[slopes != 0]))
    assert (np.abs(score[slopes == 0]) < 20).all()


@pytest.mark.parametrize("is_weighted", [False, True])
def test_logistic_loss_equals_direct_formula(rng, is_weighted):
    eta = np.r_[np.zeros(1500), rng.normal(0, 20, 500)]
    y = rng.choice([0, 0.3, 1], 2000)
    weights = rng.exponential(size=2000) if is_weighted else None
    loss, residual, curvature = FAMILIES["binomial"].evaluate(eta, y, weights)
    assert loss == pytest.approx(((np.logaddexp(0, eta) - y * eta) * (weights if is_weighted else 1)).sum(), rel=1e-12)
    np.testing.assert_allclose(residual, y - expit(eta), atol=1e-15)
    np.testing.assert_allclose(curvature, expit(eta) * expit(-eta))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(kinds=st.lists(st.booleans(), min_size=1, max_size=5), intercept=st.booleans(), seed=st.integers(0, 99))
def test_quadratic_form_equals_dense_product(kinds, intercept, seed):
    rng = np.random.default_rng(seed)
    columns = {
        f"c{j}": rng.choice(list("abc"), 30) if is_text else rng.normal(size=30) for j, is_text in enumerate(kinds)
    }
    dataset, _ = to_dataset(pd.DataFrame(columns).assign(y=rng.normal(size=30)))
    moments = dataset.compute_moments(MomentsRequest((*columns, "y")))
    terms = choose_design(moments, list(columns)).terms
    predictor = build_likelihood(moments, terms, "y", "gaussian", intercept=intercept).predictor
    support = rng.permutation(predictor.size)[: rng.integers(1, predictor.size + 1)]
    matrix = np.atleast_2d(np.cov(rng.normal(size=(len(support), 20))))

    def compute_both(table):
        rows = predictor.read_rows(table)
        (block,) = rows
        X = predictor.to_matrix(block)[:, support]
        return QuadraticForm(predictor, rows, support, matrix).evaluate(block), (X @ matrix * X).sum(axis=1)

    np.testing.assert_allclose(*dataset.read_first_nonempty(predictor.columns, compute_both), atol=1e-12)


def iterate_values(table):
    yield np.arange(len(table)), np.column_stack([table.get_numbers("x"), np.ones(len(table))])


@pytest.mark.parametrize(
    "partition", [lambda frame: frame, lambda frame: split_evenly(frame, 20), lambda frame: split_sorted(frame, "x")]
)
@pytest.mark.parametrize("label_type", [int, str])
def test_cluster_sums_are_complete_on_any_partitioning(rng, partition, label_type):
    frame = pd.DataFrame({"x": rng.normal(size=2000), "id": map(label_type, rng.integers(300, size=2000))})
    dataset, _ = to_dataset(partition(frame))
    cluster_count, products = sum_by_cluster(dataset, ["x"], "id", iterate_values, finalize=lambda sums: sums.T @ sums)
    expected = frame.groupby("id").x.agg(["sum", "size"]).to_numpy()
    assert cluster_count == len(expected)
    np.testing.assert_allclose(products, expected.T @ expected)
    assert dataset.communication.rounds == 1
    assert dataset.communication.bytes_up >= 24 * cluster_count


def test_partitions_send_one_sum_per_cluster(client):
    frame = pd.DataFrame({"x": 1.0, "id": np.arange(9000) % 10})
    dataset, _ = to_dataset(split_evenly(frame, 3))
    assert sum_by_cluster(dataset, ["x"], "id", iterate_values, finalize=lambda sums: sums.sum()) == (10, 18000)
    assert 3 * 10 * 24 < dataset.communication.bytes_up < 3 * 10 * 24 + 100
