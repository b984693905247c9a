"""`drift_test` as a job's gate."""

import numpy as np
import pandas as pd
import pytest

import dask_distinf as di


def make_monitor(current_date, **keys):
    compare = {"column": "date", "baseline": {"end": current_date}, "current": {"values": [current_date]}}
    return {"gate": {"method": "drift_test", "compare": compare, "fail_below": 0.001, **keys}}


@pytest.fixture
def lake(workspace):
    for day in range(5, 13):
        workspace.write_day(day)
    return workspace


def test_job_equals_the_function(lake):
    assert not lake.run_job(make_monitor("2026-01-12")).drifted
    rows = lake.read_rows()
    expected = di.drift_test(rows.assign(is_current=rows.date == "2026-01-12"), by="is_current", batch="date")
    pd.testing.assert_frame_equal(lake.read_summary("gate"), expected.summary())


def test_gate_names_the_broken_column_and_exits_with_3(lake, run_cli):
    lake.write_day(12, lambda rows: rows.assign(b=rows.b.where(rows.index % 5 > 0)))
    assert run_cli("run", lake.write_job(make_monitor("2026-01-12"))).exit_code == 3
    assert di.load(lake.get_published_path("gate.json")).drifted == ["b"]
    assert "b: null rate" in lake.get_published_path("report.html").read_text()


def test_next_night_reads_only_the_new_day_and_the_one_that_joined_the_baseline(lake):
    assert lake.run_job(make_monitor("2026-01-11")).files_read == 11
    assert lake.run_job(make_monitor("2026-01-12")).files_read == 2
    incremental = lake.read_summary("gate")
    lake.run_job(make_monitor("2026-01-12"), cache=False)
    pd.testing.assert_frame_equal(incremental, lake.read_summary("gate"))


def test_timestamps_are_batched_by_day_and_other_time_columns_are_monitored(lake):
    for day in range(1, 13):
        hours = pd.to_timedelta(np.arange(1000) % 24, "h")
        lake.write_day(day, lambda rows: rows.assign(date=rows.date + hours, shipped=rows.date))  # noqa: B023
    compare = {"column": "date", "baseline": {"end": "2026-01-12"}, "current": {"start": "2026-01-12"}}
    lake.run_job(make_monitor("", compare=compare))
    result = di.load(lake.get_published_path("gate.json"))
    assert (len(result.batches), result.partly_monitored) == (12, ("shipped",))


def test_fail_below_is_the_significance(lake):
    lake.run_job(make_monitor("2026-01-12", fail_below=0.02))
    assert di.load(lake.get_published_path("gate.json")).significance == 0.02


def test_batch_is_required_without_compare(lake):
    with pytest.raises(di.JobError, match="needs the option batch"):
        lake.run_job({"gate": {"method": "drift_test", "target": "high"}})


@pytest.mark.parametrize("missing_day", [10, 11, 12])
def test_gate_fires_on_a_day_without_rows_anywhere_in_the_window(lake, missing_day):
    (lake.input / f"day-{missing_day}.parquet").unlink()
    current = {"start": "2026-01-10", "end": "2026-01-13"}
    lake.run_job(make_monitor("", compare={"column": "date", "baseline": {"end": "2026-01-10"}, "current": current}))
    row = lake.read_summary("gate").loc["(rows)"]
    assert (row.drifted, row.batch, row.observed) == (True, f"2026-01-{missing_day}", pytest.approx(0, abs=1e-9))


def test_days_between_listed_values_are_not_expected(lake):
    compare = {"column": "date", "baseline": {"end": "2026-01-10"}, "current": {"values": ["2026-01-10", "2026-01-12"]}}
    assert not lake.run_job(make_monitor("", compare=compare)).drifted


@pytest.mark.parametrize(("zone", "time"), [(None, "06:00"), ("UTC", "00:00-05:00"), ("Asia/Tokyo", "18:30")])
def test_window_that_starts_after_midnight_splits_no_day(lake, zone, time):
    minutes = pd.to_timedelta(np.arange(1440), "min")
    for day in range(1, 13):
        lake.write_day(day, lambda rows: rows.assign(date=(rows.date + minutes).dt.tz_localize(zone)), 1440)
    start, split, end = (f"2026-01-{day:02}T{time}" for day in (1, 11, 12))
    compare = {"column": "date", "baseline": {"start": start, "end": split}, "current": {"start": split, "end": end}}
    assert not lake.run_job(make_monitor("", compare=compare)).drifted
    result = di.load(lake.get_published_path("gate.json"))
    assert (result.batches[-1], result.baseline_count) == ("2026-01-11", 10)
    assert result.summary().observed["(rows)"] == pytest.approx(1440)
