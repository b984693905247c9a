import pandas as pd
import pytest

from support.layouts import write_files


@pytest.fixture
def parquet_directory(tmp_path, rng):
    """Twelve files of 100 rows, with a unique `id`, 20 columns x0 to x19, and y = 2 * x0."""
    frame = pd.DataFrame(rng.normal(size=(1200, 20))).add_prefix("x").assign(y=lambda d: 2 * d.x0, id=range(1200))
    return write_files(tmp_path / "input", [frame[start : start + 100] for start in range(0, 1200, 100)])


@pytest.fixture(params=["threads", "cluster"])
def any_scheduler(request):
    """Runs a test on threads, and on a cluster of two processes."""
    return request.getfixturevalue("client") if request.param == "cluster" else None
