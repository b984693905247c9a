"""Refit the arrival delay model every night, on all flights before the run's date.

Requires the connection `dask_default`, and the Variable `distinf_lake`, such as `s3://my-bucket`.
"""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow.sdk import DAG, Asset

from dask_distinf.airflow.operators import DistInfOperator

with DAG(
    "distinf_nightly_refit",
    doc_md=__doc__,
    schedule="@daily",
    start_date=datetime(2013, 1, 1, tzinfo=UTC),
    catchup=False,
    tags=["dask-distinf"],
):
    DistInfOperator(
        task_id="refit",
        job=str(Path(__file__).with_name("refit.yaml")),
        parameters={
            "LAKE": "{{ var.value.distinf_lake }}",
            "END": "{{ (dag_run.logical_date or dag_run.run_after) | ds }}",
        },
        outlets=[Asset("flight_delay_model")],
        retries=2,
        retry_delay=timedelta(minutes=5),
        execution_timeout=timedelta(hours=6),
    )
