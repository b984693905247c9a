"""Ten times the size under a memory cap, and the unit costs behind the sizing guide (Linux only).

It runs on two worker processes that are stopped if they pass their cap. A row of output gives the seconds, the
CPU-seconds of client and scheduler together, and the peak MiB of a worker and of those two.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client

import dask_distinf as di
from benchmarks.common import DATA_DIRECTORY, get_peak_mebibytes, measure_best_times, start_local_cluster, write_dataset
from benchmarks.tables import make_regression_rows
from dask_distinf.engine.inputs import to_dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.summaries.moments import merge_moments

MEMORY_LIMIT = "1GB"


def generate_frame(partitions: int, rows: int, width: int) -> dd.DataFrame:
    def make_partition(seed: int) -> pd.DataFrame:
        return make_regression_rows(np.random.default_rng(seed), rows, width)

    return dd.from_map(make_partition, range(partitions), meta=make_partition(0)[:0], enforce_metadata=False)


def measure_fit(client: Client, name: str, read: Callable[[], dd.DataFrame], noise: str = "constant") -> None:
    start = time.perf_counter()
    client_seconds = time.process_time()
    di.SelectiveLasso(noise=noise).fit(read(), "y")
    seconds = time.perf_counter() - start
    client_seconds = time.process_time() - client_seconds
    workers = max(client.run(get_peak_mebibytes).values())
    print(f"| {name} | {seconds:.1f} | {client_seconds:.1f} | {workers} | {get_peak_mebibytes()} |", flush=True)


def measure_rows(client: Client) -> None:
    for noise, count in [("constant", 2), ("constant", 32), ("constant", 320), ("auto", 320)]:
        measure_fit(
            client, f"{count * 125_000:,} x 100, noise={noise}", partial(generate_frame, count, 125_000, 100), noise
        )


def measure_files(client: Client) -> None:
    """Each is a link to one of a hundred files."""
    models = sorted(
        Path(write_dataset("tiny", 100, partial(make_regression_rows, rows=100, width=10))).glob("*.parquet")
    )
    for count in (100, 10_000, 100_000):
        with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as directory:
            for number in range(count):
                Path(directory, f"part-{number}.parquet").hardlink_to(models[number % 100])
            measure_fit(client, f"{count:,} files of 100 x 10", partial(di.read_parquet, directory))


def measure_costs(client: Client) -> None:
    """Of a task, a merge and a byte."""
    dataset_of_64, _ = to_dataset(dd.from_map(lambda _: pd.DataFrame({"x": [1.0]}), range(64)))
    dataset_of_700, _ = to_dataset(
        dd.from_map(lambda _: pd.DataFrame({"x": [1.0]}), range(700))
    )  # Too few to share tasks.

    def send_messages(size: int) -> None:
        dataset_of_64.run(Reduction(["x"], lambda _: np.ones(size)))

    times = measure_best_times({size: partial(send_messages, size) for size in (1, 10**6)})
    print(f"messages: {64 * 8 / (times[10**6] - times[1]):,.0f} MB/s")
    client_seconds = time.process_time()
    dataset_of_700.run(Reduction(["x"], len))
    print(
        f"a task: {(time.process_time() - client_seconds) / 800 * 1e3:.1f} CPU ms of client and scheduler"
    )  # 100 are merges.
    for width in (100, 1000):
        parts = [di.moments(make_regression_rows(np.random.default_rng(i), 50, width)) for i in range(8)]
        print(
            f"merging one summary of {width} columns: "
            f"{measure_best_times({0: partial(merge_moments, parts)})[0] / 8 * 1e3:.2f} ms"
        )


if __name__ == "__main__":
    for part in (measure_costs, measure_rows, measure_files):
        if not sys.argv[1:] or part.__name__.removeprefix("measure_") in sys.argv[1:]:
            with start_local_cluster(memory_limit=MEMORY_LIMIT) as workers, workers.get_client() as client:
                part(client)
