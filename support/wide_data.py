"""Simulated wide data, and the linear programs of Tian and Gu's paper."""

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.optimize import linprog
from scipy.signal import lfilter
from scipy.special import ndtr


def draw_correlated(rng, n, p, rho=0.5):
    """Return rows of a stationary autoregression: columns j and k have correlation rho ** abs(j - k)."""
    innovations = rng.standard_normal((n, p))
    innovations[:, 1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], innovations, axis=1)


def draw_sparse_vector(rng, p, s, size=1.0):
    """Return `p` entries, of which `s` are plus or minus `size` and the rest zero."""
    vector = np.zeros(p)
    vector[rng.choice(p, s, replace=False)] = size * rng.choice([-1, 1], s)
    return vector


def draw_regression(rng, n, p, s, size=1.0):
    """Return X, y and the true coefficients, with noise of standard deviation one."""
    X = draw_correlated(rng, n, p)
    truth = draw_sparse_vector(rng, p, s, size)
    return X, X @ truth + rng.standard_normal(n), truth


def make_frame(X, y):
    """Return a frame with the columns "x0", "x1", ... and "y"."""
    return pd.concat([pd.DataFrame(X).add_prefix("x"), pd.Series(y, name="y")], axis=1)


def make_vector_frame(X, y):
    """Return a frame with the features as one vector column, "v"."""
    vectors = pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])
    return pd.DataFrame({"v": pd.arrays.ArrowExtensionArray(vectors), "y": y})


def partition_arrays(X, y, partitions):
    """Return Dask arrays with row chunks. `partitions` is their count, or their sizes."""
    chunks = -(-len(X) // partitions) if isinstance(partitions, int) else tuple(partitions)
    return da.from_array(X, chunks=(chunks, -1), name=False), da.from_array(y, chunks=(chunks,), name=False)


def make_unreadable_array(width):
    """Return a Dask array of 100 rows that fails if any of them is read."""

    def fail_read(block):
        raise AssertionError

    return da.zeros((100, width), chunks=(50, -1)).map_blocks(fail_read, meta=np.zeros((0, 0)))


class TwoClasses:
    """Gaussian classes of equal prior, whose best rule uses `s` features and has error rate ndtr(-distance / 2)."""

    def __init__(self, rng, p, s, distance):
        self.covariance = 0.5 ** np.abs(np.subtract.outer(np.arange(p), np.arange(p)))
        direction = draw_sparse_vector(rng, p, s)
        self.direction = direction * distance / np.sqrt(direction @ self.covariance @ direction)
        self.mean_difference = self.covariance @ self.direction

    def draw_rows(self, rng, n):
        """Return X and the classes."""
        y = rng.integers(0, 2, n)
        return draw_correlated(rng, n, len(self.direction)) + np.outer(y, self.mean_difference), y

    def compute_error_rate(self, coef, intercept):
        """Return the exact error rate of the rule `x @ coef + intercept > 0`."""
        std = np.sqrt(coef @ self.covariance @ coef) or 1e-300
        return (ndtr(intercept / std) + ndtr(-(coef @ self.mean_difference + intercept) / std)) / 2


def solve_dantzig(matrix, right_side, slack):
    """Return the vector of least l1 norm whose product with `matrix` is within `slack` of `right_side`."""
    signed = np.hstack([matrix, -matrix])
    bounds = np.concatenate([slack + right_side, slack - right_side])
    return np.subtract(*np.split(linprog(np.ones(2 * len(right_side)), np.vstack([signed, -signed]), bounds).x, 2))


def fit_tian_gu_programs(X, y, partition_count):
    """Return the averaged rule (coef, intercept), from a Dantzig selector and a CLIME inverse on each partition."""
    p = X.shape[1]
    debiased = []
    variances = []
    for rows, labels in zip(np.array_split(X, partition_count), np.array_split(y, partition_count), strict=True):
        n = len(rows)
        means = np.array([rows[labels == label].mean(axis=0) for label in (0, 1)])
        residuals = rows - means[labels]
        scale = residuals.std(axis=0)
        correlation = np.corrcoef(residuals.T)
        mean_difference = (means[1] - means[0]) / scale
        penalty = np.sqrt(np.log(p) / n)
        start = solve_dantzig(correlation, mean_difference, 2 * penalty)
        inverse = np.array([solve_dantzig(correlation, unit, penalty) for unit in np.eye(p)])
        debiased.append((start + inverse @ (mean_difference - correlation @ start)) / scale)
        noise_variance = n / labels.sum() / (n - labels.sum()) + start @ correlation @ start / n
        variances.append(noise_variance * np.vecdot(inverse @ correlation, inverse) / scale**2)
    coef = np.mean(debiased, axis=0)
    coef *= np.abs(coef) > np.sqrt(2 * np.log(p) * np.sum(variances, axis=0)) / partition_count
    return coef, np.log(y.mean() / (1 - y.mean())) - coef @ (X[y == 0].mean(axis=0) + X[y == 1].mean(axis=0)) / 2
