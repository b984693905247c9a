"""The unmodified DAGs in pipelines/dags, under Airflow's real scheduler with Dask, MinIO and Kubernetes."""

import json

import pytest

from tests.services.airflow_server import AirflowServer
from tests.services.job_runner import assert_latest_run_matches
from tests.services.object_storage import SECRET_KEY
from tests.services.processes import LOOPBACK, ROOT


@pytest.fixture(scope="module")
def airflow(module_processes, minio, cluster, control_plane):
    kubernetes_connection = {"conn_type": "kubernetes", "extra": {"kube_config_path": str(control_plane.kubeconfig)}}
    return AirflowServer(
        module_processes,
        AIRFLOW_CONN_DASK_DEFAULT=f"dask://{LOOPBACK}:{cluster.port}",
        AIRFLOW_CONN_KUBERNETES_DEFAULT=json.dumps(kubernetes_connection),
        **minio.environment,
    )


def test_provider_and_dags_are_loaded(airflow):
    assert airflow.get_json("/importErrors")["import_errors"] == []
    assert len(airflow.get_json("/dags")["dags"]) == len(list(ROOT.glob("pipelines/dags/*.py"))) == 3
    assert "dask-distinf" in [provider["package_name"] for provider in airflow.get_json("/providers")["providers"]]


def test_nightly_refit_runs_on_cluster_and_backfill_keeps_latest(airflow, cluster, bucket):
    airflow.set_variable("distinf_lake", bucket.url)
    with cluster.get_client() as client:
        client.get_task_stream()
        nightly = airflow.trigger_dag("distinf_nightly_refit", "2013-03-12")
        nightly.assert_final_state("success")
        assert client.get_task_stream(), "the workers ran no tasks"

    summary = nightly.get_return_value()
    assert_latest_run_matches(bucket, range(10))
    assert summary["is_latest"]
    assert summary["url"] == f"{bucket.output_url}/runs/{summary['run_id']}"
    assert bucket.filesystem.exists(summary["report_url"])
    assert bucket.filesystem.exists(summary["manifest_url"])
    assert nightly.get_asset_events() == [("flight_delay_model", summary)]
    assert SECRET_KEY not in nightly.read_log()

    backfill = airflow.trigger_dag("distinf_nightly_refit", "2013-02-05")
    backfill.assert_final_state("success")
    assert not backfill.get_return_value()["is_latest"]
    assert bucket.filesystem.exists(backfill.get_return_value()["report_url"])
    assert_latest_run_matches(bucket, range(10))

    undated = airflow.trigger_dag("distinf_nightly_refit", logical_date=None)
    undated.assert_final_state("success")
    assert_latest_run_matches(bucket, range(12))


def test_drift_gate_passes_without_shift_and_fails_without_retry_on_shift(airflow, bucket):
    airflow.set_variable("distinf_lake", bucket.url)
    unshifted = airflow.trigger_dag("distinf_drift_gate", "2013-03-12")
    unshifted.assert_final_state("success")
    assert [name for name, _ in unshifted.get_asset_events()] == ["flights_without_drift"]

    shifted = airflow.trigger_dag("distinf_drift_gate", "2013-03-13")
    shifted.assert_final_state("failed")  # Not "up_for_retry", although the task has retries=2.
    summary = shifted.get_return_value()
    assert shifted.get_asset_events() == []
    assert summary["drifted"] == ["last_day"]
    assert bucket.filesystem.exists(summary["report_url"])


def trigger_dask_job(airflow, namespace, directory, logical_date):
    """Trigger the DAG with an overlay that sets the namespace, and return its task instance and runner Pod."""
    (directory / "deploy").symlink_to(ROOT / "deploy")
    (directory / "kustomization.yaml").write_text(f"namespace: {namespace.name}\nresources: [deploy/kubernetes/job]")
    airflow.set_variable("distinf_dask_job", namespace.control_plane.run_kubectl("kustomize", directory))
    task = airflow.trigger_dag("distinf_dask_job_per_run", logical_date)
    namespace.wait_until(lambda: namespace.list_objects("daskjobs") or task.has_finished(), "the DaskJob")
    assert not task.has_finished(), task.read_log()[-8000:]
    [runner] = namespace.wait_for_pods("job-runner")
    return task, runner


def test_dask_job_publishes_run_and_deletes_its_objects(airflow, namespace, kubelet, bucket, tmp_path):
    task, runner = trigger_dask_job(airflow, namespace, tmp_path, "2013-02-05")
    [policy] = namespace.list_objects("networkpolicies")
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= runner["metadata"]["labels"].items()
    kubelet.run_dask_job(runner).check_output()

    task.assert_final_state("success")
    summary = task.get_return_value()
    assert_latest_run_matches(bucket, range(5))
    assert bucket.read_latest()["path"] == f"runs/{summary['run_id']}"
    assert task.get_asset_events() == [("flight_delay_model", summary)]
    namespace.wait_until_empty()


@pytest.mark.parametrize(
    ("exit_code", "expected_state", "expected_message"),
    [(2, "up_for_retry", "exit code 2, no column"), (3, "failed", "A gate failed")],
)
def test_dask_job_exit_code_determines_retry(airflow, namespace, tmp_path, exit_code, expected_state, expected_message):
    task, runner = trigger_dask_job(airflow, namespace, tmp_path, f"2013-03-0{exit_code}")
    namespace.set_pod_status(runner, "Failed", exit_code=exit_code, message="no column")

    task.assert_final_state(expected_state)
    assert expected_message in task.read_log()
    assert task.get_asset_events() == []
    namespace.wait_until_empty()
