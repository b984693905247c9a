"""`mean_test` as the gate of a job."""

import numpy as np
import pandas as pd
import pytest

import dask_distinf as di
from dask_distinf.jobs import Job, run_job


def make_days(rng):
    """Return 29 days of 500 rows, whose daily means vary far more than sampling explains."""
    day = np.arange(29).repeat(500)
    seconds = pd.to_timedelta(86_400 * (day + rng.random(len(day))), unit="s")
    frame = pd.DataFrame({"time": pd.Timestamp("2026-02-01") + seconds, "day": day})
    daily_means = np.append(rng.normal(size=28), 1.0)
    return frame.assign(delay=daily_means[day] + rng.normal(size=len(day)), shop=rng.choice(list("abc"), len(day)))


def run_gate(directory, frame, boundary="2026-03-01", **options):
    directory.mkdir()
    frame.to_parquet(directory / "rows.parquet")
    compare = {"column": "time", "baseline": {"end": boundary}, "current": {"start": boundary}}
    gate = {"method": "mean_test", "features": ["delay", "shop"], "compare": compare, "fail_below": 0.001}
    job = Job(
        input=str(directory / "rows.parquet"),
        output=str(directory / "output"),
        analyses={"gate": gate | {"options": options}},
    )
    has_fired = bool(run_job(job).drifted)
    return has_fired, di.load(next(directory.glob("output/runs/*/gate.json")))


def test_gate_uses_calendar_days_as_clusters(rng, tmp_path):
    frame = make_days(rng)
    has_fired, result = run_gate(tmp_path / "days", frame)
    expected = di.mean_test(frame.drop(columns="time").assign(late=frame.day == 28), by="late", cluster="day")
    assert (has_fired, result.pvalue) == (False, pytest.approx(expected.pvalue))
    assert run_gate(tmp_path / "rows", frame, cluster=None)[0]
    assert run_gate(tmp_path / "shift", frame.assign(delay=frame.delay + 10 * (frame.day == 28)))[0]


def test_unreachable_gate_is_an_error(rng, tmp_path):
    with pytest.raises(di.DataError, match="gate can never fire.*fail_below is 0.001"):
        run_gate(tmp_path / "gate", make_days(rng), "2026-02-21", method="buckets", cluster="day")
