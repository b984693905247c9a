"""A MinIO server, a bucket of synthetic flights, and a proxy that injects faults."""

import json
import socket
import socketserver
import threading
from contextlib import suppress

import numpy as np
import pandas as pd
import s3fs

from tests.services.processes import LOOPBACK, get_free_port, try_http_get, wait_until

ACCESS_KEY = "dummy-key-4711"
SECRET_KEY = "dummy-secret-0815"
BUFFER_SIZE = 1 << 16


class MinioServer:
    def __init__(self, processes):
        self.processes = processes
        self.port = get_free_port()
        self.endpoint = f"http://{LOOPBACK}:{self.port}"
        self.start()
        self.storage_options = {"key": ACCESS_KEY, "secret": SECRET_KEY, "endpoint_url": self.endpoint}
        self.filesystem = s3fs.S3FileSystem(**self.storage_options, use_listings_cache=False)
        self.environment = {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def start(self):
        self.process = self.processes.start(
            *f"minio server data --address {LOOPBACK}:{self.port} --certs-dir certs --quiet".split(),
            MINIO_ROOT_USER=ACCESS_KEY,
            MINIO_ROOT_PASSWORD=SECRET_KEY,
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
            MINIO_CALLHOME_ENABLE="off",
        )
        health_url = f"{self.endpoint}/minio/health/cluster"
        wait_until(lambda: try_http_get(health_url), "MinIO", required_processes=[self.process])


def make_flights(week, row_count=1500):
    """Return the flights of one week, counted from 2013-01-01. The mean arrival delay shifts in week 10."""
    rng = np.random.default_rng(week)
    frame = pd.DataFrame(
        {
            "date": pd.Timestamp("2013-01-01") + pd.to_timedelta(7 * week + np.arange(row_count) % 7, "D"),
            "dep_delay": rng.exponential(15, row_count),
            "distance": rng.uniform(100, 2500, row_count),
            "carrier": rng.choice(["AA", "DL", "UA"], row_count),
            "origin": rng.choice(["EWR", "JFK", "LGA"], row_count),
        }
    )
    signal = frame.dep_delay - 0.003 * frame.distance + 5 * (frame.carrier == "UA") + 10 * (week >= 10)
    return frame.assign(arr_delay=signal + rng.normal(0, 10, row_count))


class FlightsBucket:
    """A bucket with one file for each of 12 weeks under flights/, and a job's output under models/flights/."""

    def __init__(self, minio, name):
        self.filesystem = minio.filesystem
        self.storage_options = minio.storage_options
        self.url = f"s3://{name}"
        self.output_url = f"{self.url}/models/flights"
        self.filesystem.mkdir(name)
        for week in range(12):
            self.write_week(week, make_flights(week))

    def get_week_url(self, week):
        return f"{self.url}/flights/week-{week:02d}.parquet"

    def write_week(self, week, frame):
        self.filesystem.pipe_file(self.get_week_url(week), frame.to_parquet())

    def read_latest(self):
        return json.loads(self.filesystem.cat_file(f"{self.output_url}/latest.json"))


class FaultProxy(socketserver.ThreadingTCPServer):
    """Forwards traffic to MinIO, and calls `on_request(method, path)` before each request, one call at a time.

    If the callback returns "drop", the connection is closed. If it returns "truncate", the response is truncated.
    """

    daemon_threads = True

    def __init__(self, minio):
        super().__init__((LOOPBACK, 0), socketserver.BaseRequestHandler)
        self.upstream_address = (LOOPBACK, minio.port)
        self.endpoint = f"http://{LOOPBACK}:{self.server_address[1]}"
        self.on_request = lambda method, path: None
        self.callback_lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, address):
        truncate = threading.Event()
        with suppress(OSError), socket.create_connection(self.upstream_address) as server:
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            threading.Thread(target=self.forward_responses, args=(server, client, truncate), daemon=True).start()
            while data := client.recv(BUFFER_SIZE):
                if data.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")):
                    method, path, *_ = data.split(maxsplit=2)
                    with self.callback_lock:
                        fault = self.on_request(method.decode(), path.decode())
                    if fault == "drop":
                        break
                    if fault == "truncate":
                        truncate.set()
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def forward_responses(server, client, truncate):
        with suppress(OSError):
            while (data := server.recv(BUFFER_SIZE)) and not truncate.is_set():
                client.sendall(data)
            client.sendall(data[: len(data) // 2])
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)
