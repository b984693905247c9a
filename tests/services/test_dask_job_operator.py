"""`DaskJobOperator`, called directly, against a real API server whose requests fail on demand."""

import io
from collections import Counter
from urllib.parse import urlsplit

import pytest
import urllib3
import yaml
from kubernetes.client.exceptions import ForbiddenException

from dask_distinf.errors import DistInfError
from tests.services.processes import ROOT

SUCCESS = {"run_id": "tonight", "drifted": False}


@pytest.fixture
def manifest(control_plane):
    return control_plane.run_kubectl("kustomize", ROOT / "deploy/kubernetes/job")


@pytest.fixture
def run_operator(provider, set_connection, namespace, manifest, monkeypatch):
    extra = {"kube_config_path": str(namespace.control_plane.kubeconfig), "namespace": namespace.name}
    set_connection("kubernetes_default", conn_type="kubernetes", extra=extra)
    monkeypatch.setattr(provider.submission, "_POLL_INTERVAL", 0.1)

    def run_operator(manifest=manifest, **options):
        job = str(ROOT / "pipelines/dags/refit.yaml")
        operator = provider.kubernetes.DaskJobOperator(task_id="refit", job=job, manifest=manifest, **options)
        return operator.run_job(parameters={}, run_id="tonight", as_of="2013-01-22")

    return run_operator


@pytest.fixture
def inject_faults(monkeypatch):
    """A function that installs `get_fault(method, path)`, which is called before each API request.

    It returns None, an HTTP status to respond with, "reset" to fail the connection before the request, or
    "lost response" to fail it after the server has processed the request.
    """
    send_request = urllib3.PoolManager.request

    def inject_faults(get_fault):
        def send_faulty_request(pool, method, url, **options):
            fault = get_fault(method, urlsplit(url).path)
            if fault is None:
                return send_request(pool, method, url, **options)
            if isinstance(fault, int):
                return urllib3.HTTPResponse(io.BytesIO(b"{}"), status=fault, reason="Injected", preload_content=False)
            if fault == "lost response":
                send_request(pool, method, url, **options).read()
            raise urllib3.exceptions.ProtocolError("Injected")

        monkeypatch.setattr(urllib3.PoolManager, "request", send_faulty_request)

    return inject_faults


def is_pod_poll(path):
    return path.endswith("/pods")


def set_runner_phase(namespace, phase):
    [runner] = namespace.wait_for_pods("job-runner")
    assert "deletionTimestamp" not in runner["metadata"]
    namespace.set_pod_status(runner, phase)


def test_failed_pod_polls_do_not_delete_running_job(run_operator, inject_faults, namespace):
    faults = [500, "reset", 429, None, 503, 504, 401, None, 403, "lost response", 404]
    poll_count = 0

    def get_fault(method, path):
        nonlocal poll_count
        if not is_pod_poll(path):
            return None
        poll_count += 1
        if poll_count == 1:
            return set_runner_phase(namespace, "Running")
        return faults.pop(0) if faults else set_runner_phase(namespace, "Succeeded")

    inject_faults(get_fault)
    assert run_operator() == SUCCESS
    assert faults == []
    namespace.wait_until_empty()


@pytest.mark.parametrize("fault", [500, "lost response"])
def test_every_request_is_retried(run_operator, inject_faults, namespace, fault):
    """Every other call of each create, poll, log and delete request fails, as does the first of any other request."""
    request_counts = Counter()

    def get_fault(method, path):
        request_counts[method, path] += 1
        count = request_counts[method, path]
        if count == 1 or ("/namespaces/" in path and count % 2):
            return fault
        return set_runner_phase(namespace, "Succeeded") if is_pod_poll(path) else None

    inject_faults(get_fault)
    assert run_operator() == SUCCESS
    assert {method for method, _ in request_counts} == {"GET", "POST", "DELETE"}
    assert min(request_counts.values()) >= 2
    namespace.wait_until_empty()


def test_unavailable_log_does_not_fail_task(run_operator, inject_faults, namespace):
    def get_fault(method, path):
        if is_pod_poll(path):
            set_runner_phase(namespace, "Succeeded")
        return "reset" if path.endswith("/log") else None

    inject_faults(get_fault)
    assert run_operator(api_timeout=0.5) == SUCCESS


def test_poll_retries_stop_at_api_timeout(run_operator, inject_faults, namespace):
    inject_faults(lambda method, path: 503 if is_pod_poll(path) else None)
    with pytest.raises(DistInfError, match=r"still failed after 0\.5 s of retries: HTTP 503"):
        run_operator(api_timeout=0.5)
    namespace.wait_until_empty()


def test_missing_permission_is_not_retried(run_operator, inject_faults):
    inject_faults(lambda method, path: 403 if is_pod_poll(path) else None)
    with pytest.raises(ForbiddenException):
        run_operator(api_timeout=5)


def test_unknown_kind_is_reported(run_operator, manifest):
    with pytest.raises(DistInfError, match="does not serve DaskJob in kubernetes.dask.org/v9"):
        run_operator(manifest=manifest.replace("kubernetes.dask.org/v1", "kubernetes.dask.org/v9"))


def test_retry_replaces_objects_of_killed_try(run_operator, inject_faults, provider, namespace, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(provider.submission.Submission, "delete_objects", lambda self: None)
        with pytest.raises(DistInfError, match="after start_timeout=0 s"):
            run_operator(start_timeout=0)
    namespace.wait_for_pods("worker", count=2)
    [stale_job] = namespace.list_objects("daskjobs")
    polled_uids = []

    def record_job_uid(method, path):
        if is_pod_poll(path):
            polled_uids.extend(job["metadata"]["uid"] for job in namespace.list_objects("daskjobs"))

    inject_faults(record_job_uid)
    with pytest.raises(DistInfError, match="after start_timeout=0 s"):
        run_operator(start_timeout=0)

    [uid] = polled_uids
    assert uid != stale_job["metadata"]["uid"]
    namespace.wait_until_empty()


def test_variable_references_in_arguments_are_escaped(provider, manifest):
    objects = provider.kubernetes.build_run_objects(
        manifest, name="one-run", job_text="text", arguments=["--set=A=$(SECRET)"]
    )
    assert objects[-1]["spec"]["job"]["spec"]["containers"][0]["args"][-1] == "--set=A=$$(SECRET)"
    assert "distinf-job" not in yaml.safe_dump(objects)


def test_path_passed_as_manifest_is_rejected(provider):
    with pytest.raises(DistInfError, match="one DaskJob"):
        provider.kubernetes.build_run_objects("deploy/kubernetes/job", name="one-run", job_text="text", arguments=[])
