"""deploy/Dockerfile, built by buildah on a minimal Debian. Requires root: `tests/services/run --image`."""

import json
import os
from pathlib import Path

import pytest

from tests.services.job_runner import JOB_PATH, assert_latest_run_matches
from tests.services.processes import ROOT

# The build uses the host's package index and certificates.
HOST_CONFIG_PATHS = [path for path in ("/etc/pip.conf", "/etc/ssl/certs") if os.path.exists(path)]

# buildah has no option for a read-only root, so mount the image as a kubelet does, in a private mount namespace.
READ_ONLY_CHROOT_SCRIPT = """
mount --bind -o ro "$0" "$0"
mount -t tmpfs tmpfs "$0/tmp"
mount -t proc proc "$0/proc"
mount --rbind /dev "$0/dev"
exec chroot "$@"
"""


class Image:
    def __init__(self, processes):
        self.processes = processes
        base = self.run_buildah("from", "scratch")
        self.run_buildah("add", base, ROOT / ".services/rootfs", "/")
        self.run_buildah("config", "--env=PATH=/opt/python/bin:/usr/bin:/bin", base)
        self.run_buildah("commit", "--rm", base, "base")
        volumes = [f"--volume={path}:{path}:ro" for path in HOST_CONFIG_PATHS]
        options = ("--pull-never", "--build-arg=BASE=localhost/base", "--tag=dask-distinf", *volumes)
        self.run_buildah("build", *options, f"--file={ROOT}/deploy/Dockerfile", ROOT)
        self.container = self.run_buildah("from", "--pull-never", "localhost/dask-distinf")
        self.config = json.loads(self.run_buildah("inspect", self.container))["OCIv1"]["config"]
        self.root = Path(self.run_buildah("mount", self.container))

    def run_buildah(self, *arguments):
        storage_options = ("--root=images", "--runroot=images-run", "--storage-driver=vfs")
        return self.processes.run("buildah", *storage_options, *arguments, BUILDAH_ISOLATION="chroot").strip()

    def run_read_only(self, *command, **environment):
        assignments = [*self.config["Env"], *(f"{name}={value}" for name, value in environment.items())]
        entry_point = ("env", "-i", f"--chdir={self.config['WorkingDir']}", *assignments, *self.config["Entrypoint"])
        chroot_arguments = (f"--userspec={self.config['User']}", self.root, *entry_point, *command)
        shell = ("unshare", "--mount", "sh", "-ec", READ_ONLY_CHROOT_SCRIPT)
        return self.processes.run(*shell, self.root, *chroot_arguments)


@pytest.fixture(scope="module")
def image(module_processes):
    image = Image(module_processes)
    yield image
    image.run_buildah("rm", "--all")
    image.run_buildah("rmi", "--all")


def test_default_command_runs_as_non_root_user(image):
    default_command = (*image.config["Entrypoint"], *image.config["Cmd"])
    assert "Usage: dask-distinf" in image.run_buildah("run", image.container, *default_command)
    assert image.run_buildah("run", image.container, "id", "-u") == "1000"


def test_job_runs_on_read_only_root_without_compiling(image, minio, bucket):
    mounts = [line.split() for line in image.run_read_only("cat", "/proc/mounts").splitlines()]
    assert [options[:2] for _, mount_point, _, options, *_ in mounts if mount_point == "/"] == ["ro"]

    job_path = Path("/opt/source") / JOB_PATH.relative_to(ROOT)
    environment = minio.environment | {"LAKE": bucket.url, "AWS_EC2_METADATA_DISABLED": "true"}
    output = image.run_read_only("dask-distinf", "run", job_path, NUMBA_DEBUG_CACHE="1", **environment)

    assert_latest_run_matches(bucket, range(12))
    assert "[cache] data loaded" in output
    assert "[cache] data saved" not in output
