"""The lasso beside the peers that also scale out, which give no p-values. Spark needs Java."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import dask.dataframe as dd
import numpy as np
import pyarrow.dataset
from dask_ml.linear_model import LinearRegression

import dask_distinf as di
from benchmarks.common import measure_best_times
from benchmarks.tables import FEATURES, TABLES

ALPHA = 0.01


@contextmanager
def start_spark() -> Iterator:
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost", "PYSPARK_PYTHON": sys.executable}
    from pyspark.sql import SparkSession

    settings = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "6g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    with SparkSession.builder.master("local[*]").config(map=settings).getOrCreate() as spark:
        spark.sparkContext.setLogLevel("ERROR")
        yield spark


def make_spark_fits(spark, directory: str) -> dict[str, Callable]:
    """Return the usual configurations: the one-pass normal solver, with and without a cache, and OWL-QN in blocks."""
    from pyspark.ml.feature import VectorAssembler
    from pyspark.ml.regression import LinearRegression

    def fit(solver: str, cache: bool) -> np.ndarray:
        rows = VectorAssembler(inputCols=FEATURES, outputCol="features").transform(spark.read.parquet(directory))
        rows = rows.select("features", "y").cache() if cache else rows.select("features", "y")
        model = LinearRegression(labelCol="y", regParam=ALPHA, elasticNetParam=1, solver=solver).fit(rows)
        rows.unpersist(blocking=True)
        return model.coefficients.toArray()

    return {
        "Spark ML, normal equations": lambda: fit("normal", cache=False),
        "Spark ML, normal equations, cached": lambda: fit("normal", cache=True),
        "Spark ML, OWL-QN": lambda: fit("l-bfgs", cache=False),
    }


def make_dask_ml_fits(directory: str) -> dict[str, Callable]:
    """On persisted arrays. Its objective is RSS + L1 / C."""
    penalty = 2 * ALPHA * pyarrow.dataset.dataset(directory).count_rows()

    def fit(solver: str) -> np.ndarray:
        rows = dd.read_parquet(directory, columns=[*FEATURES, "y"]).to_dask_array().persist().compute_chunk_sizes()
        return LinearRegression(penalty="l1", solver=solver, C=1 / penalty).fit(rows[:, :-1], rows[:, -1]).coef_

    return {"dask-ml, proximal gradient": lambda: fit("proximal_grad")}


def main() -> None:
    directory = TABLES["large"]()

    def fit_ours() -> np.ndarray:
        return di.SelectiveLasso(alpha=ALPHA).fit(di.read_parquet(directory, [*FEATURES, "y"]), "y").coef_

    with start_spark() as spark:
        runs = {"ours": fit_ours} | make_spark_fits(spark, directory) | make_dask_ml_fits(directory)
        coefficients = {name: run() for name, run in runs.items()}  # This also warms the JVM.
        times = measure_best_times(runs, 2)
    print("\n| lasso | seconds | times ours | largest difference in a coefficient |\n| --- | --- | --- | --- |")
    for name, seconds in times.items():
        difference = abs(coefficients["ours"] - coefficients[name]).max()
        print(f"| {name} | {seconds:.2f} | {seconds / times['ours']:.1f} | {difference:.1g} |")


if __name__ == "__main__":
    main()
