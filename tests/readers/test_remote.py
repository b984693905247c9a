import functools
import http.server
import threading

import fsspec
import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import dask_distinf as di
from dask_distinf.jobs import Job, run_job
from tests.readers.parquet_files import read_values, write_parquet

DIRECTORY = "memory://remote"


@pytest.fixture
def requests(monkeypatch):
    """The lengths of the byte ranges of each `cat_ranges` call."""
    calls = []
    cat_ranges = MemoryFileSystem.cat_ranges

    def record_call(self, paths, starts, ends):
        calls.append(np.subtract(ends, starts))
        return cat_ranges(self, paths, starts, ends)

    monkeypatch.setattr(MemoryFileSystem, "cat_ranges", record_call)
    yield calls
    fsspec.filesystem("memory").rm(DIRECTORY, recursive=True)


def upload_frame(rng, row_count, **options):
    frame = pd.DataFrame(rng.normal(size=(row_count, 30))).add_prefix("x.")
    frame = frame.assign(shop=rng.choice(["a", "b"], row_count), pair=list(rng.normal(size=(row_count, 2))))
    frame.to_parquet(f"{DIRECTORY}/part-0", **options)
    return frame


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_only_requested_columns_are_downloaded_in_one_call(rng, requests, use_dictionary):
    frame = upload_frame(rng, 60_000, row_group_size=25_000, use_dictionary=use_dictionary)
    columns = ["x.1", "shop", "pair"]
    lazy = di.read_parquet(DIRECTORY, columns)
    pd.testing.assert_frame_equal(di.moments(lazy).cov(), di.moments(frame[columns]).cov())
    requests.clear()
    lazy.compute()
    assert len(requests) == 2  # The footer and the columns.
    assert sum(map(sum, requests)) < fsspec.filesystem("memory").size(f"{DIRECTORY}/part-0") / 5


def test_small_file_takes_one_request(rng, requests):
    frame = upload_frame(rng, 100)
    lazy = di.read_parquet(DIRECTORY, ["x.3", "x.20"])
    requests.clear()
    pd.testing.assert_frame_equal(lazy.compute(), frame[["x.3", "x.20"]])
    assert [len(ranges) for ranges in requests] == [1]


@pytest.mark.parametrize(("old_row_count", "new_row_count"), [(100, 50), (100, 200), (9000, 8000), (8000, 9000)])
def test_file_changed_after_listing_is_named(rng, requests, old_row_count, new_row_count):
    upload_frame(rng, old_row_count)
    lazy = di.read_parquet(DIRECTORY, ["x.1"])
    upload_frame(rng, new_row_count)
    with pytest.raises(di.StorageError, match="part-0 changed"):
        di.moments(lazy)


def test_empty_file_is_named(requests):
    fsspec.filesystem("memory").pipe_file(f"{DIRECTORY}/part-0", b"")
    with pytest.raises(di.DataError, match="part-0 is not a valid Parquet file"):
        di.read_parquet(DIRECTORY)


def test_single_file_on_azure(rng, requests, monkeypatch):
    """adlfs returns a list for the path of a file even with detail=True, and names its fields in lower case."""
    frame = upload_frame(rng, 10)
    size = fsspec.filesystem("memory").size(f"{DIRECTORY}/part-0")
    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "find", lambda self, path, **options: [path])
        patch.setattr(
            MemoryFileSystem,
            "info",
            lambda self, path: {"name": path, "type": "file", "size": size, "etag": '"0x8D"', "last_modified": None},
        )
        assert read_values(f"{DIRECTORY}/part-0", "x.1") == frame["x.1"].tolist()


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    """Serves a directory. It ignores Range headers, and omits the server's `omitted_headers`."""

    def send_header(self, keyword, value):
        if keyword not in self.server.omitted_headers:
            super().send_header(keyword, value)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(QuietHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.omitted_headers = ()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("row_count", [10, 200_000])
@pytest.mark.parametrize("path", ["data/part.parquet", "data/part.parquet?signature=abc", "data/"])
def test_file_over_http(tmp_path, server, rng, path, row_count):
    values = rng.normal(size=row_count)
    write_parquet(tmp_path / "data/part.parquet", {"x": values})
    np.testing.assert_array_equal(di.read_parquet(f"{server.url}/{path}").x.compute(), values)


def test_missing_file_over_http(server):
    with pytest.raises(di.StorageError, match="no data files"):
        di.read_parquet(f"{server.url}/absent.parquet")


def test_file_without_size_over_http(tmp_path, server):
    server.omitted_headers = ["Content-Length"]
    write_parquet(tmp_path / "part.parquet")
    with pytest.raises(di.StorageError, match="does not report the size"):
        di.read_parquet(f"{server.url}/part.parquet")


def test_job_rereads_file_without_version(tmp_path, server, rng):
    server.omitted_headers = ["Last-Modified"]
    analysis = {"method": "glm", "target": "y", "options": {"noise": "constant"}}
    job = Job(input=f"{server.url}/part.parquet", output=str(tmp_path / "output"), analyses={"fit": analysis})
    x = rng.normal(size=1000)
    sizes = set()
    for slope in (2, -2):
        columns = {"x": x, "y": slope * x + rng.normal(size=1000) / 100}
        sizes.add(write_parquet(tmp_path / "part.parquet", columns, compression=None).stat().st_size)
        run_job(job)
        latest_run = max((tmp_path / "output/runs").glob("*/fit.json"), key=lambda path: path.stat().st_mtime_ns)
        assert di.load(latest_run).summary().estimate["x"] == pytest.approx(slope, abs=0.01)
    assert len(sizes) == 1
