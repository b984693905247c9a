"""`drift_test` beside Evidently's default drift preset: false alarms, detections and time, on the same nights."""

import argparse
import os
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd

import dask_distinf as di
from benchmarks.common import DATA_DIRECTORY, measure_best_times
from dask_distinf.jobs import demo
from support.drift_data import BASELINE_DAYS, FAULTS, break_current_day, make_daily_table

os.environ["DO_NOT_TRACK"] = "1"  # Evidently's telemetry.

FLIGHT_COLUMNS = ["date", "dep_delay", "arr_delay", "air_time", "distance", "hour", "carrier", "origin", "dest"]


def run_ours(frame):
    """Return the names of the columns that drifted."""
    return set(di.drift_test(frame, by="is_current", batch="date").drifted)


def run_evidently(frame):
    """Return the columns that the preset marks as drifted. Its own verdict on a table needs half of them."""
    from evidently import Report
    from evidently.presets import DataDriftPreset

    baseline, current = (rows.drop(columns=["date", "is_current"]) for _, rows in frame.groupby("is_current"))
    snapshot = Report([DataDriftPreset()], include_tests=True).run(current, baseline)
    failed = [test["metric_config"]["params"] for test in snapshot.dict()["tests"] if test["status"] == "FAIL"]
    return {parameters["column"] for parameters in failed if "column" in parameters}


MONITORS = {"drift_test": run_ours, "Evidently": run_evidently}


def compare_alarms(monitors, night_count, flight_step):
    """Print the fraction of nights on which each monitor names any column, or for a fault the right ones."""
    flights = demo.load_flights()[FLIGHT_COLUMNS]
    days = flights.date.drop_duplicates().sort_values()[BASELINE_DAYS::flight_step]
    rates = {}
    for name in monitors:
        run = MONITORS[name]
        nights = [make_daily_table(np.random.default_rng(seed)) for seed in range(night_count)]
        windows = (flights[flights.date.between(day - pd.Timedelta(days=BASELINE_DAYS), day)] for day in days)
        flight_alarms = [run(window.assign(is_current=window.date == window.date.max())) for window in windows]
        stationary_alarms = list(map(run, nights))
        rates[name] = {
            "false alarms, stationary": np.mean(list(map(bool, stationary_alarms))),
            "false alarms, stationary, half of the columns": np.mean([len(each) >= 2.5 for each in stationary_alarms]),
            "alarms, flights": np.mean(list(map(bool, flight_alarms))),
            "alarms, flights, half of the columns": np.mean([len(each) >= 4 for each in flight_alarms]),
            **{
                fault: np.mean(
                    [columns <= run(break_current_day(night, fault)) for night in nights[: night_count // 5]]
                )
                for fault, (_, columns) in FAULTS.items()
            },
        }
    print(f"{night_count} stationary nights, {night_count // 5} for each fault, {len(days)} nights of flights")
    print(pd.DataFrame(rates).round(3).to_string())


def write_days(rows_per_day, day_count):
    """Return a directory with a file for each day, of which the last is current."""
    directory = DATA_DIRECTORY / f"drift-{rows_per_day}-{day_count}"
    if not directory.exists():
        directory.mkdir(parents=True)
        for day in range(day_count):
            rows = make_daily_table(np.random.default_rng(day), rows_per_day, day_count=1)
            rows = rows.assign(date=rows.date + pd.Timedelta(days=day), is_current=day == day_count - 1)
            rows.to_parquet(directory / f"{day}.parquet")
    return str(directory)


def compare_times():
    """Print both monitors' times on 10M rows of Parquet, and our peak memory on 10M and 40M."""
    directory = write_days(345_000, 29)
    times = measure_best_times(
        {
            "drift_test": lambda: run_ours(di.read_parquet(directory)),
            "Evidently": lambda: run_evidently(pd.read_parquet(directory)),
        },
        repeats=2,
    )
    print(pd.Series(times).round(2).to_string(), f"\n{times['Evidently'] / times['drift_test']:.1f} times as fast")
    for day_count in (29, 116):
        code = (
            "import dask_distinf as di; from benchmarks.common import get_peak_mebibytes; "
            f"di.drift_test(di.read_parquet({write_days(345_000, day_count)!r}), 'is_current', 'date'); "
            "print(get_peak_mebibytes())"
        )
        print(f"peak memory on {day_count} days: {int(subprocess.check_output([sys.executable, '-c', code]))} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["alarms", "times"])
    parser.add_argument("--nights", type=int, default=500)
    parser.add_argument("--flight-step", type=int, default=1, help="test every n-th night of flights")
    parser.add_argument("--monitors", nargs="+", choices=MONITORS, default=list(MONITORS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    compare_alarms(
        arguments.monitors, arguments.nights, arguments.flight_step
    ) if arguments.part == "alarms" else compare_times()
