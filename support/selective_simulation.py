"""Simulations of the coverage and the null p-values of selective estimators, for tests and benchmarks."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import dask_distinf as di

RULES = {
    "lasso": partial(di.SelectiveLasso, alpha=0.08),
    "elastic net": partial(di.SelectiveLasso, alpha=0.14, l1_ratio=0.6),
    "positive, one forced": partial(di.SelectiveLasso, alpha=0.05, positive=True, penalty_weights={"x1": 0}),
    "screening, lasso": partial(di.SelectiveLasso, alpha=0.07, screen=5),
    "square-root lasso": partial(di.SelectiveSqrtLasso, alpha=0.08),
    "cross-validated lasso": partial(di.SelectiveLassoCV, alphas=[0.2, 0.1, 0.05], cv=3),
    "hold-out lasso": partial(di.SelectiveLassoCV, alphas=[0.2, 0.1, 0.05], cv=0.3),
    "screening": partial(di.SelectiveScreening, k=3),
    "stepwise": partial(di.SelectiveStepwise, steps=3),
    "stepwise to AIC": partial(di.SelectiveStepwise, criterion="aic"),
    "least angles": partial(di.SelectiveLars, steps=3),
    "subset by AIC": partial(di.SelectiveSubset, criterion="aic"),
}
OPTIONS = {
    "default": {"sigma": 1},
    "selected": {"sigma": 1, "estimand": "selected"},
    "umau": {"sigma": 1, "pivot": "umau"},
    "full": {"sigma": 1, "estimand": "full"},
    "robust": {"noise": "robust"},
    "robust selected": {"noise": "robust", "estimand": "selected"},
    "split": {"sigma": 1, "holdout": 0.25, "holdout_method": "split"},
    "carve": {"sigma": 1, "holdout": 0.25},
    "robust carve": {"noise": "robust", "holdout": 0.25},
    "randomize": {"sigma": 1, "holdout": 0.25, "holdout_method": "randomize"},
}
CORRELATION = 0.2


def draw_features(rng, row_count, feature_count, correlation=CORRELATION):
    """Return equally correlated standard normal features."""
    independent = rng.normal(size=(row_count, feature_count))
    return np.sqrt(1 - correlation) * independent + np.sqrt(correlation) * rng.normal(size=(row_count, 1))


def get_selected_indices(fit):
    """Return the indices of the selected features, which are named x0, x1, ..."""
    return np.array([int(name[1:]) for name in fit.selected_], dtype=int)


def add_truth(table, truth):
    """Return a summary with the columns `truth`, `is_missed` and `is_null`."""
    is_covered = (table["ci_lower"] <= truth) & (truth <= table["ci_upper"])
    return table.assign(truth=truth, is_missed=~is_covered, is_null=np.abs(truth) < 1e-12)


def simulate_linear(rule, fit_count, n=200, p=8, z_scores=(5, -4), seed=0, **options):
    """Return the summaries of `fit_count` fits at a level of 90%, with the columns of `add_truth` and `length`.

    With robust noise, the variance grows with the third feature, and the truth is the population's coefficient.
    Otherwise it is that of the sampled features.
    """
    rng = np.random.default_rng(seed)
    is_robust = options.get("noise") == "robust"
    unit_error = 1 / np.sqrt((1 - CORRELATION) * n)
    beta = np.r_[z_scores, np.zeros(p - len(z_scores))] * unit_error
    tables = []
    truths = []
    for draw in range(fit_count):
        X = draw_features(rng, n, p)
        y = X @ beta + rng.normal(size=n) * (np.sqrt(0.3 + 0.7 * X[:, 2] ** 2) if is_robust else 1)
        fit = rule(confidence_level=0.9, random_state=draw, **options).fit(X, y)
        model = get_selected_indices(fit)
        cov = CORRELATION + (1 - CORRELATION) * np.eye(p) if is_robust else np.cov(X.T)
        is_projected = fit.estimand_ == "selected"
        truths.append(np.linalg.solve(cov[model][:, model], cov[model] @ beta) if is_projected else beta[model])
        tables.append(fit.summary())
    table = add_truth(pd.concat(tables), np.concatenate(truths))
    return table.assign(length=(table["ci_upper"] - table["ci_lower"]) / unit_error)


def _compare_with_true_model(fit, beta):
    """Return the summary with `beta` as the truth; or no rows, if the selected model omits a feature that matters."""
    table = add_truth(fit.summary(), beta[get_selected_indices(fit)])
    return table if fit.estimand_ == "full" or fit.coef_[beta != 0].all() else table[:0]


def simulate_family(family, fit_count, n=800, seed=0, **options):
    """Return 90% intervals with three strong features among ten, and a penalty that admits some noise."""
    rng = np.random.default_rng(seed)
    beta = np.r_[1, -1, 0.6, np.zeros(7)] / (2 if family == "poisson" else 1)
    estimator = di.SelectiveLasso(family=family, confidence_level=0.9, **{"alpha": 0.5 / np.sqrt(n)} | options)
    tables = []
    for _ in range(fit_count):
        X = draw_features(rng, n, len(beta))
        y = rng.poisson(np.exp(X @ beta - 1.5)) if family == "poisson" else rng.binomial(1, expit(X @ beta - 1))
        tables.append(_compare_with_true_model(estimator.fit(X, y), beta))
    return pd.concat(tables)


def simulate_rare_levels(family, rate, fit_count, sizes=(3, 5, 10, 30), seed=0, **options):
    """Return the rows that the lasso reports for rare null levels, and the joint p-values.

    There are up to 80 such levels in 4,000 rows, and the target has the mean `rate`.
    """
    rng = np.random.default_rng(seed)
    row_counts = np.tile(sizes, min(80 // len(sizes), 2000 // sum(sizes)))
    codes = np.pad(np.repeat(np.arange(len(row_counts)) + 1, row_counts), (4000 - row_counts.sum(), 0))
    frame = pd.DataFrame({"g": [f"{code:02}" for code in codes]})
    tables = []
    joint_p_values = []
    for _ in range(fit_count):
        y = rng.poisson(rate, len(frame)) if family == "poisson" else rng.binomial(1, rate, len(frame))
        fit = di.SelectiveLasso(family=family, **options).fit(frame.assign(y=y), "y")
        tables.append(fit.summary().drop("g=00", errors="ignore"))
        joint_p_values += [test.pvalue for test in fit.group_tests_]
    return add_truth(pd.concat(tables), 0.0), np.array(joint_p_values)


def simulate_few_events(family, rate, kind, fit_count, seed=0, **options):
    """Return the selected ones of 24 null features that few of 2,000 rows inform, or a contrast of each pair."""
    rng = np.random.default_rng(seed)
    contrasts = {f"d{j}": {f"x{j}": 1, f"x{j + 1}": -1} for j in range(0, 24, 2)} if kind == "contrasts" else None
    tables = []
    for _ in range(fit_count):
        X = np.zeros((2000, 24))
        for column, size in zip(X.T, np.tile([3, 10, 30, 100], 6), strict=True):
            column[rng.choice(2000, size, replace=False)] = rng.lognormal(size=size) if kind == "sparse numbers" else 1
        X = {"rare zeros": 1 - X, "lognormal numbers": rng.lognormal(0, 1.5, X.shape) / 20}.get(kind, X)
        y = rng.poisson(rate, 2000) if family == "poisson" else rng.binomial(1, rate, 2000)
        alpha = 1.8 * y.std() / np.sqrt(2000)
        fit = di.SelectiveLasso(family=family, alpha=alpha, contrasts=contrasts, **options).fit(X, y)
        pairs = {f"d{index // 2 * 2}" for index in get_selected_indices(fit)}
        tables.append(fit.summary().loc[sorted(pairs) if contrasts else fit.selected_])
    return pd.concat(tables)


def simulate_clusters(fit_count, cluster_count=80, correlation=0.5, seed=0, **options):
    """Return 90% intervals where the features and the noise have `correlation` within clusters of ten rows."""
    rng = np.random.default_rng(seed)
    beta = np.r_[0.5, -0.5, np.zeros(6)]
    ids = np.repeat(np.arange(cluster_count), 10)
    tables = []
    for _ in range(fit_count):
        values = np.sqrt(1 - correlation) * rng.normal(size=(len(ids), 9))
        values += np.sqrt(correlation) * rng.normal(size=(cluster_count, 9))[ids]
        frame = pd.DataFrame(values[:, :8]).add_prefix("x").assign(y=values[:, :8] @ beta + values[:, 8])
        frame = frame.assign(id=ids) if "cluster" in options else frame
        tables.append(
            _compare_with_true_model(di.SelectiveLasso(confidence_level=0.9, **options).fit(frame, "y"), beta)
        )
    return pd.concat(tables)
