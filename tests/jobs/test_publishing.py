import datetime
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import dask_distinf as di
from dask_distinf.jobs import Job, load_job, run_job
from dask_distinf.jobs.dates import infer_logical_date, parse_timestamp
from dask_distinf.storage.files import Location
from tests.jobs.analyses import CLASSIFIER

JOB = {"class": CLASSIFIER}


def assert_latest_is_complete(workspace):
    rows = di.load(workspace.get_published_path("class.json")).n_samples_
    assert workspace.read_manifest()["analyses"]["class"]["rows"]["used"] == rows
    assert f"{rows:,}" in workspace.get_published_path("report.html").read_text()
    assert len(workspace.read_summary("class"))
    return rows


def test_run_killed_at_any_write_leaves_latest_complete(workspace, monkeypatch):
    workspace.run_job(JOB, "nightly", cache=False)
    before = assert_latest_is_complete(workspace)
    write = Location.write
    workspace.write_day(5)
    for allowed in range(6):
        writes = iter(range(allowed))

        def write_or_interrupt(location, data, writes=writes):
            if next(writes, None) is None:
                raise KeyboardInterrupt
            write(location, data)

        with monkeypatch.context() as patch:
            patch.setattr(Location, "write", write_or_interrupt)
            try:
                workspace.run_job(JOB, "nightly", cache=False)
            except KeyboardInterrupt:
                assert assert_latest_is_complete(workspace) == before
    assert workspace.run_job(JOB, "nightly", cache=False).is_latest
    assert assert_latest_is_complete(workspace) > before


def test_retry_of_finished_run_adds_no_directory(workspace):
    assert (
        workspace.run_job(JOB, "nightly").url
        == workspace.run_job(JOB, "nightly").url
        == str(workspace.output / "runs/nightly")
    )


def test_backfill_does_not_replace_newer_run(workspace):
    def run_until(day, **keys):
        return workspace.run_job(JOB, f"to-{day}", window={"column": "date", "end": f"2020-01-0{day}"} | keys)

    workspace.write_all_days(lambda rows: rows.assign(date=rows.date.map(lambda date: date.replace(year=2020))))
    assert [run_until(4).is_latest, run_until(2).is_latest, workspace.read_latest()["run_id"]] == [True, False, "to-4"]
    assert not workspace.run_job(JOB, as_of="2020-01-03T23:00:00-00:30").is_latest
    assert not workspace.run_job(JOB, filters=[["date", "==", "2020-01-01"]]).is_latest
    shutil.rmtree(workspace.output / "runs/to-4")
    assert run_until(3).is_latest


@pytest.mark.parametrize(
    ("keys", "day"),
    [
        ({"filters": [["signup", "<", "2020-01-01"]], "window": {"column": "day", "end": "2026-02-15"}}, "2026-02-15"),
        ({"filters": [["day", "<", "2026-03-01"], ["day", "<", "2026-04-01"]]}, "2026-03-01"),
        ({"filters": [["dt", "==", 20261201]]}, "2026-12-01"),
        ({"input": "s3://lake/month=2026-05/"}, "2026-05-01"),
        ({"filters": [["day", ">", "2020-01-01"], ["amount", "<", 1234]]}, "2027-01-01"),
    ],
)
def test_logical_date_is_last_included_date(keys, day):
    job = Job(**{"input": "lake", "output": "out", "analyses": JOB} | keys)
    assert infer_logical_date(job, parse_timestamp("2027-01-01")) == parse_timestamp(day)


def test_retry_of_old_run_does_not_become_latest(workspace):
    workspace.run_job(JOB, "old")
    workspace.run_job({"other": CLASSIFIER}, "new")
    assert (workspace.run_job(JOB, "old").is_latest, workspace.read_latest()["run_id"]) == (False, "new")


def test_newest_of_concurrent_runs_is_latest(workspace):
    job = load_job(workspace.write_job(JOB))
    with ThreadPoolExecutor(6) as threads:
        runs = list(threads.map(lambda day: run_job(job, "same", f"2026-02-0{day}"), [3, 6, 1, 5, 2, 4]))
    assert len({run.url for run in runs}) == 6
    assert workspace.read_latest()["as_of"].startswith("2026-02-06")
    assert_latest_is_complete(workspace)


