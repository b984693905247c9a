"""A PostgreSQL server on a loopback port."""

import os
import pwd
import secrets
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

from tests.services.processes import LOOPBACK, TIMEOUT, ProcessManager, get_free_port, wait_until

USER = "tester"


@contextmanager
def start_postgresql():
    """Start a server in a temporary directory, and yield an autocommit connection to it."""
    with tempfile.TemporaryDirectory(prefix="postgresql-") as directory_name:
        directory = Path(directory_name)
        binary_directory = install_postgresql(directory / "installation")
        account = {}
        if os.geteuid() == 0:
            # PostgreSQL does not run as root.
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(directory, nobody.pw_uid, nobody.pw_gid)
        password = secrets.token_hex()
        (directory / "password").write_text(password)
        port = get_free_port()
        with ProcessManager(directory, **account) as processes:
            options = f"--username={USER} --pwfile=password --auth=scram-sha-256 --encoding=UTF8 --no-sync"
            processes.run(binary_directory / "initdb", "--pgdata=data", *options.split())
            options = f"--listen_addresses={LOOPBACK} --port={port} --unix_socket_directories= --fsync=off"
            server = processes.start(binary_directory / "postgres", "-D", "data", *options.split())
            try:
                with wait_until(
                    lambda: try_connect(port, password), "PostgreSQL", required_processes=[server]
                ) as connection:
                    yield connection
            finally:
                server.popen.send_signal(signal.SIGINT)  # SIGKILL would leak the server's shared memory.
                server.wait()


def install_postgresql(prefix):
    """Install the server in `prefix`, and return the directory of its binaries.

    It is not installed under .services/, because the user `nobody` may be unable to read the checkout.
    """
    options = "--quiet --yes --override-channels --channel conda-forge postgresql=18"
    subprocess.run(["micromamba", "create", "--prefix", prefix, *options.split()], check=True, timeout=TIMEOUT)
    return prefix / "bin"


def try_connect(port, password):
    """Return a connection, or None if the server is not ready."""
    with suppress(psycopg.OperationalError):
        return psycopg.connect(
            host=LOOPBACK, port=port, user=USER, password=password, dbname="postgres", autocommit=True
        )
    return None
