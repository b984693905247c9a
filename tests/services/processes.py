"""Child processes that inherit no credentials and are killed when their test ends."""

import os
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
LOOPBACK = "127.0.0.1"
TIMEOUT = 600  # In seconds. Only a failing test reaches it.


def get_free_port():
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, description, *, required_processes=()):
    """Return the first truthy value of `condition()`. Fail immediately if one of `required_processes` exits."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        for process in required_processes:
            assert process.is_running, f"A process exited while waiting for {description}:\n{process.output[-4000:]}"
        if time.monotonic() > deadline:
            outputs = "\n".join(process.output[-4000:] for process in required_processes)
            raise TimeoutError(f"Timed out waiting for {description}:\n{outputs}")
        time.sleep(0.2)
    return value


def try_http_get(url):
    """Return the body of a successful response, which is truthy even if empty, or None on failure."""
    with suppress(OSError), urllib.request.urlopen(url, timeout=30) as response:
        return response.read() or b" "
    return None


class Process:
    """A running command whose output is written to `log_path`."""

    def __init__(self, command, *, log_path, **popen_options):
        self.log_path = log_path
        with log_path.open("wb") as file:
            self.popen = subprocess.Popen(
                [str(argument) for argument in command],
                cwd=log_path.parent,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **popen_options,
            )

    @property
    def is_running(self):
        return self.popen.poll() is None

    @property
    def output(self):
        return self.log_path.read_text(errors="replace")

    def wait(self):
        return self.popen.wait(TIMEOUT)

    def check_output(self):
        """Wait for the process, assert that its exit code is 0, and return its output."""
        assert self.wait() == 0, self.output[-6000:]
        return self.output

    def kill(self):
        """Send SIGKILL to the process and its descendants."""
        if self.is_running:
            parent = psutil.Process(self.popen.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.popen.wait()


class ProcessManager:
    """Starts processes with `directory` as their working and home directory, and kills them on exit."""

    def __init__(self, directory, **popen_options):
        self.directory = directory
        self.popen_options = popen_options
        self.started = []
        self.environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "HOME": str(directory),
            "TMPDIR": str(directory),
            "LANG": "C.UTF-8",
            "COLUMNS": "200",
            "OPENBLAS_NUM_THREADS": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self, *command, **environment):
        log_path = self.directory / f"{len(self.started):03d}-{Path(command[0]).name}.log"
        process = Process(command, log_path=log_path, env=self.environment | environment, **self.popen_options)
        self.started.append(process)
        return process

    def run(self, *command, **environment):
        return self.start(*command, **environment).check_output()

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        for process in reversed(self.started):
            process.kill()
