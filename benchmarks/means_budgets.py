"""Error and power against the bits that a machine may send: python -m benchmarks.means_budgets [draw_count]"""

import sys

import numpy as np
import pandas as pd

import dask_distinf as di
from benchmarks.common import save_plot
from dask_distinf.engine.dataset import Dataset
from support.means_data import make_vector_dataset

DEPTH = 10
STD_ERROR = 2.0**-DEPTH


def simulate_cai_wei(partitions, bits, draw_count):
    """Return the squared error over one machine's variance, and the coverage, for one mean in [0, 1]."""
    options = {"bounds": (0, 1), "sigma": STD_ERROR, "machine_rows": 1, "check_layout": False}
    errors = []
    covered = []
    for rng in map(np.random.default_rng, range(draw_count)):
        mean = rng.random()
        rows = make_vector_dataset(rng.normal(mean, STD_ERROR, (partitions, 1)), partitions)
        result = di.estimate_mean(rows, budget_bits=bits, method="cai_wei", **options)
        estimate, _, lower, upper, _ = result.values[:, 0]
        errors.append((estimate - mean) / STD_ERROR)
        covered.append(lower <= mean <= upper)
    return np.mean(np.square(errors)), np.mean(covered)


def report_regimes(draw_count):
    cases = [(2, 1), (4, 1), (6, 1), (8, 1), (10, 1), (14, 1), (20, 1), (32, 1), (32, 2), (32, 4), (32, 8), (32, 16)]
    rows = [
        (partitions * bits, partitions, *simulate_cai_wei(partitions, bits, draw_count)) for partitions, bits in cases
    ]
    table = pd.DataFrame(rows, columns=["total bits", "partitions", "error", "coverage"]).set_index("total bits")
    total = table.index.to_numpy()
    table["rate"] = np.where(total < DEPTH + 2, 4.0 ** (DEPTH - total), 1 / np.clip(total - DEPTH, 1, table.partitions))
    print(table.round(3).to_string())
    axis = table[["error", "rate"]].plot(loglog=True, style=["o-", "--"], figsize=(6, 3.2))
    for edge in (DEPTH + 2, DEPTH + 32):
        axis.axvline(edge, color="0.8")
    axis.set(ylabel="squared error / one machine's variance")
    axis.legend(["cai_wei", "minimax rate, without its constant"])
    save_plot(axis.figure, "budget_regimes")


def report_dithering(draw_count):
    """50 columns on 10 unequal partitions; "sorted" rows are in the order of one column."""
    rows = []
    for seed in range(draw_count):
        X = np.random.default_rng(seed).normal(size=(4000, 50))
        for layout, ordered in {"random": X, "sorted": X[X[:, 0].argsort()]}.items():
            dataset = make_vector_dataset(ordered, (np.linspace(0, 1, 11)[1:-1] ** 1.5 * 4000).astype(int).tolist())
            for bits in (1, 2, 3, 4, 6, 8, 12):
                estimate, _, lower, upper, _ = di.estimate_mean(
                    Dataset.from_source(dataset.source, dataset.schema), budget_bits=50 * bits, random_state=seed
                ).values
                rows.append(
                    (layout, bits, 4000 * np.mean((estimate - X.mean(axis=0)) ** 2), np.mean(lower * upper < 0))
                )
    table = pd.DataFrame(rows, columns=["layout", "bits a column", "added variance", "coverage"])
    table = table.pivot_table(index="bits a column", columns="layout")
    print(table.round(4).to_string())
    axis = table["added variance"].plot(logy=True, marker="o", figsize=(6, 3.2), ylabel="added / sampling variance")
    axis.axhline(0.02, color="0.8")
    save_plot(axis.figure, "budget_dither")


def report_tests(draw_count):
    """800 rows of 256 columns on 16 partitions. The sorted rows have a common factor, and are in its order."""
    rows = []
    for seed in range(draw_count):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(800, 256))
        cases = {
            "power": X + 0.021,
            "size": X,
            "size, sorted": X + 0.3 * np.sort(rng.exponential(size=(800, 1)) - 1, 0),
        }
        for case, data in cases.items():
            dataset = make_vector_dataset(data, 16)
            for bits in (48, 176, 304, 816, 1200, 2400, 160_000):
                result = di.mean_test(
                    Dataset.from_source(dataset.source, dataset.schema), budget_bits=bits, random_state=seed
                )
                rows.append((case, bits, result.method, result.pvalue < 0.05))
    table = pd.DataFrame(rows, columns=["case", "bits", "method", "rate"])
    table = table.pivot_table(index=["bits", "method"], columns="case", values="rate")
    print(table.round(3).to_string())
    axis = table.droplevel("method").plot(
        logx=True, marker="o", figsize=(6, 3.2), xlabel="bits a machine", ylim=(0, 1.1)
    )
    for (bits, method), height in table["power"].items():
        axis.annotate(method, (bits, height), (0, 6), textcoords="offset points", ha="center", fontsize=8)
    axis.set(ylabel="rejections at level 0.05")
    axis.legend(title=None, loc="center right")
    save_plot(axis.figure, "budget_power")


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 120
    report_regimes(2 * count)
    report_dithering(count // 3)
    report_tests(count // 2)
