"""Airflow's real scheduler and API server, on SQLite, with the DAGs in pipelines/dags."""

import httpx

from tests.services.processes import LOOPBACK, ROOT, TIMEOUT, get_free_port, try_http_get, wait_until


class AirflowServer:
    def __init__(self, processes, **environment):
        self.home = processes.directory / "airflow"
        port = get_free_port()
        url = f"http://{LOOPBACK}:{port}"
        environment |= {
            "AIRFLOW_HOME": str(self.home),
            "AIRFLOW__API__BASE_URL": url,
            "AIRFLOW__API_AUTH__JWT_SECRET": "dummy" * 13,
            "AIRFLOW__CORE__DAGS_FOLDER": str(ROOT / "pipelines/dags"),
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
            "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": str(TIMEOUT),
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{url}/execution/",
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "AIRFLOW__CORE__PARALLELISM": "1",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "True",
            "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "False",
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "120",
        }
        processes.run("airflow", "db", "migrate", **environment)
        processes.run("airflow", "dags", "reserialize", **environment)
        self.components = [
            processes.start("airflow", *command.split(), **environment)
            for command in (f"api-server -H {LOOPBACK} -p {port} --workers 1", "scheduler --skip-serve-logs")
        ]
        wait_until(lambda: try_http_get(f"{url}/api/v2/version"), "Airflow's API", required_processes=self.components)
        self.api = httpx.Client(base_url=f"{url}/api/v2", timeout=TIMEOUT, trust_env=False)
        token = self.api.get(f"{url}/auth/token").json()["access_token"]
        self.api.headers.update({"Authorization": f"Bearer {token}", "Connection": "close"})

    def get_json(self, path, **parameters):
        return self.api.get(path, params=parameters).raise_for_status().json()

    def set_variable(self, key, value):
        self.api.delete(f"/variables/{key}")
        self.api.post("/variables", json={"key": key, "value": value}).raise_for_status()

    def trigger_dag(self, dag_id, logical_date):
        body = {"logical_date": logical_date and f"{logical_date}T00:00:00Z"}
        dag_run = self.api.post(f"/dags/{dag_id}/dagRuns", json=body).raise_for_status().json()
        return TaskInstance(self, dag_id=dag_id, run_id=dag_run["dag_run_id"])


class TaskInstance:
    """The only task instance of a DAG run."""

    def __init__(self, server, *, dag_id, run_id):
        self.server = server
        self.dag_id = dag_id
        self.run_id = run_id
        self.api_path = f"/dags/{dag_id}/dagRuns/{run_id}/taskInstances"

    def get_field(self, name):
        return self.server.get_json(self.api_path)["task_instances"][0][name]

    def has_finished(self):
        return self.get_field("state") in ("success", "failed", "up_for_retry")

    def assert_final_state(self, expected):
        wait_until(self.has_finished, f"the task of {self.dag_id}", required_processes=self.server.components)
        assert self.get_field("state") == expected, self.read_log()[-8000:]

    def read_log(self):
        directory = self.server.home / f"logs/dag_id={self.dag_id}/run_id={self.run_id}"
        return "".join(path.read_text() for path in directory.rglob("*.log"))

    def get_return_value(self):
        return self.server.get_json(f"{self.api_path}/{self.get_field('task_id')}/xcomEntries/return_value")["value"]

    def get_asset_events(self):
        response = self.server.get_json("/assets/events", source_dag_id=self.dag_id, source_run_id=self.run_id)
        return [(event["name"], event["extra"]) for event in response["asset_events"]]
