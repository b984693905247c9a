"""The exact quantile regression, as a reference. statsmodels' iteration stops far from it on ill-conditioned tables."""

import numpy as np
from scipy.optimize import linprog


def solve_quantile_program(X, y, quantile):
    """Return the coefficients that minimize the check loss, from the dual linear program."""
    scales = np.abs(X).max(axis=0)
    constraints = (X / scales).T
    result = linprog(
        -y, A_eq=constraints, b_eq=(1 - quantile) * constraints.sum(axis=1), bounds=(0, 1), method="highs-ipm"
    )
    assert result.success, result.message
    return -result.eqlin.marginals / scales
