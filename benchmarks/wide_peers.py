"""The debiased lasso against hidimstat, sparse LDA against linear programs, and the Khan gene-expression data.

Needs `pip install hidimstat` and, for its data files only, `pip install --no-deps ISLP`.

python -m benchmarks.wide_peers [debiased | discriminant | khan] [DATA SETS]
"""

import sys
import time
from importlib.metadata import distribution

import dask
import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from threadpoolctl import threadpool_limits

import dask_distinf as di
from benchmarks.common import measure_best_times
from support.wide_data import TwoClasses, draw_regression, fit_tian_gu_programs, partition_arrays


def compare_methods(methods: dict, draw_sample, score_result, runs: int) -> None:
    """Print each method's mean figures over some data sets, and its least time."""
    rows = []
    data, _ = draw_sample(np.random.default_rng(0))
    times = measure_best_times(
        {name: lambda method=method: method(*data) for name, method in methods.items()}, repeats=2
    )
    for seed in range(runs):
        data, truth = draw_sample(np.random.default_rng(seed))
        rows += [{"method": name, **score_result(method(*data), truth)} for name, method in methods.items()]
    table = pd.DataFrame(rows).groupby("method", sort=False).mean().assign(seconds=pd.Series(times))
    print(table.assign(speed=table.seconds.iloc[0] / table.seconds).round(4).to_string())


def compare_debiased(runs: int = 10) -> None:
    from hidimstat import DesparsifiedLasso

    def fit_hidimstat(X, y):
        fit = DesparsifiedLasso(random_state=0).fit(X, y)
        fit.importance()
        return fit.confidence_bound_min_, fit.confidence_bound_max_

    def fit_distinf(X, y, refit=True):
        return di.DebiasedLasso(refit=refit).fit(X, y).summary()[["ci_lower", "ci_upper"]].to_numpy().T

    def draw_sample(rng):
        *data, truth = draw_regression(rng, 2000, 500, 20)
        return data, truth

    def score_result(bounds, truth):
        hits = (bounds[0] < truth) & (truth < bounds[1])
        length = np.mean(bounds[1] - bounds[0])
        return {"covers signals": hits[truth != 0].mean(), "covers zeros": hits[truth == 0].mean(), "length": length}

    compare_methods(
        {
            "hidimstat": fit_hidimstat,
            "DebiasedLasso": fit_distinf,
            "refit=False": lambda X, y: fit_distinf(X, y, False),
        },
        draw_sample,
        score_result,
        runs,
    )


def compare_discriminant(runs: int = 10, partition_count: int = 8) -> None:
    def fit_distinf(X, y, method):
        fit = di.SparseLinearDiscriminant(method=method).fit(*partition_arrays(X, y, partition_count))
        return fit.coef_[0], fit.intercept_[0]

    def draw_sample(rng):
        model = TwoClasses(rng, 40, 5, 2.0)
        return model.draw_rows(rng, 100 * partition_count), model

    methods = {
        "linear programs": lambda X, y: fit_tian_gu_programs(X, y, partition_count),
        "average": lambda X, y: fit_distinf(X, y, "average"),
        "global": lambda X, y: fit_distinf(X, y, "global"),
    }
    compare_methods(methods, draw_sample, lambda rule, model: {"error": model.compute_error_rate(*rule)}, runs)


def compare_khan() -> None:
    """Four kinds of tumor from 2,308 genes (Khan et al., Nature Medicine 7, 2001)."""
    X, X_test, y, y_test = (
        pd.read_csv(distribution("ISLP").locate_file(f"ISLP/data/Khan_{name}.csv")).squeeze()
        for name in ("xtrain", "xtest", "ytrain", "ytest")
    )
    all_X = pd.concat([X, X_test], ignore_index=True)
    all_y = np.concatenate([y, y_test])
    for estimator in (di.SparseLinearDiscriminant(), LinearDiscriminantAnalysis()):
        folds = StratifiedKFold(10, shuffle=True, random_state=0)
        cv_error_count = (cross_val_predict(estimator, all_X, all_y, cv=folds) != all_y).sum()
        start = time.perf_counter()
        genes = estimator.fit(X, y).coef_.any(axis=0).sum()
        seconds = time.perf_counter() - start
        test_error_count = (estimator.predict(X_test) != y_test).sum()
        print(
            f"{estimator!r}: {genes} genes from {len(X)} rows in {seconds:.2f} s; "
            f"{test_error_count} of {len(X_test)} test rows "
            f"wrong, and {cv_error_count} of {len(all_y)} in ten-fold cross-validation"
        )


if __name__ == "__main__":
    parts = {"debiased": compare_debiased, "discriminant": compare_discriminant, "khan": compare_khan}
    for part in sys.argv[1:2] or parts:
        with threadpool_limits(1), dask.config.set(scheduler="sync"):  # One core each, as the peers use.
            parts[part](*map(int, sys.argv[2:]))
