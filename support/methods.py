"""Every public method with its default options, behind one signature, and rows that suit them all."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import dask_distinf as di


def make_rows(n=600, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.integers(-40, 40, n) / 16, "b": rng.normal(size=n), "c": rng.integers(0, 100, n)})
    frame["key"] = np.arange(n) + 10**6 * seed
    frame["flag"] = rng.random(n) < 0.4
    frame["shop"] = rng.choice(["north", "south", "west"], n)
    signal = 0.4 * frame.a + 0.3 * frame.b + 0.6 * (frame.shop == "west")
    return frame.assign(y=signal + rng.normal(size=n), late=(signal + rng.logistic(size=n) > 0).astype(int))


@dataclass(frozen=True)
class Method:
    """`make` gives an estimator; or else `test` is called with the data and the target."""

    target: str | None
    make: Callable | None = None
    test: Callable | None = None
    features: tuple[str, ...] = ("a", "b", "c", "flag", "shop")
    row_key: str | None = None  # For a method whose random folds would otherwise differ by layout.

    def select_columns(self, data, extra=()):
        return data[[*self.features, *extra, *filter(None, [self.target, self.row_key])]]

    def fit(self, data, **options):
        options |= {"row_key": self.row_key} if self.row_key else {}
        return self.make(**options).fit(data, self.target) if self.make else self.test(data, **options)

    def __call__(self, data, extra=(), **options):
        return self.fit(self.select_columns(data, extra), **options)


def _wrap_estimator(name, target="y", features=Method.features, **fixed):
    return Method(target, lambda **options: getattr(di, name)(**fixed, **options), features=features)


def _wrap_function(name, by=None, features=Method.features, **fixed):
    fixed |= {"by": by} if by else {}
    return Method(by, test=lambda data, **options: getattr(di, name)(data, **fixed, **options), features=features)


def select_strongest_two(z, _gram):
    return z.index[np.argsort(-np.abs(z.to_numpy()))[:2]]


METHODS = {
    "SelectiveLasso": _wrap_estimator("SelectiveLasso"),
    "SelectiveScreening": _wrap_estimator("SelectiveScreening", k=2),
    "SelectiveStepwise": _wrap_estimator("SelectiveStepwise", steps=2),
    "SelectiveSubset": _wrap_estimator("SelectiveSubset"),
    "SelectiveLars": _wrap_estimator("SelectiveLars", steps=2),
    "SelectiveLassoCV": replace(_wrap_estimator("SelectiveLassoCV"), row_key="key"),
    "SelectiveSqrtLasso": _wrap_estimator("SelectiveSqrtLasso"),
    "SelectiveCustom": _wrap_estimator("SelectiveCustom", rule=select_strongest_two),
    "CovarianceTest": _wrap_estimator("CovarianceTest"),
    "Knockoffs": _wrap_estimator("Knockoffs", fdr=0.5),
    "SimultaneousIntervals": _wrap_estimator("SimultaneousIntervals"),
    "DebiasedLasso": _wrap_estimator("DebiasedLasso"),
    "LinearDiscriminant": _wrap_estimator("LinearDiscriminant", "late"),
    "SparseLinearDiscriminant": _wrap_estimator("SparseLinearDiscriminant", "late"),
    "GLM": _wrap_estimator("GLM"),
    "GLM-binomial": _wrap_estimator("GLM", "late", family="binomial"),
    "QuantileRegression": _wrap_estimator("QuantileRegression"),
    "IsotonicRegression": _wrap_estimator("IsotonicRegression", features=("a",)),
    "mean_test": _wrap_function("mean_test", features=("a", "b")),
    "mean_test-by": _wrap_function("mean_test", "late"),
    "estimate_mean": _wrap_function("estimate_mean"),
    "rank_test": _wrap_function("rank_test", features=("a", "b", "c", "flag")),
    "submatrix_test": replace(_wrap_function("submatrix_test", features=("a", "b", "c"), shape=(3, 2)), row_key="key"),
}
ESTIMATORS = [name for name, method in METHODS.items() if method.make]
MULTIVARIATE = [name for name in ESTIMATORS if name != "IsotonicRegression"]
