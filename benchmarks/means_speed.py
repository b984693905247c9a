"""Mean tests against decoding alone, and against pandas with statsmodels: python -m benchmarks.means_speed"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from statsmodels.stats import multivariate

import dask_distinf as di
from benchmarks.common import measure_best_times, write_dataset


def make_embeddings(rng):
    vectors = pa.FixedSizeListArray.from_arrays(rng.standard_normal(12_500 * 1536, dtype=np.float32), 1536)
    column = pd.arrays.ArrowExtensionArray(vectors.cast(pa.list_(pa.float32())))
    return pd.DataFrame({"embedding": column, "week": rng.integers(2, size=12_500)})


def make_tall_frame(rng):
    return pd.DataFrame(rng.normal(size=(62_500, 100))).add_prefix("x").assign(week=rng.integers(2, size=62_500))


def decode_files(directory):
    """Arrow's quickest way to the same values: a memory-mapped file for each core."""

    def read_file(path):
        return pq.ParquetFile(path, memory_map=True, pre_buffer=False).read(use_threads=False).num_rows

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return sum(pool.map(read_file, Path(directory).glob("*.parquet")))


def run_statsmodels(frame):
    return multivariate.test_mvmean_2indep(*(group.drop(columns="week") for _, group in frame.groupby("week"))).pvalue


def main():
    wide = write_dataset("embeddings", 16, make_embeddings)
    long = write_dataset("two-weeks", 16, make_tall_frame)
    small = make_tall_frame(np.random.default_rng(0))[:2000].iloc[:, -11:]
    times = {
        "200,000 x 1,536 vectors": {
            "mean_test": lambda: di.mean_test(di.read_parquet(wide), by="week"),
            "decoding alone": lambda: decode_files(wide),
        },
        "1,000,000 x 100": {
            "mean_test": lambda: di.mean_test(di.read_parquet(long), by="week", method="hotelling"),
            "pandas + statsmodels": lambda: run_statsmodels(pd.read_parquet(long)),
        },
        "2,000 x 10 in memory": {
            "mean_test": lambda: di.mean_test(small, by="week", method="hotelling"),
            "pandas + statsmodels": lambda: run_statsmodels(small),
        },
    }
    for case, runs in times.items():
        best = measure_best_times(runs, 50 if "memory" in case else 4)
        elapsed, other = best.values()
        print(case, {name: round(time, 4) for name, time in best.items()}, f"mean_test / other = {elapsed / other:.2f}")


if __name__ == "__main__":
    main()
