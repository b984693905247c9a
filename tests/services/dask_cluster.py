"""A Dask scheduler and its workers, each in a separate process."""

from distributed import Client

from tests.services.processes import LOOPBACK, TIMEOUT, get_free_port

DASHBOARD_OPTIONS = ("--no-dashboard", f"--dashboard-address={LOOPBACK}:0")


class DaskCluster:
    def __init__(self, processes, worker_count=2, **environment):
        self.processes = processes
        self.environment = environment
        self.port = get_free_port()
        self.address = f"tcp://{LOOPBACK}:{self.port}"
        self.scheduler = processes.start("dask", "scheduler", f"--host={self.address}", *DASHBOARD_OPTIONS)
        self.workers = [self.start_worker() for _ in range(worker_count)]
        with self.get_client() as client:
            client.wait_for_workers(worker_count, timeout=TIMEOUT)

    def start_worker(self):
        options = (f"--host={LOOPBACK}", "--nthreads=1", "--no-nanny", *DASHBOARD_OPTIONS)
        return self.processes.start("dask", "worker", self.address, *options, **self.environment)

    def get_client(self):
        return Client(self.address, timeout=TIMEOUT)

    @property
    def output(self):
        return "".join(process.output for process in (self.scheduler, *self.workers))
