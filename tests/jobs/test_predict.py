import datetime
import decimal
import os

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dask_distinf as di
from dask_distinf.jobs.predict import score_parquet
from dask_distinf.jobs.stored_index import find_index_fields, read_index_columns
from dask_distinf.readers.parquet import open_dataset
from tests.jobs.analyses import CLASSIFIER, ONE_PASS

pytestmark = pytest.mark.filterwarnings("ignore::dask_distinf.MissingValuesWarning")

CURVE = {"method": "isotonic_regression", "target": "y", "features": ["a"]}
RULES = {
    "regression": ONE_PASS,
    "classes": CLASSIFIER,
    "classes by group": CLASSIFIER | {"features": ["a", "d"], "group_by": "shop"},
    "curve": CURVE,
    "grouped imputed curves": CURVE | {"group_by": "shop", "impute": "mean", "holdout": 0.2},
}


@pytest.mark.parametrize("analysis", RULES.values(), ids=RULES)
def test_written_scores_equal_predict(workspace, run_cli, tmp_path, analysis):
    workspace.run_job({"rule": analysis})
    workspace.write_day(5, lambda rows: rows.assign(a=np.nan), row_count=3)
    workspace.write_day(6, row_count=0)
    assert (
        run_cli("predict", workspace.output, workspace.input, tmp_path / "scored", "--analysis", "rule").exit_code == 0
    )
    scored = pd.read_parquet(tmp_path / "scored")
    expected = di.load(workspace.get_published_path("rule.json")).predict(workspace.read_rows())
    pd.testing.assert_frame_equal(scored.drop(columns="prediction"), workspace.read_rows())
    np.testing.assert_allclose(scored.prediction.astype(float), expected.astype(float))


def test_overwrite_requires_flag_and_replaces_only_scores(workspace, run_cli, tmp_path):
    workspace.run_job({"rule": ONE_PASS})
    score = ("predict", workspace.get_published_path("rule.json"), workspace.input)
    assert [run_cli(*score, tmp_path / "scored").exit_code for _ in range(2)] == [0, 2]
    (workspace.input / "day-4.parquet").unlink()
    assert run_cli(*score, tmp_path / "scored", "--overwrite", "--keep", "date").exit_code == 0
    assert pd.read_parquet(tmp_path / "scored").shape == (3000, 2)
    assert [
        run_cli(*score, directory, "--overwrite").exit_code for directory in (workspace.input, workspace.output)
    ] == [2, 2]


def test_hive_key_matches_as_text_or_integer(workspace, run_cli, tmp_path):
    rows = workspace.read_rows().assign(site=lambda d: d.shop.map({"north": "007", "south": "100", "west": "250"}))
    rows.to_parquet(tmp_path / "all", partition_cols=["site"])
    rows[rows.site != "007"].rename_axis("id").to_parquet(tmp_path / "some", partition_cols=["site"])
    analyses = {
        "by": ONE_PASS | {"features": ["a"], "group_by": "site"},
        "with": ONE_PASS | {"features": ["a", "site"]},
    }
    workspace.run_job(analyses, input=str(tmp_path / "all"))
    for name in analyses:
        run_cli("predict", workspace.get_published_path(f"{name}.json"), tmp_path / "some", tmp_path / name)
        scored = pd.read_parquet(tmp_path / name)
        np.testing.assert_allclose(
            scored.prediction, di.load(workspace.get_published_path(f"{name}.json")).predict(rows.loc[scored.id])
        )


@pytest.fixture
def rule_path(tmp_path):
    di.GLM().fit(pd.DataFrame({"a": [0, 1, 2, 3, 4.0], "y": [0, 2.1, 3.9, 6, 8]}), "y").save(tmp_path / "rule.json")
    return tmp_path / "rule.json"


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    "source",
    [
        "scores",
        "alias",
        "other/../scores",
        "s*/scored-0000?.parquet",
        "symbolic",
        "hard",
        "al*",
        "simplecache::{}/scores",
    ],
)
@pytest.mark.parametrize("destination", ["scores", "alias", "other/../scores/"])
def test_overwrite_never_deletes_source(workspace, rule_path, tmp_path, monkeypatch, source, destination):
    monkeypatch.chdir(tmp_path)
    score_parquet(rule_path, workspace.input / "day-1.parquet", "scores")
    os.symlink("scores", "alias")
    for name in ("other", "symbolic", "hard"):
        os.mkdir(name)
    os.symlink("../scores/scored-00000.parquet", "symbolic/part.parquet")
    os.link("scores/scored-00000.parquet", "hard/part.parquet")
    expected = read_directory(tmp_path / "scores")
    with pytest.raises(di.StorageError, match="inside each other|link to a directory"):
        score_parquet(rule_path, source.format(tmp_path), destination, keep=["a"], overwrite=True)
    assert read_directory(tmp_path / "scores") == expected


