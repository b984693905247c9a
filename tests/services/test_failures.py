"""Workers, runners and storage that fail during a run."""

import signal
import threading
import time

import pytest

from tests.services.dask_cluster import DaskCluster
from tests.services.job_runner import JOB_PATH, assert_latest_run_matches, start_run
from tests.services.object_storage import SECRET_KEY, make_flights


@pytest.fixture
def job_path(proxy, tmp_path):
    """A job whose storage requests, including those of the workers, all go through `proxy`."""
    path = tmp_path / "job.yaml"
    path.write_text(f"{JOB_PATH.read_text()}storage_options: {{endpoint_url: '{proxy.endpoint}'}}\n")
    return path


def is_read_of_week_7(method, path):
    return method == "GET" and path.endswith("/week-07.parquet")


def test_workers_killed_during_read_do_not_change_result(processes, minio, proxy, job_path, bucket):
    cluster = DaskCluster(processes, **minio.environment)
    workers_to_kill = list(cluster.workers)

    def kill_workers(method, path):
        # Killing both workers loses the running task and every completed summary.
        if is_read_of_week_7(method, path) and workers_to_kill:
            while workers_to_kill:
                workers_to_kill.pop().kill()
            cluster.start_worker()

    proxy.on_request = kill_workers
    start_run(processes, bucket, cluster, job_path=job_path).check_output()

    assert not any(worker.is_running for worker in cluster.workers)
    assert_latest_run_matches(bucket, range(12))


class RunnerKiller:
    """A proxy callback that kills the newest process.

    It does so at request `request_number`, at the write of published file `write_number`, or at the first
    request after the write of latest.json, whichever comes first. Both numbers count from 1.
    """

    def __init__(self, processes, *, request_number=None, write_number=None):
        self.processes = processes
        self.request_number = request_number
        self.write_number = write_number
        self.request_count = 0
        self.write_count = 0
        self.has_published = False

    def __call__(self, method, path):
        self.request_count += 1
        self.write_count += method == "PUT" and "/cache/" not in path and not path.endswith("/.claimed")
        if self.request_count == self.request_number or self.write_count == self.write_number or self.has_published:
            self.processes.started[-1].kill()
        self.has_published |= method == "PUT" and path.endswith("/latest.json")


def test_latest_run_is_complete_whenever_runner_is_killed(processes, proxy, job_path, bucket, cluster, rng):
    """Kill the runner at 20 random requests, at each write of a published file, and after the last write.

    Every other run reuses the ID in latest.json. The input changes before each run, so a mix of files from two
    runs is detected.
    """
    start_run(processes, bucket, cluster, job_path=job_path).check_output()
    published_weeks = range(12)
    latest_changed = []

    def run_until_killed(killer):
        nonlocal published_weeks
        run_index = len(latest_changed)
        weeks = [*range(11), 12 + run_index]
        bucket.write_week(11, make_flights(weeks[-1]))
        previous_latest = bucket.read_latest()
        run_id = previous_latest["run_id"] if run_index % 2 else f"try-{run_index}"
        proxy.on_request = killer
        runner = start_run(processes, bucket, cluster, f"--run-id={run_id}", job_path=job_path)
        assert runner.wait() == -signal.SIGKILL, runner.output
        proxy.on_request = lambda method, path: None
        time.sleep(0.3)  # An in-flight write may still complete.
        latest_changed.append(bucket.read_latest() != previous_latest)
        if latest_changed[-1]:
            published_weeks = weeks
        assert_latest_run_matches(bucket, published_weeks)
        return run_id, weeks

    full_run = RunnerKiller(processes)
    run_until_killed(full_run)
    for request_index in rng.choice(full_run.request_count, 20, replace=False):
        run_until_killed(RunnerKiller(processes, request_number=request_index + 1))
    for write_number in range(full_run.write_count, 0, -1):
        run_id, weeks = run_until_killed(RunnerKiller(processes, write_number=write_number))
    assert latest_changed[0]
    assert not latest_changed[-1]

    start_run(processes, bucket, cluster, f"--run-id={run_id}", job_path=job_path).check_output()
    assert_latest_run_matches(bucket, weeks)


@pytest.mark.parametrize("trigger", ["list-type=2", "/week-07.parquet", "/report.html", "/latest.json"])
def test_run_survives_two_second_storage_outage(processes, minio, proxy, job_path, bucket, cluster, trigger):
    restart_timer = threading.Timer(2, minio.start)

    def stop_minio(method, path):
        if trigger in path and restart_timer.ident is None:
            minio.process.kill()
            restart_timer.start()

    proxy.on_request = stop_minio
    runner = start_run(processes, bucket, cluster, job_path=job_path)
    runner.wait()
    restart_timer.join()

    runner.check_output()
    assert_latest_run_matches(bucket, range(12))


def test_truncated_response_is_retried(processes, proxy, job_path, bucket, cluster):
    faults = ["truncate"]
    proxy.on_request = lambda method, path: faults.pop() if faults and is_read_of_week_7(method, path) else None
    start_run(processes, bucket, cluster, job_path=job_path).check_output()

    assert not faults
    assert_latest_run_matches(bucket, range(12))


@pytest.mark.parametrize("unreachable_path", ["/week-12.parquet", "/report.html"])
def test_permanent_outage_names_file_and_keeps_latest(processes, proxy, job_path, bucket, cluster, unreachable_path):
    start_run(processes, bucket, cluster, job_path=job_path).check_output()
    bucket.write_week(12, make_flights(12))
    proxy.on_request = lambda method, path: "drop" if path.endswith(unreachable_path) else None
    runner = start_run(processes, bucket, cluster, job_path=job_path, AWS_MAX_ATTEMPTS="1")

    assert runner.wait() == 2
    assert unreachable_path in runner.output
    assert "Traceback" not in runner.output
    assert SECRET_KEY not in runner.output
    assert_latest_run_matches(bucket, range(12))
