import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from dask_distinf.cli import main
from dask_distinf.jobs import load_job, run_job


def make_daily_rows(day, row_count=1000):
    rng = np.random.default_rng(day)
    frame = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=list("abcd"))
    frame["shop"] = rng.choice(["north", "south", "west"], row_count)
    frame["y"] = 2 * frame.a + (frame.shop == "west") * (1 + frame.b) + rng.normal(size=row_count)
    frame["high"] = frame.y > 0.5
    frame["date"] = pd.Timestamp("2026-01-01") + pd.Timedelta(days=day - 1)
    frame.loc[rng.random(row_count) < 0.05, "c"] = np.nan
    frame.loc[rng.random(row_count) < 0.05, "d"] = np.nan
    return frame


class Workspace:
    """An input of four daily files, a job file and an output."""

    def __init__(self, directory):
        self.input = directory / "input"
        self.output = directory / "output"
        self.job_path = directory / "job.yaml"
        self.input.mkdir()
        self.write_all_days()

    def write_day(self, day, transform=lambda frame: frame, row_count=1000):
        transform(make_daily_rows(day, row_count)).to_parquet(self.input / f"day-{day}.parquet")

    def write_all_days(self, transform=lambda frame: frame):
        for day in range(1, 5):
            self.write_day(day, transform)

    def read_rows(self):
        return pd.read_parquet(self.input)

    def write_job(self, analyses, **keys):
        job = {"input": str(self.input), "output": str(self.output), "analyses": analyses, **keys}
        self.job_path.write_text(json.dumps(job))
        return self.job_path

    def run_job(self, analyses, run_id=None, as_of=None, **keys):
        return run_job(load_job(self.write_job(analyses, **keys)), run_id, as_of)

    def read_latest(self):
        return json.loads((self.output / "latest.json").read_text())

    def get_published_path(self, name) -> Path:
        return self.output / self.read_latest()["path"] / name

    def read_manifest(self):
        return json.loads(self.get_published_path("manifest.json").read_text())

    def read_summary(self, analysis):
        table = pd.read_parquet(self.get_published_path(f"{analysis}.parquet"))
        return table.drop(columns=["run_id", "as_of", "analysis"])


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def run_cli():
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
