"""20,000 x 50,000 float32 from Parquet to selective intervals: time, peak memory, rounds and bytes.

python -m benchmarks.wide_scale [vector | plain] [FILES of 1,000 rows]
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd

import dask_distinf as di
from benchmarks.common import get_peak_mebibytes, write_dataset
from benchmarks.wide_lasso import get_gram_fraction
from support.wide_data import draw_sparse_vector, make_vector_frame

ROWS = 1_000
P = 50_000
S = 20
TRUTH = draw_sparse_vector(np.random.default_rng(0), P, S, 0.2)


def write_files(layout: str, count: int) -> str:
    """Write the features as "plain" columns or as one "vector" column. Neighbors have a correlation of 0.48."""

    def make_frame(rng: np.random.Generator) -> pd.DataFrame:
        X = rng.standard_normal((ROWS, P), dtype=np.float32)
        for row in X:
            row[1:] = 0.8 * row[1:] + 0.6 * row[:-1]
        y = X @ TRUTH.astype(np.float32) + rng.standard_normal(len(X))
        return (make_vector_frame if layout == "vector" else make_frame)(X, y)

    return write_dataset(f"wide-{layout}-{count}", count, make_frame, use_dictionary=False, write_statistics=False)


def main(layout: str = "vector", count: str = "20") -> None:
    with ProcessPoolExecutor(1) as executor:  # So that making the files does not count towards the peak.
        url = executor.submit(write_files, layout, int(count)).result()
    wall = time.perf_counter()
    cpu = time.process_time()
    fit = di.SelectiveLasso().fit(di.read_parquet(url), "y")
    table = fit.summary()
    cost = fit.communication_
    print(f"{time.perf_counter() - wall:.0f} s, {time.process_time() - cpu:.0f} CPU-seconds")
    print(f"peak memory {get_peak_mebibytes() * 2**20 / 1e9:.2f} GB")
    print(f"{cost.rounds} rounds, {get_gram_fraction(cost, P):.2%} of the Gram matrices' bytes")
    truth = TRUTH[fit.coef_ != 0]
    covered = ((table.ci_lower < truth) & (truth < table.ci_upper)).sum()
    print(f"{len(table)} selected, with {np.count_nonzero(truth)} of {S} signals; {covered} intervals hold the truth")


if __name__ == "__main__":
    main(*sys.argv[1:])
