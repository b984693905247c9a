"""The startup time of a new process: imports, and on its first run Numba's compilation."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.common import measure_best_times
from benchmarks.peers import CASES
from benchmarks.tables import FEATURES, TABLES

IMPORTS = [
    "import dask_distinf",
    "from dask_distinf import SelectiveLasso",
    "from dask_distinf import SelectiveLasso, read_parquet",
    "import pandas; from sklearn.linear_model import Lasso",
]
COMPILING = """
from numba.core import event
from benchmarks.peers import CASES
import dask_distinf as di
with event.install_listener("numba:compile", timer := event.TimingListener()):
    for name in {methods}:
        case = CASES[name]
        case.run_ours(di.read_parquet({directory!r}, [*{features}[: case.width], *filter(None, [case.target])]))
print(timer.duration if timer.done else 0)
"""


def time_compilation(methods: list[str], cache: str) -> float:
    """Return the seconds that a new process spends compiling while it runs these methods on rows with nulls."""
    code = COMPILING.format(methods=methods, directory=TABLES["nulls"](), features=FEATURES)
    environment = os.environ | {"NUMBA_CACHE_DIR": cache, "DASK_SCHEDULER": "sync", "PYTHONWARNINGS": "ignore"}
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def main() -> None:
    print("\n| a new process | seconds |\n| --- | --- |")
    runs = {code: partial(subprocess.check_call, [sys.executable, "-c", code]) for code in IMPORTS}
    for code, seconds in measure_best_times(runs).items():
        print(f"| `{code}` | {seconds:.2f} |")
    for name, methods in {"the lasso": ["selective_lasso"], "every method": list(CASES)}.items():
        with tempfile.TemporaryDirectory() as cache:
            first = time_compilation(methods, cache)
            second = time_compilation(methods, cache)
        print(f"| compiling for {name}: the first run, and the next | {first:.1f}, {second:.1f} |")


if __name__ == "__main__":
    main()