def test_exclusive_creation_has_one_winner(tmp_path):
    start = threading.Barrier(4)

    def create_file(number):
        start.wait()
        return Location.from_url(tmp_path / str(number // 4)).create_exclusively()

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(create_file, range(2000))) == 500


def test_older_run_never_overwrites_concurrent_newer_run(workspace, monkeypatch):
    """So there is no instant at which a kill would leave the older one as the latest."""
    job = load_job(workspace.write_job(JOB))
    write = Location.write
    written_run_ids = []
    newer_runs = []

    def write_after_newer_run(location, data):
        if location.path.endswith("latest.json") and not newer_runs:
            newer_runs.append(threads.submit(run_job, job, "new", "2026-02-02"))
            wait(newer_runs, timeout=1)
        write(location, data)
        written_run_ids.extend([json.loads(data)["run_id"]] if location.path.endswith("latest.json") else [])

    monkeypatch.setattr(Location, "write", write_after_newer_run)
    with ThreadPoolExecutor(1) as threads:
        run_job(job, "old", "2026-02-01")
    assert set(written_run_ids[written_run_ids.index("new") :]) == {"new"}


@pytest.mark.parametrize("damage", [b"", b"[]", b"{}"])
def test_damaged_manifest_or_foreign_marker_does_not_block_next_run(workspace, damage):
    workspace.run_job(JOB, "nightly", "2026-02-02")
    workspace.get_published_path("manifest.json").write_bytes(damage)
    (workspace.output / ".published" / "Thumbs.db").touch()
    assert workspace.run_job(JOB, "nightly", "2026-02-01").is_latest
    assert_latest_is_complete(workspace)


def test_manifest_records_run_without_credentials(workspace):
    workspace.run_job(JOB, storage_options={"secret": "hunter2-hunter2"})
    manifest = workspace.read_manifest()
    assert [file["bytes"] for file in manifest["inputs"]] == [
        path.stat().st_size for path in sorted(workspace.input.iterdir())
    ]
    assert (manifest["job"]["analyses"], manifest["packages"]["dask-distinf"]) == (JOB, di.__version__)
    assert not [path for path in workspace.output.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert json.dumps(manifest, allow_nan=False)


@pytest.mark.parametrize("run_id", ["../up", "a/b", "", ".hidden"])
def test_run_id_cannot_traverse_directories(workspace, run_id):
    with pytest.raises(di.ParameterError, match="run id"):
        workspace.run_job(JOB, run_id)


def test_output_inside_input_is_refused(workspace):
    alias = workspace.input.with_name("alias")
    alias.symlink_to(workspace.input)
    for source in workspace.input, workspace.input / "**/*.parquet", alias:
        with pytest.raises(di.JobError, match="inside the input"):
            workspace.run_job(JOB, input=str(source), output=str(workspace.input / "models"))
    assert [workspace.run_job(JOB, output=str(workspace.input / "_models")).files_read for _ in range(2)] == [4, 0]


@pytest.mark.parametrize(
    ("as_of", "message"),
    [("2972-01-08", "in the future"), ("0001-01-01T00:00+01:00", "years 1 to 9999"), ("tomorrow", "ISO date")],
)
def test_invalid_as_of_is_refused_before_any_write(workspace, as_of, message):
    with pytest.raises(di.ParameterError, match=message):
        workspace.run_job(JOB, as_of=as_of)
    assert not workspace.output.exists()


def test_as_of_within_tolerance_is_accepted_and_does_not_outrank_next_run(workspace):
    now = datetime.datetime.now(datetime.UTC)
    easternmost_date = (now + datetime.timedelta(hours=14)).date()
    for as_of in (str(now), easternmost_date, str(now + datetime.timedelta(hours=23))):
        assert workspace.run_job(JOB, as_of=as_of).is_latest
    assert workspace.run_job(JOB).is_latest
    with pytest.raises(di.ParameterError, match="in the future"):
        workspace.run_job(JOB, as_of=now + datetime.timedelta(hours=25))
