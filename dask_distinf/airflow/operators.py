"""Operators that run a job file."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from airflow.sdk import Asset, BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException

from dask_distinf.airflow.hooks import DaskHook, get_s3_options


class BaseJobOperator(BaseOperator):
    """Base class of the operators that run a job file. Subclasses implement `run_job`.

    Parameters
    ----------
    job : str
        The path or URL of the job file.
    parameters : mapping, optional
        Values for the job file's ``${NAME}`` placeholders. Airflow displays them, so pass no secrets.
    run_id : str, optional
        The name of the run's directory. The default is the same for every try of a task instance.
    as_of : str, optional
        The run's date, by default the DAG run's logical date. A backfill does not replace a newer ``latest.json``.
    **kwargs
        Passed to ``airflow.sdk.BaseOperator``.
    """

    template_fields: Sequence[str] = ("job", "parameters", "run_id", "as_of")
    template_fields_renderers = {"parameters": "json"}

    def __init__(
        self,
        *,
        job: str,
        parameters: Mapping[str, object] | None = None,
        run_id: str | None = None,
        as_of: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job = job
        self.parameters = parameters or {}
        self.run_id = run_id
        self.as_of = as_of

    def run_job(self, parameters: dict[str, str], run_id: str, as_of: str) -> dict[str, Any]:
        """Run the job.

        Parameters
        ----------
        parameters : dict of str
            Values for the job file's placeholders.
        run_id : str
            The name of the run's directory.
        as_of : str
            The run's date.

        Returns
        -------
        dict
            A summary of strings and finite numbers. Its ``drifted`` entry is truthy if a gate failed.
        """
        raise NotImplementedError

    def execute(self, context: Context) -> dict[str, Any]:
        """Run the job, and attach its summary to the event of each Asset in ``outlets``.

        Parameters
        ----------
        context : airflow.sdk.Context
            The task's runtime context.

        Returns
        -------
        dict
            The summary that `run_job` returns.

        Raises
        ------
        AirflowFailException
            If a gate failed. Airflow does not retry the task.
        """
        dag_run = context["dag_run"]
        task_instance = context["ti"]
        # Native template rendering produces numbers and dates, so convert each value to a string.
        summary = self.run_job(
            parameters={name: str(value) for name, value in self.parameters.items()},
            run_id=str(self.run_id or _get_default_run_id(task_instance)),
            as_of=str(self.as_of or dag_run.logical_date or dag_run.run_after),
        )
        if summary["drifted"]:
            # A failed task has no return value, but an alert needs the report's URL.
            task_instance.xcom_push("return_value", summary)
            raise AirflowFailException(f"A gate failed. The run was published: {summary}")
        for outlet in self.outlets:
            if isinstance(outlet, Asset):
                context["outlet_events"][outlet].extra = summary
        return summary


class DistInfOperator(BaseJobOperator):
    """Run a job file on an existing Dask cluster.

    The task returns the run's ``run_id``, ``url``, ``report_url``, ``manifest_url``, ``is_latest``,
    ``files_read``, ``rows``, ``seconds`` and ``drifted``, and attaches them to the event of each Asset in
    ``outlets``. If a gate fails, the task fails and is not retried. All named parameters are templated.

    Parameters
    ----------
    job : str
        The path or URL of the job file.
    parameters : mapping, optional
        Values for the job file's ``${NAME}`` placeholders. Airflow displays them, so pass no secrets.
    run_id : str, optional
        The name of the run's directory. The default is the same for every try of a task instance.
    as_of : str, optional
        The run's date, by default the DAG run's logical date. A backfill does not replace a newer ``latest.json``.
    dask_conn_id : str or None, default "dask_default"
        The Dask connection. With None, the job runs on threads inside the task.
    aws_conn_id : str, optional
        An AWS connection with credentials for the job's input and output. By default, each host uses the
        credentials in its environment.
    **kwargs
        Passed to ``airflow.sdk.BaseOperator``.
    """

    template_fields = (*BaseJobOperator.template_fields, "dask_conn_id", "aws_conn_id")

    def __init__(
        self,
        *,
        dask_conn_id: str | None = DaskHook.default_conn_name,
        aws_conn_id: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dask_conn_id = dask_conn_id
        self.aws_conn_id = aws_conn_id

    def run_job(self, parameters: dict[str, str], run_id: str, as_of: str) -> dict[str, Any]:
        """Run the job with this process as the Dask client.

        Parameters
        ----------
        parameters : dict of str
            Values for the job file's placeholders.
        run_id : str
            The name of the run's directory.
        as_of : str
            The run's date.

        Returns
        -------
        dict
            The task's return value. ``drifted`` lists the analyses whose gate failed.
        """
        from dask_distinf.jobs import load_job, run_job

        job = load_job(str(self.job), parameters=parameters)
        storage_options = get_s3_options(self.aws_conn_id) if self.aws_conn_id else None
        with DaskHook(self.dask_conn_id).get_conn() if self.dask_conn_id else nullcontext():
            run = run_job(job, run_id=run_id, as_of=as_of, storage_options=storage_options)
        self.log.info("Report: %s", run.report_url)
        return {
            "run_id": run.run_id,
            "url": run.url,
            "report_url": run.report_url,
            "manifest_url": run.manifest_url,
            "is_latest": run.is_latest,
            "files_read": run.files_read,
            "rows": run.rows,
            "seconds": run.seconds,
            "drifted": list(run.drifted),
        }


def compute_digest(*values: object) -> str:
    """Compute a short, deterministic hash for use in names.

    Parameters
    ----------
    *values : object
        The values to hash, by their ``repr``.

    Returns
    -------
    str
        Ten hexadecimal digits.
    """
    return hashlib.sha256(repr(values).encode()).hexdigest()[:10]


def _get_default_run_id(task_instance: Any) -> str:
    """Return the DAG run's ID, with a suffix that distinguishes tasks that publish to the same output."""
    prefix = re.sub(r"[^A-Za-z0-9]+", "-", task_instance.run_id).strip("-")[:48] or "run"
    suffix = compute_digest(task_instance.dag_id, task_instance.task_id, task_instance.run_id, task_instance.map_index)
    return f"{prefix}-{suffix}"
