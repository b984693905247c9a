"""After deploy/warm_cache.py has run, no method compiles a kernel, on any input type or on a cluster."""

import pkgutil
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest
from numba.extending import is_jitted

import dask_distinf as di
from tests.services.dask_cluster import DaskCluster
from tests.services.job_runner import JOB_PATH, start_run
from tests.services.processes import ROOT, ProcessManager

WARM_UP_PATH = ROOT / "deploy/warm_cache.py"

EXTRA_ANALYSES = """\
  carriers: {method: linear_discriminant, target: carrier, features: [dep_delay, arr_delay, origin]}
  by_airport: {method: glm, target: arr_delay, features: [dep_delay, carrier], group_by: origin}
  median: {method: quantile_regression, target: arr_delay, features: [dep_delay, carrier]}
  curve: {method: isotonic_regression, target: arr_delay, features: [dep_delay]}
  debiased: {method: debiased_lasso, target: arr_delay, features: [dep_delay, distance], options: {noise: robust}}
  shift:
    method: mean_test
    features: [dep_delay, arr_delay]
    compare: {column: date, baseline: {end: 2013-02-01}, current: {start: 2013-02-01}}
"""

# Runs every method on dtypes and strides that the warm-up does not use.
OTHER_DTYPES_SCRIPT = """
import runpy
import sys

warm_up = runpy.run_path(sys.argv[1])
frame = warm_up["make_frame"](700)
dtypes = {"a": "Float32", "b": "double[pyarrow]", "c": "int8", "count": "UInt16", "shop": str, "late": "boolean"}
warm_up["run_in_memory_and_from_parquet"](frame.assign(c=(10 * frame.c).round()).astype(dtypes))
warm_up["run_all_methods"](frame[::-1])
"""


def assert_nothing_compiled(output):
    assert "[cache] data loaded" in output
    assert [line for line in output.splitlines() if "[cache] data saved" in line] == []


def find_cached_kernels():
    """Return the Python function of each Numba kernel in the package that is cached on disk."""
    module_names = [module.name for module in pkgutil.walk_packages(di.__path__, "dask_distinf.")]
    members = [
        member for name in module_names if "airflow" not in name for member in vars(import_module(name)).values()
    ]
    return {member.py_func for member in members if is_jitted(member) and member.stats.cache_path}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The environment of a process that uses the warm-up's Numba cache."""
    environment = {"NUMBA_CACHE_DIR": str(tmp_path_factory.mktemp("kernels")), "NUMBA_DEBUG_CACHE": "1"}
    with ProcessManager(tmp_path_factory.mktemp("logs")) as processes:
        processes.run(sys.executable, WARM_UP_PATH, **environment)
    return environment | {"PYTHONUNBUFFERED": "1"}


def test_warm_up_compiles_one_signature_per_kernel(environment):
    cache_files = Path(environment["NUMBA_CACHE_DIR"]).rglob("*.nbc")
    actual = Counter(file.name.partition("-")[0] for file in cache_files)
    expected = Counter(f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}" for kernel in find_cached_kernels())
    expected["gather._copy_column"] = 6  # It is compiled with `gather`, once for each input dtype.
    assert actual == expected


def test_other_dtypes_compile_nothing(processes, environment):
    assert_nothing_compiled(processes.run(sys.executable, "-c", OTHER_DTYPES_SCRIPT, WARM_UP_PATH, **environment))


def test_job_on_cluster_compiles_nothing(processes, environment, minio, bucket, tmp_path):
    cluster = DaskCluster(processes, **minio.environment, **environment)
    job_path = tmp_path / "job.yaml"
    job_path.write_text(JOB_PATH.read_text() + EXTRA_ANALYSES)

    # The first run reads the rows, and the second uses cached summaries.
    for _ in range(2):
        output = start_run(processes, bucket, cluster, job_path=job_path).check_output()
        assert_nothing_compiled(output + cluster.output)
