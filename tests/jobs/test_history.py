import json
import os
import shutil
import time

import pandas as pd
import pytest

import dask_distinf as di
from dask_distinf.jobs import promote_run, prune_runs
from dask_distinf.storage.files import Location
from tests.jobs.analyses import CLASSIFIER

JOB = {"class": CLASSIFIER}


def run_days(workspace, days):
    return [workspace.run_job(JOB, f"day-{day}", f"2026-02-0{day}").is_latest for day in days]


def list_run_names(workspace):
    return sorted(os.listdir(workspace.output / "runs"))


def test_rollback_holds_until_next_newer_run(workspace, run_cli):
    run_days(workspace, [2, 3, 4])
    assert run_cli("promote", workspace.output, "day-2").exit_code == 0
    assert workspace.read_latest()["path"] == "runs/day-2"
    assert run_days(workspace, [1]) == [False]
    assert workspace.read_latest()["path"] == "runs/day-2"
    assert workspace.run_job(JOB, "corrected", "2026-02-03").is_latest


@pytest.mark.parametrize("chosen", ["nightly", "typo"])
def test_promote_releases_output_pinned_by_future_date(workspace, chosen):
    workspace.run_job(JOB, "typo")
    manifest_path = workspace.get_published_path("manifest.json")
    manifest_path.write_text(json.dumps(workspace.read_manifest() | {"as_of": "2972-01-08T00:00:00+00:00"}))
    (marker,) = (workspace.output / ".published").iterdir()
    marker.rename(marker.with_name(f"2972-01-08T000000.000000_{marker.name.partition('_')[2]}"))
    assert not workspace.run_job(JOB, "nightly").is_latest
    promote_run(workspace.output, chosen)
    assert workspace.read_latest()["run_id"] == chosen
    assert workspace.run_job(JOB, "next").is_latest


@pytest.mark.parametrize("name", ["day-9", "incomplete", "copy", "../runs/day-1"])
def test_promote_refuses_anything_but_complete_run(workspace, name):
    run_days(workspace, [1, 2])
    (workspace.output / "runs/incomplete").mkdir()
    shutil.copytree(workspace.output / "runs/day-1", workspace.output / "runs/copy")
    with pytest.raises(di.StorageError, match="no complete run.*'day-"):
        promote_run(workspace.output, name)
    assert workspace.read_latest()["run_id"] == "day-2"


def test_prune_keeps_newest_runs_by_logical_date(workspace, run_cli):
    run_days(workspace, [4, 3, 1, 2])
    output = run_cli("prune", workspace.output, "--keep", 2, "--dry-run").output
    assert output == "runs/day-1\nruns/day-2\nWould delete 2 runs.\n"
    assert len(list_run_names(workspace)) == 4
    assert run_cli("prune", workspace.output, "--keep", 2).exit_code == 0
    assert list_run_names(workspace) == ["day-3", "day-4"]


def test_prune_keeps_latest_newer_and_unfinished_runs_and_foreign_directories(workspace):
    run_days(workspace, [1, 2, 3])
    promote_run(workspace.output, "day-2")
    for name, age_days in {"writing/.claimed": 0, "killed/.claimed": 2, "notes/readme": 2}.items():
        path = workspace.output / "runs" / name
        path.parent.mkdir()
        path.touch()
        os.utime(path, (time.time() - age_days * 86400,) * 2)
    assert prune_runs(workspace.output, keep=1) == ["runs/day-1", "runs/killed"]
    assert list_run_names(workspace) == ["day-2", "day-3", "notes", "writing"]


def test_prune_keeps_run_that_is_promoted_concurrently(workspace, monkeypatch):
    run_days(workspace, [1, 2])
    remove = Location.remove

    def promote_then_remove(location, names):
        monkeypatch.setattr(Location, "remove", remove)
        promote_run(workspace.output, "day-1")
        remove(location, names)

    monkeypatch.setattr(Location, "remove", promote_then_remove)
    assert prune_runs(workspace.output, keep=1) == []
    assert workspace.read_manifest()["run_id"] == "day-1"


def test_prune_refuses_output_without_latest(workspace):
    run_days(workspace, [1, 2])
    (workspace.output / "latest.json").unlink()
    with pytest.raises(di.StorageError, match="latest.json is missing"):
        prune_runs(workspace.output, keep=1)


def test_tables_of_all_runs_read_as_one(workspace):
    workspace.write_all_days(lambda rows: rows.rename(columns={"shop": "analysis"}))
    job = {"fit": {"method": "glm", "target": "y", "features": ["a"], "group_by": "analysis"}}
    workspace.run_job(job, "first", "2026-02-01")
    workspace.run_job(job, "second", "2026-02-02T03:00+02:00")
    table = pd.read_parquet(sorted(workspace.output.glob("runs/*/fit.parquet")))
    assert table.index.names == ["analysis_", "feature"]
    assert table.groupby(["run_id", "as_of", "analysis"]).size().to_dict() == {
        ("first", pd.Timestamp("2026-02-01T00:00Z"), "fit"): 6,
        ("second", pd.Timestamp("2026-02-02T01:00Z"), "fit"): 6,
    }
