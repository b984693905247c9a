"""Refit every night on a Dask cluster that exists only for that run.

Requires the Dask Kubernetes operator, the Secret `distinf-storage`, the connection `kubernetes_default`, and

    airflow variables set distinf_dask_job "$(kubectl kustomize deploy/kubernetes/job)"
"""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow.sdk import DAG, Asset

from dask_distinf.airflow.kubernetes import DaskJobOperator

with DAG(
    "distinf_dask_job_per_run",
    doc_md=__doc__,
    schedule="@daily",
    start_date=datetime(2013, 1, 1, tzinfo=UTC),
    catchup=False,
    tags=["dask-distinf"],
):
    DaskJobOperator(
        task_id="refit",
        manifest="{{ var.value.distinf_dask_job }}",
        job=str(Path(__file__).with_name("refit.yaml")),
        # LAKE comes from the Secret.
        parameters={"END": "{{ (dag_run.logical_date or dag_run.run_after) | ds }}"},
        outlets=[Asset("flight_delay_model")],
        retries=2,
        retry_delay=timedelta(minutes=5),
    )
