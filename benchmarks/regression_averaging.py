"""The error of divide-and-conquer estimates against the number of partitions, on a fixed number of rows.

python -m benchmarks.regression_averaging
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

import dask_distinf as di
from benchmarks.common import save_plot
from dask_distinf.regression.local_estimators import estimate_maximum_score
from dask_distinf.summaries.table import Table

PARTITION_COUNTS = (2, 8, 24, 64)
SITE_OPTIONS = {"machine": "site", "check_layout": False}


def score_table(table, truth):
    """The mean squared error of a table's estimates, and the fraction of its intervals that cover the truth."""
    return np.mean((table.estimate - truth) ** 2), np.mean((table.ci_lower <= truth) & (truth <= table.ci_upper))


def assign_sites(frame, partition_count):
    return frame.assign(site=np.arange(len(frame)) % partition_count)


def study_logistic(rng):
    X = rng.normal(size=(16_000, 8))
    frame = pd.DataFrame(X).assign(y=rng.random(len(X)) < expit(X.sum(axis=1) / 2))
    truth = np.r_[0, [0.5] * 8]
    global_error = score_table(di.GLM(family="binomial").fit(frame, "y").summary(), truth)[0]
    for partition_count in PARTITION_COUNTS:
        for method in ("average", "subsampled", "one_step"):
            fit = di.GLM(family="binomial", method=method, **SITE_OPTIONS).fit(
                assign_sites(frame, partition_count), "y"
            )
            yield method, partition_count, global_error, *score_table(fit.summary(), truth)


def study_quantile(rng):
    X = rng.normal(size=(8000, 4))
    frame = pd.DataFrame(X).assign(y=X.sum(axis=1) + rng.lognormal(size=len(X)))
    truth = np.r_[np.exp(ndtri(0.9)), [1] * 4]
    global_error = score_table(di.QuantileRegression(quantile=0.9).fit(frame, "y").summary(), truth)[0]
    for partition_count in PARTITION_COUNTS:
        fit = di.QuantileRegression(quantile=0.9, method="average", **SITE_OPTIONS).fit(
            assign_sites(frame, partition_count), "y"
        )
        yield "lognormal noise", partition_count, global_error, *score_table(fit.summary(), truth)


def study_maximum_score(rng):
    a, b, noise = rng.normal(size=(3, 32_000))
    frame = pd.DataFrame({"a": a, "b": b, "y": a + b / 2 + (0.2 + np.abs(a) / 4) * noise > 0})
    global_error = (estimate_maximum_score(Table.from_data(frame), ["a", "b"], "y").values[0] - 0.5) ** 2
    for partition_count in PARTITION_COUNTS:
        result = di.divide_and_conquer(
            assign_sites(frame, partition_count), "maximum_score", target="y", **SITE_OPTIONS
        )
        yield "cube-root weights", partition_count, global_error, *score_table(result.summary(), 0.5)


def study_isotonic(rng):
    x = rng.random(16_000)
    grid = np.linspace(0.2, 0.8, 61)
    for label, curve in {"straight line": np.asarray, "steep rise": lambda x: x + expit(200 * (x - 0.5))}.items():
        frame = pd.DataFrame({"x": x, "y": curve(x) + 0.3 * rng.normal(size=len(x))})
        global_error = np.mean(
            (di.IsotonicRegression(min_level_size=1).fit(frame, "y").predict(grid) - curve(grid)) ** 2
        )
        for partition_count in PARTITION_COUNTS:
            fit = di.IsotonicRegression(method="average", min_level_size=1, grid=grid.tolist(), **SITE_OPTIONS).fit(
                assign_sites(frame, partition_count), "y"
            )
            yield label, partition_count, global_error, *score_table(fit.summary(), curve(grid))


STUDIES = {
    "Logistic, 16,000 x 8": (study_logistic, 30),
    "Quantile 0.9, 8,000 x 4": (study_quantile, 30),
    "Maximum score, 32,000 rows": (study_maximum_score, 200),
    "Isotonic, 16,000 rows": (study_isotonic, 60),
}


def run_study(title):
    study, repeats = STUDIES[title]
    rng = np.random.default_rng(0)
    rows = [row for _ in range(repeats) for row in study(rng)]
    table = pd.DataFrame(rows, columns=["method", "partition_count", "global_error", "error", "coverage"])
    table = (
        table.groupby(["method", "partition_count"], sort=False)
        .mean()
        .eval("ratio = error / global_error")[["ratio", "coverage"]]
    )
    print(title, table.unstack().round(2).to_string(), sep="\n", flush=True)
    return table.reset_index()


def plot_ratios(tables):
    figure, axes = plt.subplots(2, 2, figsize=(8, 6), sharex=True, layout="constrained")
    for panel, (title, table) in zip(axes.flat, tables.items(), strict=True):
        for method, curve in table.groupby("method", sort=False):
            panel.plot([1, *curve.partition_count], [1, *curve.ratio], marker="o", label=method)
        panel.axhline(1, color="gray", linestyle="--", label="global")
        panel.set(title=title, xscale="log", yscale="log")
        limits = panel.get_ylim()
        for axis, ticks in [(panel.xaxis, [1, *PARTITION_COUNTS]), (panel.yaxis, [0.25, 0.5, 1, 2, 4, 8])]:
            axis.set_ticks(ticks, map(str, ticks))
        panel.set_ylim(limits)
        panel.minorticks_off()
        panel.legend(frameon=False)
    figure.supxlabel("machines")
    figure.supylabel("mean squared error, over that of the global fit")
    save_plot(figure, "regression_averaging")


if __name__ == "__main__":
    plot_ratios({title: run_study(title) for title in STUDIES})
