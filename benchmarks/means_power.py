"""Power of the divide-and-conquer and O(p) tests: python -m benchmarks.means_power [draw count]"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import dask_distinf as di
from benchmarks.common import save_plot
from support.means_data import make_vector_dataset

PARTITION_COUNTS = (1, 4, 25)
# For each setting: rows, columns, the squared length of the mean times the rows, and the two methods.
SETTINGS = {
    "400 x 200": (400, 200, 52, "spatial_sign", "dc_spatial_sign"),
    "2,500 x 10": (2500, 10, 15, "hotelling", "dc_hotelling"),
}


def iterate_results(setting, method, partition_count, draw_count, signal_factor=1.0):
    rows, p, signal, *_ = SETTINGS[setting]
    for seed in range(draw_count):
        X = np.random.default_rng(seed).normal(size=(rows, p)) + np.sqrt(signal_factor * signal / rows / p)
        dataset = make_vector_dataset(X, partition_count)
        yield di.mean_test(dataset, method=method, check_layout=not method.startswith("dc_"), random_state=seed)


def estimate_power(*arguments):
    return np.mean([result.pvalue < 0.05 for result in iterate_results(*arguments)])


def main(draw_count):
    print(f"The Monte Carlo error of a power is at most {0.5 / np.sqrt(draw_count):.3f}.")
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True)
    for axis, (setting, (*_, global_method, divided_method)) in zip(axes, SETTINGS.items(), strict=True):
        linear_methods = ["buckets", "traces"] if global_method == "spatial_sign" else []
        table = {
            name: [estimate_power(setting, name, k, draw_count) for k in PARTITION_COUNTS]
            for name in [divided_method, *linear_methods]
        }
        table[f"{divided_method}, signal x sqrt(K)"] = [
            estimate_power(setting, divided_method, k, draw_count, np.sqrt(k)) for k in PARTITION_COUNTS
        ]
        table = pd.DataFrame(
            {f"global {global_method}": estimate_power(setting, global_method, 1, draw_count), **table},
            index=PARTITION_COUNTS,
        )
        print(f"\n{setting}\n{table.T.round(3).to_string()}")
        table.plot(ax=axis, logx=True, marker="o", title=setting, ylim=(0, 1), xlabel="partitions, K", ylabel="power")
        axis.set_xticks(PARTITION_COUNTS, PARTITION_COUNTS)
        axis.legend(fontsize=8, loc="lower left")
    save_plot(figure, "means_power")
    print("\nchen_qin at 400 x 200:", estimate_power("400 x 200", "chen_qin", 1, draw_count))
    X = np.random.default_rng(0).normal(size=(20_000, 400)) + 0.003
    for method, early in [
        ("hotelling", False),
        ("bracketed", False),
        ("bracketed", True),
        ("buckets", False),
        ("traces", False),
    ]:
        result = di.mean_test(make_vector_dataset(X, 10), method=method, early_stop=early)
        cost = result.communication
        print(f"20,000 x 400, {method}, {early=}: p {result.pvalue:.4g}, {cost.rounds} rounds, {cost.most_up:,} bytes")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 500)
