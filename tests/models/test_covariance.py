import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from dask_distinf.engine.inputs import to_dataset
from dask_distinf.models.covariance import FittedModel, SparseContrasts, compute_covariance
from dask_distinf.models.likelihood import build_likelihood
from dask_distinf.summaries.moments_request import MomentsRequest
from support.layouts import split_sorted


class Submodel:
    """Least squares on a few of the terms, among which are all levels of a column, with the dense matrices."""

    def __init__(self, rng, numeric_count):
        row_count = 240
        frame = pd.DataFrame(rng.normal(size=(row_count, numeric_count))).add_prefix("x")
        frame.insert(1, "shop", rng.choice(list("abcd"), row_count))
        frame["y"] = frame.x0 + rng.normal(size=row_count) * (1 + frame.x1**2)
        self.clusters = rng.integers(40, size=row_count)
        self.dataset, _ = to_dataset(split_sorted(frame.assign(id=self.clusters), "y"))
        moments = self.dataset.compute_moments(MomentsRequest(tuple(frame.columns)))
        terms = moments.terms[:-1]
        columns = [frame[term.column] if term.level is None else frame.shop == term.level for term in terms]
        features = np.array(columns, dtype=float).T
        self.X = np.column_stack([np.ones(row_count), features - features.mean(axis=0)])
        support = np.array([0, 1, 3, 4, 6])
        inverse = np.linalg.inv(self.X[:, support].T @ self.X[:, support])
        coef = np.zeros(self.X.shape[1])
        coef[support] = inverse @ self.X[:, support].T @ frame.y
        self.residuals = frame.y.to_numpy() - self.X @ coef
        self.contrasts = np.zeros((len(coef), 3))
        self.contrasts[support] = inverse[:, 1:4]
        self.model = FittedModel(
            likelihood=build_likelihood(moments, terms, "y", "gaussian"),
            coef=coef,
            support=support,
            inverse_hessian=inverse,
            row_count=row_count,
            dispersion=self.residuals.var(),
        )

    def compute(self, contrasts, output, given=None, **options):
        cross = self.X.T @ self.X @ contrasts
        unit = {"cross": cross, "matrix": contrasts.T @ cross, "variances": (contrasts * cross).sum(axis=0)}[output]
        given = contrasts if given is None else given
        return compute_covariance(self.dataset, self.model, given, unit, output=output, **options)


@pytest.mark.parametrize("numeric_count", [3, 40])
@pytest.mark.parametrize("cluster", [None, "id"])
def test_hc1_outputs_equal_dense_formula(rng, numeric_count, cluster):
    case = Submodel(rng, numeric_count)
    scores = case.X * case.residuals[:, None]
    factor = 240 / 235
    if cluster:
        scores = pd.DataFrame(scores).groupby(case.clusters).sum().to_numpy()
        factor = len(scores) / (len(scores) - 1) * 239 / 235
    meat = scores.T @ scores
    options = {"noise": "hc1", "cluster": cluster, "with_score_variances": True}
    cross = case.compute(case.contrasts, "cross", **options)
    np.testing.assert_allclose(cross.matrix, factor * meat @ case.contrasts, atol=1e-9)
    np.testing.assert_allclose(cross.score_variances, meat.diagonal())
    square = case.compute(case.contrasts, "matrix", **options)
    np.testing.assert_allclose(square.matrix, factor * case.contrasts.T @ meat @ case.contrasts)
    no_contrasts = case.compute(case.contrasts[:, :0], "cross", **options)
    np.testing.assert_allclose(no_contrasts.score_variances, meat.diagonal())


@pytest.mark.parametrize("numeric_count", [3, 40])
@pytest.mark.parametrize("cluster", [None, "id"])
def test_robust_outputs_have_same_variances_and_df(rng, numeric_count, cluster):
    case = Submodel(rng, numeric_count)
    expected = case.compute(case.contrasts, "variances", cluster=cluster)
    support = case.model.support
    as_sparse = SparseContrasts(support, case.contrasts[support] / 2, csr_array(case.contrasts.T / 2))
    for output in ["variances", "cross", "matrix"]:
        for given in [None, as_sparse]:
            actual = case.compute(case.contrasts, output, given, cluster=cluster)
            np.testing.assert_allclose(actual.variances, expected.variances)
            np.testing.assert_allclose(actual.df, expected.df)
            if output == "cross":
                np.testing.assert_allclose((case.contrasts * actual.matrix).sum(axis=0), expected.variances)
    assert not len(case.compute(case.contrasts[:, :0], "cross", cluster=cluster).variances)