def test_failed_overwrite_preserves_earlier_scores(workspace, rule_path, tmp_path):
    score_parquet(rule_path, workspace.input, tmp_path / "scores")
    expected = read_directory(tmp_path / "scores")
    workspace.write_day(4, lambda rows: rows.assign(a="text"))
    with pytest.raises(di.DataError, match="day-4"):
        score_parquet(rule_path, workspace.input, tmp_path / "scores", keep=["b"], overwrite=True)
    # A task that was running when another failed may still stage a hidden file, which the next overwrite deletes.
    assert {name: data for name, data in read_directory(tmp_path / "scores").items() if name[0] != "."} == expected


def test_overwrite_on_object_store_leaves_only_new_scores(workspace, rule_path, tmp_path):
    url = f"memory://{tmp_path.name}/scores"
    for source in (workspace.input, workspace.input / "day-2.parquet"):
        score_parquet(rule_path, source, url, overwrite=True)
    filesystem = fsspec.filesystem("memory")
    assert [os.path.basename(path) for path in filesystem.find(url)] == ["_SUCCESS", "scored-00000.parquet"]
    assert set(pd.read_parquet(f"{url}/scored-00000.parquet").date.dt.day) == {2}
    filesystem.rm(url, recursive=True)


@pytest.mark.parametrize("name", ["id", None])
@pytest.mark.parametrize(
    "indexes",
    [(range(5, 8), range(20, 11, -3)), (range(3), [9, 4, 7]), ([9, 4, 7], range(3)), (list("abc"), list("def"))],
)
def test_stored_index_is_preserved(rule_path, tmp_path, name, indexes):
    (tmp_path / "rows").mkdir()
    for number, index in enumerate(indexes):
        pd.DataFrame({"a": [1.0, 2, 3]}, pd.Index(index, name=name)).to_parquet(tmp_path / f"rows/{number}.parquet")
    score_parquet(rule_path, tmp_path / "rows", tmp_path / "scores")
    scored = pd.read_parquet(tmp_path / "scores")
    assert list(scored[name] if name else scored.index) == [*indexes[0], *indexes[1]]
    assert set(scored) == {"a", "prediction", name} - {None}


def test_range_index_can_be_kept_by_name_and_split_by_row_group(rule_path, tmp_path):
    path = tmp_path / "rows.parquet"
    pd.DataFrame({"a": np.arange(9.0)}, pd.RangeIndex(100, 118, 2, name="id")).to_parquet(path, row_group_size=3)
    score_parquet(rule_path, path, tmp_path / "scores", keep=["id"])
    assert list(pd.read_parquet(tmp_path / "scores")) == ["id", "prediction"]
    dataset = open_dataset(path, blocksize=1)
    columns = read_index_columns(dataset.reader.root, dataset.fragments[1], find_index_fields(dataset))
    assert columns["id"].to_pylist() == [106, 108, 110]


def test_output_has_only_types_that_spark_reads(rule_path, tmp_path):
    instant = datetime.datetime(2026, 1, 2, 3, 4, 5, 678901)
    nanoseconds = pa.array([pd.Timestamp(instant).value + 999], pa.timestamp("ns"))
    columns = {
        "a": (pa.array([1], pa.uint8()), pa.array([1], pa.int16())),
        "id": (pa.array([2**64 - 1], pa.uint64()), pa.array([decimal.Decimal(2**64 - 1)], pa.decimal128(20, 0))),
        "half": (pa.array([1.5], pa.float16()), pa.array([1.5], pa.float32())),
        "timestamp": (nanoseconds, pa.array([instant])),
        "time": (pa.array([instant.time()]), pa.array(["03:04:05.678901"])),
        "nested": (
            pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, 1], nanoseconds)], ["times"]),
            pa.array([{"times": [instant]}]),
        ),
    }
    pq.write_table(pa.table({name: pair[0] for name, pair in columns.items()}), tmp_path / "rows.parquet")
    score_parquet(rule_path, tmp_path / "rows.parquet", tmp_path / "scores")
    expected = pa.table({name: pair[1] for name, pair in columns.items()})
    assert pq.read_table(tmp_path / "scores").drop_columns("prediction").equals(expected)


def test_output_files_have_one_schema(workspace, rule_path, tmp_path):
    workspace.write_all_days(lambda rows: rows.assign(count=1))
    workspace.write_day(3, lambda rows: rows.assign(count=0.5))
    score_parquet(rule_path, workspace.input, tmp_path / "scores")
    assert {pq.read_schema(path).field("count").type for path in tmp_path.glob("scores/*.parquet")} == {pa.float64()}
    assert pd.read_parquet(tmp_path / "scores")["count"].sum() == 3500


def test_command_prints_counts_of_unseen_levels_and_nulls(workspace, run_cli, tmp_path):
    workspace.run_job({"rule": {"method": "glm", "target": "y", "features": ["a", "shop"]}})
    workspace.write_day(5, lambda rows: rows.assign(shop="new"), row_count=17)
    workspace.write_day(6, lambda rows: rows.assign(a=np.nan), row_count=23)
    output = run_cli("predict", workspace.output, workspace.input, tmp_path / "scores", "--analysis", "rule").output
    assert [text for text in ("4,040", "17 in 'shop'", "23") if text not in output] == []
