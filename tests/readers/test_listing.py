import contextlib
import os
from unittest import mock

import fsspec
import pytest
from click.testing import CliRunner

import dask_distinf as di
from dask_distinf.cli import main
from dask_distinf.readers.listing import DataFile
from tests.readers.parquet_files import read_values, write_parquet

MARKERS = {
    "_delta_log/00000000000000000001.json": "Delta Lake",
    "metadata/00001-5b1f.metadata.json": "Iceberg",
    "metadata/v2.gz.metadata.json": "Iceberg",
    ".hoodie/hoodie.properties": "Hudi",
    "_spark_metadata/0": "Spark streaming sink",
    "data/k=a/_committed_4711": "Databricks",
    "data/_committed_4711": "Databricks",
    "data/k=a/_started_4711": "Databricks",
}


def write_marker(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{}")


@pytest.fixture(params=["local", "object store"])
def publish(request, tmp_path):
    """A function that returns the URL of `tmp_path`, or of a copy of it in a store without directories."""
    store = fsspec.filesystem("memory")

    def copy_to_store():
        store.put(str(tmp_path), "/bucket", recursive=True)
        request.addfinalizer(lambda: store.rm("/bucket", recursive=True))
        return "memory://bucket"

    return (lambda: str(tmp_path)) if request.param == "local" else copy_to_store


@contextlib.contextmanager
def deny_access(function_name, is_denied):
    """Make a function of `os` raise PermissionError for some paths. File modes do not restrict the root user."""
    function = getattr(os, function_name)

    def call_unless_denied(path, *args, **kwargs):
        if is_denied(str(path)):
            raise PermissionError(13, "Permission denied", str(path))
        return function(path, *args, **kwargs)

    with mock.patch.object(os, function_name, call_unless_denied):
        yield


def test_data_files_are_read_in_natural_order_and_hidden_files_are_skipped(tmp_path, publish):
    for name in ["part-10", "part-9.snappy.parquet", "deep/part-1.pq", "_temporary/0/part-0.parquet", ".hidden"]:
        write_parquet(tmp_path / name, {"name": [name]})
    for name in ["_SUCCESS", ".part-10.crc", "_metadata", "deep_$folder$"]:
        (tmp_path / name).touch()
    assert read_values(publish(), "name") == ["deep/part-1.pq", "part-9.snappy.parquet", "part-10"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("sales/", [0, 1, 2]),
        ("sales/a/part-1.parquet", [1]),
        ("_odd [1]", [3]),
        ("s*s", [0, 1, 2]),
        ("*/a", [0, 1]),
        ("sales/*/part-[02]*", [0, 2]),
        ("sales/?/part-1.parquet", [1]),
        ("**/part-[123].parquet", [1, 2]),
        ("*/**/b", [2]),
        ("sales/**", [0, 1, 2]),
    ],
)
def test_paths_and_glob_patterns(tmp_path, publish, pattern, expected):
    for index, directory in enumerate(["sales/a", "sales/a", "sales/b", "_odd [1]"]):
        write_parquet(tmp_path / directory / f"part-{index}.parquet", {"index": [index]})
    assert read_values(f"{publish()}/{pattern}", "index") == expected


@pytest.mark.parametrize("pattern", ["absent", "absent/*.parquet", "*.csv"])
def test_no_data_files_is_an_error(tmp_path, publish, pattern):
    write_parquet(tmp_path / "part.parquet")
    with pytest.raises(di.StorageError, match="no data files"):
        di.read_parquet(f"{publish()}/{pattern}")


def test_relative_paths_and_symbolic_links(tmp_path, monkeypatch):
    target = write_parquet(tmp_path / "data/part.parquet")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/part").symlink_to(target)
    monkeypatch.chdir(tmp_path)
    assert read_values("links", "n") == [1, 2]
    (tmp_path / "links/directory").symlink_to(target.parent)
    assert read_values("links/*/part.parquet", "n") == [1, 2]
    with pytest.raises(di.StorageError, match="link to a directory is not followed"):
        di.read_parquet("links")


def test_files_with_different_hive_keys_are_rejected(tmp_path):
    write_parquet(tmp_path / "k=a/part.parquet")
    write_parquet(tmp_path / "part.parquet")
    with pytest.raises(di.DataError, match=r"has the Hive keys \[\], but .* has \['k'\]"):
        di.read_parquet(tmp_path)


@pytest.mark.parametrize(("marker", "format_name"), MARKERS.items())
def test_table_format_is_rejected_by_name(tmp_path, publish, marker, format_name):
    write_parquet(tmp_path / "table/data/k=a/replaced.parquet")
    write_marker(tmp_path / "table" / marker)
    url = publish()
    for pattern in ["", "table", "table/data", "table/data/k=a", "table/data/*/*.parquet", "*/*/*/r*", "**/*.parquet"]:
        with pytest.raises(di.DataError, match=format_name):
            di.read_parquet(f"{url}/{pattern}")


