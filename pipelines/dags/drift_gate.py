"""Fail when the last day of flights differs from the four weeks before it.

Downstream tasks, and DAGs scheduled on the gate's Asset, run only if it detects no drift.
Requires the connection `dask_default`, and the Variable `distinf_lake`, such as `s3://my-bucket`.
"""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow.sdk import DAG, Asset

from dask_distinf.airflow.operators import DistInfOperator


def make_date_template(*, days_before: int) -> str:
    """Return a template for the date `days_before` days before the run's date."""
    return f"{{{{ macros.ds_add((dag_run.logical_date or dag_run.run_after) | ds, -{days_before}) }}}}"


with DAG(
    "distinf_drift_gate",
    doc_md=__doc__,
    schedule="@daily",
    start_date=datetime(2013, 1, 1, tzinfo=UTC),
    catchup=False,
    tags=["dask-distinf"],
):
    DistInfOperator(
        task_id="gate",
        job=str(Path(__file__).with_name("drift.yaml")),
        parameters={
            "LAKE": "{{ var.value.distinf_lake }}",
            "START": make_date_template(days_before=29),
            "SPLIT": make_date_template(days_before=1),
            "END": make_date_template(days_before=0),
        },
        outlets=[Asset("flights_without_drift")],
        retries=2,
        retry_delay=timedelta(minutes=5),
        execution_timeout=timedelta(hours=1),
    )
