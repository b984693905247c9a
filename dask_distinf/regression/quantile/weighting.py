"""The Gram matrices and the effective number of rows, under either type of weights.

Sampling weights are rescaled so that their sum equals the sum of their squares. That sum is Kish's effective number of
rows, which then takes the role of the row count in the bandwidths and the degrees of freedom.
"""

from typing import NamedTuple

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.models.descent import invert_hessian
from dask_distinf.models.predictor import Predictor
from dask_distinf.models.specification import Model
from dask_distinf.summaries.blocks import Array, CrossProducts
from dask_distinf.summaries.table import Table


class Weighting(NamedTuple):
    """Sums over the rows, for the weights W after their multiplication by `weight_scale`."""

    weight_scale: float
    row_count: float  # The sum of W.
    gram: Array  # X'WX.
    inverse_gram: Array
    score_gram: Array  # The covariance of X'We for errors e of unit variance. With frequency weights it is `gram`.
    inverse_score_gram: Array
    leverage_matrix: Array  # Its quadratic form in x is the variance of the least-squares fit at x.


def compute_weighting(dataset: Dataset, model: Model) -> Weighting:
    """Return the `Weighting` of `model`. Sampling weights take one round, and other weights none."""
    predictor = model.likelihood.predictor
    gram = predictor.compute_gram(model.moments)
    if predictor.weight_type == "frequency":
        inverse_gram = invert_hessian(gram)
        return Weighting(
            weight_scale=1.0,
            row_count=model.moments.n,
            gram=gram,
            inverse_gram=inverse_gram,
            score_gram=gram,
            inverse_score_gram=inverse_gram,
            leverage_matrix=inverse_gram,
        )
    broadcast = (predictor, model.mean_weight)
    square_sum, products = dataset.run(
        Reduction(predictor.columns, _sum_squared_weights, broadcast=broadcast, is_row_additive=True)
    )
    effective_fraction = model.observation_count / square_sum
    weight_scale = effective_fraction / model.mean_weight
    gram = gram * weight_scale
    inverse_gram = invert_hessian(gram)
    score_gram = products * effective_fraction**2
    return Weighting(
        weight_scale=weight_scale,
        row_count=model.observation_count * effective_fraction,
        gram=gram,
        inverse_gram=inverse_gram,
        score_gram=score_gram,
        inverse_score_gram=invert_hessian(score_gram),
        leverage_matrix=inverse_gram @ score_gram @ inverse_gram,
    )


def _sum_squared_weights(table: Table, predictor: Predictor, mean_weight: float) -> tuple[float, Array]:
    """Return the sum of the squared weights and X'W^2X, with the weights divided by `mean_weight`."""
    rows = predictor.read_rows(table)
    square_sum = 0.0
    products = CrossProducts(rows)
    for batch in predictor.iterate_batches(rows):
        squares = np.square(batch.weights / mean_weight)
        square_sum += float(squares.sum())
        products.add(batch.block, squares)
    return square_sum, predictor.finalize_products(products)
