"""For each public method: how it is called, and the fastest peer that does the nearest thing.

Most peers only fit, and give no p-values. They are imported when called, as a user's script would import them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Case:
    """`peer` takes a float matrix and the target. `width` limits the features."""

    public: str
    target: str | None
    peer_name: str | None = None
    peer: Callable | None = None
    options: dict = field(default_factory=dict)
    width: int | None = None
    is_numeric_only: bool = False

    def run_ours(self, frame) -> object:
        import dask_distinf as di

        if self.public == "predict":
            return np.asarray(fit_rule(*frame.columns).predict(frame))
        public = getattr(di, self.public)
        if isinstance(public, type):
            return public(**self.options).fit(frame, self.target).summary()
        return public(frame, **self.options, **({"by": self.target} if self.target else {})).summary()

    def run_peer(self, frame: pd.DataFrame, has_nulls: bool, has_text: bool) -> object:
        """The peer is told what the rows hold, and so does no needless cleaning."""
        frame = frame.dropna() if has_nulls and self.public != "predict" else frame
        X, y = (frame.drop(columns=self.target), frame[self.target]) if self.target else (frame, None)
        return self.peer((pd.get_dummies(X, drop_first=True, dtype=float) if has_text else X).to_numpy(), y)


def read_frame(directory: str, columns: Sequence[str]) -> pd.DataFrame:
    through_s3fs = {"anon": False} if "://" in directory else None  # As ours, so that both find the same endpoint.
    return pd.read_parquet(directory, columns=list(columns), storage_options=through_s3fs)


@cache
def fit_rule(*columns: str):
    """Return a rule with a slope on each column, for timing `predict`."""
    import dask_distinf as di

    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, len(columns))), columns=columns)
    return di.GLM().fit(frame, frame.sum(axis=1) + np.random.default_rng(1).normal(size=200))


def make_sklearn_peer(module: str, name: str, **options: object) -> tuple[str, Callable]:
    def fit(X: np.ndarray, y: pd.Series) -> object:
        return getattr(import_module(f"sklearn.{module}"), name)(**options).fit(X, y)

    return f"scikit-learn {name}", fit


def fit_screening(X: np.ndarray, y: pd.Series) -> object:
    from sklearn.feature_selection import SelectKBest, f_regression

    return SelectKBest(f_regression, k=10).fit(X, y)


def run_hotelling(X: np.ndarray, y: pd.Series) -> object:
    from statsmodels.stats.multivariate import test_mvmean_2indep

    return test_mvmean_2indep(X[y == 0], X[y == 1])


def fit_median_regression(X: np.ndarray, y: pd.Series) -> object:
    from statsmodels.regression.quantile_regression import QuantReg

    return QuantReg(y.to_numpy(), np.column_stack([np.ones(len(X)), X])).fit(0.5)


LASSO = make_sklearn_peer("linear_model", "Lasso", alpha=0.01, precompute=True)
LDA = make_sklearn_peer("discriminant_analysis", "LinearDiscriminantAnalysis", solver="lsqr")
LARS = make_sklearn_peer("linear_model", "Lars", n_nonzero_coefs=10, precompute=True)
PURSUIT = make_sklearn_peer("linear_model", "OrthogonalMatchingPursuit", n_nonzero_coefs=10, precompute=True)
LOGISTIC = make_sklearn_peer("linear_model", "LogisticRegression", alpha=0, solver="newton-cholesky")
FIRST_IS_POSITIVE = {"features": ["x0"], "A": [[-1] + [0] * 31], "b": [0]}
MEDIAN = "NumPy median", lambda X, _: np.median(X, axis=0)
PCA = make_sklearn_peer("decomposition", "PCA", svd_solver="covariance_eigh")

CASES = {
    "selective_lasso": Case("SelectiveLasso", "y", *LASSO),
    "selective_lasso_cv": Case("SelectiveLassoCV", "y", *make_sklearn_peer("linear_model", "LassoCV", precompute=True)),
    "selective_sqrt_lasso": Case("SelectiveSqrtLasso", "y", *LASSO),
    "selective_screening": Case("SelectiveScreening", "y", "scikit-learn SelectKBest", fit_screening, {"k": 10}),
    "selective_stepwise": Case("SelectiveStepwise", "y", *PURSUIT, {"steps": 10}),
    "selective_lars": Case("SelectiveLars", "y", *LARS, {"steps": 10}),
    "selective_subset": Case("SelectiveSubset", "y", width=12),
    "selective_custom": Case("SelectiveCustom", "y", options=FIRST_IS_POSITIVE, width=32),
    "covariance_test": Case("CovarianceTest", "y", *LARS),
    "knockoffs": Case("Knockoffs", "y"),
    "simultaneous_intervals": Case("SimultaneousIntervals", "y"),
    "debiased_lasso": Case("DebiasedLasso", "y", *LASSO),
    "linear_discriminant": Case("LinearDiscriminant", "late", *LDA),
    "sparse_linear_discriminant": Case("SparseLinearDiscriminant", "late", *LDA),
    "glm": Case("GLM", "late", *LOGISTIC, {"family": "binomial"}),
    "quantile_regression": Case("QuantileRegression", "y", "statsmodels QuantReg", fit_median_regression, width=5),
    "isotonic_regression": Case(
        "IsotonicRegression", "y", *make_sklearn_peer("isotonic", "IsotonicRegression"), width=1
    ),
    "divide_and_conquer": Case("divide_and_conquer", None, *MEDIAN, {"estimator": "median"}, is_numeric_only=True),
    "mean_test": Case("mean_test", "late", "statsmodels Hotelling", run_hotelling),
    "estimate_mean": Case("estimate_mean", None),
    "rank_test": Case("rank_test", None, *PCA, is_numeric_only=True),
    "submatrix_test": Case("submatrix_test", None, options={"shape": (20, 3)}, is_numeric_only=True),
    "moments": Case("moments", None, "NumPy cov", lambda X, _: np.cov(X.T)),
    "predict": Case("predict", None, "NumPy product", lambda X, _: X @ np.ones(X.shape[1]), is_numeric_only=True),
}
