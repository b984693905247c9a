"""Jobs: analyses that share scans of a Parquet input, and the runs that they publish."""

from dask_distinf.jobs.diff import diff_runs
from dask_distinf.jobs.history import promote_run, prune_runs
from dask_distinf.jobs.run import Run, check_job, run_job
from dask_distinf.jobs.spec import Job, load_job

__all__ = ["Job", "Run", "check_job", "diff_runs", "load_job", "promote_run", "prune_runs", "run_job"]
