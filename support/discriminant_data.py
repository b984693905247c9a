"""Two classes with a known best rule, and the exact error rate of a fitted one."""

import numpy as np
from scipy import stats

DISTANCE = 2.0  # Between the class means, along the first feature.


def draw_two_classes(rng, row_count, feature_count, prior, df=np.inf):
    """Return rows with the identity as covariance, Gaussian or t on `df` degrees of freedom, and their classes."""
    X = rng.normal(size=(row_count, feature_count))
    y = rng.random(row_count) < prior
    X *= 1 if df == np.inf else np.sqrt((df - 2) / rng.chisquare(df, (row_count, 1)))
    X[:, 0] += DISTANCE * y
    return X, y


def compute_error_percentage(fit, prior, df=np.inf):
    """Return the percentage of new rows from `draw_two_classes` that `fit` misclassifies."""
    slopes = fit.coef_[0]
    margins = (fit.intercept_[0] + np.array([0, DISTANCE * slopes[0]])) * [1, -1] / np.linalg.norm(slopes)
    return 100 * stats.t.cdf(margins / np.sqrt(1 - 2 / df), df) @ [1 - prior, prior]