@pytest.mark.parametrize("name", ["base_0000005", "base_0000005_v0000012", "delta_0000006_0000006_0000"])
@pytest.mark.parametrize("pattern", ["", "*/*", "{name}"])
def test_hive_acid_table_is_rejected_by_name(tmp_path, name, pattern):
    write_parquet(tmp_path / name / "000000_0")
    with pytest.raises(di.DataError, match="Hive ACID"):
        di.read_parquet(tmp_path / pattern.format(name=name))


def test_link_into_table_is_rejected(tmp_path):
    write_parquet(tmp_path / "table/k=a/part.parquet")
    write_marker(tmp_path / "table/_delta_log/0.json")
    (tmp_path / "link").symlink_to(tmp_path / "table/k=a")
    with pytest.raises(di.DataError, match="Delta Lake"):
        di.read_parquet(tmp_path / "link")


def test_check_command_rejects_table_format(tmp_path):
    write_parquet(tmp_path / "table/k=a/part.parquet")
    job_path = tmp_path / "job.yaml"
    job_path.write_text(
        f"input: {tmp_path}/table/k=a\noutput: {tmp_path}/output\nanalyses:\n  fit: {{method: glm, target: x}}\n"
    )
    assert CliRunner().invoke(main, ["check", str(job_path)]).exit_code == 0
    write_marker(tmp_path / "table/_delta_log/0.json")
    result = CliRunner().invoke(main, ["check", str(job_path)])
    assert result.exit_code != 0
    assert "Delta Lake" in result.output


def test_plain_directories_are_not_mistaken_for_tables(tmp_path, publish):
    for name in ["base_2020", "delta_1_2", "delta_20270101_20270131", "metadata"]:
        write_parquet(tmp_path / "plain" / name / "part.parquet", {"n": [1]})
    write_marker(tmp_path / "metadata/columns.metadata.json")
    write_marker(tmp_path / "_committed_1")
    write_marker(tmp_path / "sibling/_delta_log/0.json")
    url = publish()
    assert read_values(f"{url}/plain", "n") == [1] * 4
    assert read_values(f"{url}/[ps]*/base_2020/*", "n") == [1]


def test_inaccessible_ancestors_are_not_an_error(tmp_path):
    directory = write_parquet(tmp_path / "private/data/part.parquet").parent
    (tmp_path / "metadata").mkdir()

    def is_outside(path):
        return not path.startswith(str(directory))

    with deny_access("scandir", is_outside):
        assert read_values(directory, "n") == [1, 2]
        with deny_access("stat", lambda path: path.startswith(str(tmp_path)) and is_outside(path)):
            assert read_values(directory, "n") == [1, 2]
        write_marker(tmp_path / "_delta_log/0.json")
        with pytest.raises(di.DataError, match="Delta Lake"):
            di.read_parquet(directory)


@pytest.mark.parametrize("pattern", ["", "*", "*/*.parquet", "**/*.parquet"])
def test_unlistable_directory_is_an_error(tmp_path, pattern):
    for key in "ab":
        write_parquet(tmp_path / f"k={key}/part.parquet")
    with deny_access("scandir", lambda path: path.endswith("k=b")), pytest.raises(di.StorageError, match="list .*k=b"):
        di.read_parquet(tmp_path / pattern)


@pytest.mark.parametrize(("denied", "pattern"), [("_temporary", ""), ("k=b", "k=[a]/*")])
def test_unlistable_directory_without_matching_files_is_skipped(tmp_path, denied, pattern):
    write_parquet(tmp_path / "k=a/part.parquet")
    write_parquet(tmp_path / denied / "part.parquet")
    with deny_access("scandir", lambda path: path.endswith(denied)):
        assert read_values(tmp_path / pattern, "n") == [1, 2]


@pytest.mark.parametrize(
    "field", ["ETag", "etag", "mtime", "LastModified", "last_modified", "Last-Modified", "modificationTime", "modify"]
)
def test_version_changes_when_size_does_not(field):
    first = DataFile.from_info("part", {"size": 10, field: "1"})
    assert first.is_cacheable
    assert first.version != DataFile.from_info("part", {"size": 10, field: "2"}).version


@pytest.mark.parametrize("info", [{"size": 10}, {"size": 10, "ETag": "", "mtime": None}])
def test_size_alone_is_not_a_version(info):
    file = DataFile.from_info("part", info)
    assert file.version is None
    assert not file.is_cacheable
