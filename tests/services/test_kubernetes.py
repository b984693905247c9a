"""The manifests in deploy/, on a real API server with the real operator."""

import json

import pytest
import yaml

from tests.services.job_runner import JOB_PATH, assert_latest_run_matches
from tests.services.object_storage import SECRET_KEY
from tests.services.processes import LOOPBACK, ROOT, try_http_get, wait_until

MANIFEST_DIRECTORY = ROOT / "deploy/kubernetes"


def get_job_status(namespace):
    return namespace.get_object("daskjob", "distinf-job").get("status", {}).get("jobStatus")


def wait_for_job_cleanup(namespace, expected_status):
    namespace.wait_until(lambda: get_job_status(namespace) == expected_status, f"the status {expected_status}")
    kinds = "daskclusters,deployments,services"
    namespace.wait_until(lambda: not namespace.list_objects(kinds), "the deletion of the cluster")


def test_dask_job_publishes_run_and_deletes_cluster(namespace, kubelet, bucket):
    namespace.run_kubectl("apply", "--kustomize", MANIFEST_DIRECTORY / "job")
    [runner] = namespace.wait_for_pods("job-runner")
    kubelet.run_dask_job(runner).check_output()

    wait_for_job_cleanup(namespace, "Successful")
    assert_latest_run_matches(bucket, range(12))
    scheduler = kubelet.processes.started[0]
    assert "Remove client" in scheduler.output, "the runner did not connect to the scheduler Pod"


def test_failed_dask_job_is_not_restarted_and_deletes_cluster(namespace):
    namespace.run_kubectl("apply", "--kustomize", MANIFEST_DIRECTORY / "job")
    [runner] = namespace.wait_for_pods("job-runner")
    namespace.wait_for_pods("worker", count=2)
    namespace.set_pod_status(runner, "Failed", exit_code=2)

    assert runner["spec"]["restartPolicy"] == "Never"
    wait_for_job_cleanup(namespace, "Failed")


def test_persistent_cluster_serves_jobs_and_autoscaler(namespace, kubelet, processes, minio, bucket):
    namespace.run_kubectl("apply", "--kustomize", MANIFEST_DIRECTORY / "cluster")
    [scheduler] = namespace.wait_for_pods("scheduler")
    pod_processes = [kubelet.start_pod(pod) for pod in [scheduler, *namespace.wait_for_pods("worker", count=2)]]
    base_url = f"http://{LOOPBACK}:{kubelet.local_ports[8787]}"
    probe_path = scheduler["spec"]["containers"][0]["readinessProbe"]["httpGet"]["path"]
    wait_until(lambda: try_http_get(base_url + probe_path), "the readiness probe", required_processes=pod_processes)

    def get_worker_names():
        return {worker["name"] for worker in json.loads(try_http_get(f"{base_url}/api/v1/get_workers"))["workers"]}

    def get_autoscaler_owners():
        return namespace.get_object("daskautoscaler", "distinf")["metadata"].get("ownerReferences")

    wait_until(lambda: len(get_worker_names()) == 2, "two workers", required_processes=pod_processes)
    # To scale down, the operator deletes the Deployments that have the names of the retired workers.
    deployments = namespace.list_objects("deployments", "--selector=dask.org/component=worker")
    assert get_worker_names() == {deployment["metadata"]["name"] for deployment in deployments}
    assert json.loads(try_http_get(f"{base_url}/api/v1/adaptive_target")) == {"workers": 0}
    [owner] = namespace.wait_until(get_autoscaler_owners, "the autoscaler's owner reference")
    assert (owner["kind"], owner["name"]) == ("DaskCluster", "distinf")

    scheduler_option = f"--scheduler=tcp://{LOOPBACK}:{kubelet.local_ports[8786]}"
    processes.run("dask-distinf", "run", JOB_PATH, scheduler_option, LAKE=bucket.url, **minio.environment)
    assert_latest_run_matches(bucket, range(12))


@pytest.mark.parametrize(("overlay", "pod_count"), [("job", 4), ("cluster", 3)])
def test_pods_are_restricted_and_selected_by_network_policy(namespace, overlay, pod_count):
    namespace.run_kubectl("apply", "--kustomize", MANIFEST_DIRECTORY / overlay)
    namespace.wait_until(lambda: len(namespace.list_objects("pods")) == pod_count, f"{pod_count} Pods")
    [policy] = namespace.list_objects("networkpolicies")
    selector = policy["spec"]["podSelector"]
    cluster_rule, operator_rule, client_rule = policy["spec"]["ingress"]

    assert cluster_rule == {"from": [{"podSelector": selector}]}
    assert all(peer["podSelector"]["matchLabels"] for peer in operator_rule["from"] + client_rule["from"])
    assert [service["spec"]["type"] for service in namespace.list_objects("services")] == ["ClusterIP"]
    for pod in namespace.list_objects("pods"):
        [container] = pod["spec"]["containers"]
        assert selector["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert container["resources"]["limits"]["memory"] == container["resources"]["requests"]["memory"]
        assert not pod["spec"]["automountServiceAccountToken"]
        assert SECRET_KEY not in json.dumps(pod)


def test_job_and_cluster_overlays_have_disjoint_objects(control_plane):
    """Deleting one overlay must not delete the other's network policy."""

    def get_object_ids(overlay):
        manifest = control_plane.run_kubectl("kustomize", MANIFEST_DIRECTORY / overlay)
        return {(item["kind"], item["metadata"]["name"]) for item in yaml.safe_load_all(manifest)}

    assert get_object_ids("job").isdisjoint(get_object_ids("cluster"))
