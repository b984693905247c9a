import numpy as np
import pytest
from sklearn.linear_model import Lasso

from dask_distinf.numerics.lasso import solve_gram_lasso, solve_scaled_lasso, solve_sqrt_lasso


def draw_regression(n, p, correlation=0.5, seed=0):
    rng = np.random.default_rng(seed)
    X = np.sqrt(1 - correlation) * rng.normal(size=(n, p)) + np.sqrt(correlation) * rng.normal(size=(n, 1))
    return X, X[:, :3] @ [2.0, -2.0, 1.5] + rng.normal(size=n)


def assert_optimal(gradient, coef, penalty):
    is_active = coef != 0
    np.testing.assert_allclose(gradient[is_active], (penalty * np.sign(coef))[is_active], rtol=1e-7, atol=1e-8)
    assert (np.abs(gradient) <= penalty * (1 + 1e-7) + 1e-8).all()


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("shape", [(100, 20), (30, 80)])
def test_lasso_matches_scikit_learn(shape, positive):
    X, y = draw_regression(*shape)
    expected = Lasso(alpha=0.1, fit_intercept=False, positive=positive, tol=1e-14, max_iter=10**6).fit(X, y)
    actual = solve_gram_lasso(X.T @ X, X.T @ y, 0.1 * len(y), positive=positive)
    np.testing.assert_allclose(actual, expected.coef_, atol=1e-9)


@pytest.mark.parametrize(("n", "p", "correlation"), [(200, 30, 0.999999), (20, 100, 0.9), (50, 50, 0.0)])
@pytest.mark.parametrize("mean_penalty", [1e-3, 0.1, 5.0])
def test_lasso_is_optimal_on_ill_conditioned_designs_from_any_start(n, p, correlation, mean_penalty):
    X, y = draw_regression(n, p, correlation)
    penalty = mean_penalty * np.linspace(0, 2, p)
    for start in (None, np.ones(p)):
        coef = solve_gram_lasso(X.T @ X, X.T @ y, penalty, start=start)
        assert_optimal(X.T @ (y - X @ coef), coef, penalty)


def test_infinite_penalty_excludes_feature():
    X, y = draw_regression(50, 5)
    coef = solve_gram_lasso(X.T @ X, X.T @ y, [np.inf, 1, 1, 1, 1])
    np.testing.assert_allclose(coef, [0, *solve_gram_lasso(X[:, 1:].T @ X[:, 1:], X[:, 1:].T @ y, 1.0)])


@pytest.mark.parametrize("shape", [(100, 20), (40, 80)])
@pytest.mark.parametrize("seed", range(5))
def test_square_root_lasso_is_optimal(shape, seed):
    X, y = draw_regression(*shape, seed=seed)
    coef, norm = solve_sqrt_lasso(X.T @ X, X.T @ y, y @ y, 1.5)
    assert norm == pytest.approx(np.linalg.norm(y - X @ coef))
    assert_optimal(X.T @ (y - X @ coef) / norm, coef, 1.5)


def test_scaled_lasso_estimates_sigma_with_more_columns_than_rows():
    samples = [draw_regression(100, 300, correlation=0.0, seed=seed) for seed in range(20)]
    sigmas = [solve_scaled_lasso(X.T @ X, X.T @ y, y @ y, 100)[1] for X, y in samples]
    assert np.mean(sigmas) == pytest.approx(1, abs=0.05)
