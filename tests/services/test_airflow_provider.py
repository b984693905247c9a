"""`DaskHook` and `DistInfOperator`, called directly."""

import json
import sys

import pytest
from distributed import LocalCluster, Security

from dask_distinf.errors import DistInfError
from tests.services.dask_cluster import DaskCluster
from tests.services.job_runner import assert_latest_run_matches
from tests.services.object_storage import ACCESS_KEY, SECRET_KEY
from tests.services.processes import LOOPBACK, ROOT, get_free_port

PARSE_DAGS_SCRIPT = """
import runpy
import sys

for path in sys.argv[1:]:
    runpy.run_path(path)
assert "dask_distinf.airflow.kubernetes" in sys.modules
slow_imports = {"dask", "distributed", "numba", "pandas", "pyarrow", "scipy", "sklearn"} & set(sys.modules)
assert not slow_imports, slow_imports
"""


def test_parsing_dags_does_not_import_dask(processes):
    processes.run(sys.executable, "-c", PARSE_DAGS_SCRIPT, *ROOT.glob("pipelines/dags/*.py"))


def test_dask_connection_type_is_registered(provider, set_connection):
    set_connection("dask_default", conn_type="dask", host=LOOPBACK)
    connection = provider.hooks.DaskHook.get_connection("dask_default")
    assert isinstance(connection.get_hook(), provider.hooks.DaskHook)


def test_hook_connects_over_tls(provider, set_connection, tmp_path):
    security = Security.temporary()
    extra = {name: str(tmp_path / name) for name in ("tls_ca_file", "tls_client_cert", "tls_client_key")}
    for name in extra:
        (tmp_path / name).write_text(getattr(security, name))
    addresses = {"host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0"}
    with LocalCluster(n_workers=0, protocol="tls://", security=security, **addresses) as cluster:
        set_connection("dask_default", conn_type="dask", host=LOOPBACK, port=cluster.scheduler.port, extra=extra)
        assert provider.hooks.DaskHook().test_connection() == (True, "Connected to a scheduler with 0 worker(s).")


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"host": LOOPBACK, "extra": {"timeout": 0.2}}, "Timed out trying to connect"),
        ({"host": LOOPBACK, "extra": {"tls_cafile": "ca.pem"}}, "unsupported extras: tls_cafile"),
        ({}, "has no host"),
    ],
)
def test_hook_reports_invalid_connection(provider, set_connection, fields, expected_message):
    set_connection("dask_default", conn_type="dask", port=get_free_port(), **fields)
    is_connected, message = provider.hooks.DaskHook().test_connection()
    assert not is_connected
    assert expected_message in message


@pytest.mark.parametrize("use_cluster", [True, False])
def test_operator_uses_aws_connection_credentials(provider, set_connection, processes, minio, bucket, use_cluster):
    extra = {"endpoint_url": minio.endpoint, "region_name": "us-east-1"}
    set_connection("storage", conn_type="aws", login=ACCESS_KEY, password=SECRET_KEY, extra=extra)
    if use_cluster:
        cluster = DaskCluster(processes, worker_count=1, AWS_ENDPOINT_URL=minio.endpoint)
        set_connection("dask_default", conn_type="dask", host=LOOPBACK, port=cluster.port)
    operator = provider.operators.DistInfOperator(
        task_id="refit",
        job=str(ROOT / "pipelines/dags/refit.yaml"),
        aws_conn_id="storage",
        dask_conn_id="dask_default" if use_cluster else None,
    )
    summary = operator.run_job({"LAKE": bucket.url, "END": "2013-01-22"}, run_id="tonight", as_of="2013-01-22")

    assert_latest_run_matches(bucket, range(3))
    assert SECRET_KEY not in json.dumps(summary, allow_nan=False)


def test_aws_role_is_rejected(provider, set_connection):
    set_connection("storage", conn_type="aws", extra={"role_arn": "a-role"})
    with pytest.raises(DistInfError, match="role_arn"):
        provider.hooks.get_s3_options("storage")
