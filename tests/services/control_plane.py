"""A real Kubernetes control plane with the real Dask operator."""

import json
import subprocess
from importlib.metadata import distribution
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.services.processes import LOOPBACK, TIMEOUT, get_free_port, wait_until

CRD_DIRECTORY = "dask_kubernetes/operator/deployment/helm/dask-kubernetes-operator/crds"
TOKEN = "dummy-token"


class ControlPlane:
    def __init__(self, processes):
        self.processes = processes
        self.kubeconfig = processes.directory / "kubeconfig"
        processes.environment["KUBECONFIG"] = str(self.kubeconfig)
        self.components = []
        self.start_api_server(etcd_url=self.start_etcd())
        self.wait_until(self.is_ready, "the API server")
        self.run_kubectl("create", "-f", distribution("dask-kubernetes").locate_file(CRD_DIRECTORY))
        self.wait_until(self.has_dask_kinds, "the Dask resource definitions")
        self.start_component(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            "--controllers=deployment,replicaset,garbagecollector,serviceaccount,namespace",
            "--secure-port=0",
            "--leader-elect=false",
        )
        self.start_component(
            "kopf",
            "run",
            Path(__file__).with_name("login.py"),
            "--standalone",
            "--all-namespaces",
            "--module=dask_kubernetes.operator.controller",
        )

    def start_component(self, *command):
        self.components.append(self.processes.start(*command))

    def start_etcd(self):
        client_url = f"http://{LOOPBACK}:{get_free_port()}"
        peer_url = f"http://{LOOPBACK}:{get_free_port()}"
        self.start_component(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={client_url}",
            f"--advertise-client-urls={client_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
        )
        return client_url

    def start_api_server(self, etcd_url):
        directory = self.processes.directory
        signing_key = rsa.generate_private_key(public_exponent=65537, key_size=2048).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        (directory / "accounts.key").write_bytes(signing_key)
        (directory / "tokens.csv").write_text(f"{TOKEN},tester,1,system:masters\n")
        port = get_free_port()
        server_url = f"https://{LOOPBACK}:{port}"
        cluster = {"server": server_url, "certificate-authority": str(directory / "certs/apiserver.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(config))
        self.start_component(
            "kube-apiserver",
            f"--etcd-servers={etcd_url}",
            "--cert-dir=certs",
            f"--secure-port={port}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--token-auth-file=tokens.csv",
            f"--service-account-issuer={server_url}",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )

    def wait_until(self, condition, description):
        return wait_until(condition, description, required_processes=self.components)

    def try_kubectl(self, *arguments):
        command = ["kubectl", *map(str, arguments)]
        return subprocess.run(command, env=self.processes.environment, capture_output=True, text=True, timeout=TIMEOUT)

    def run_kubectl(self, *arguments):
        result = self.try_kubectl(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def is_ready(self):
        return self.try_kubectl("get", "--raw=/readyz").returncode == 0

    def has_dask_kinds(self):
        return self.try_kubectl("wait", "--for=condition=established", "crd", "--all").returncode == 0


class Namespace:
    """A namespace that enforces the restricted Pod Security Standard, with `secret` as the storage Secret."""

    def __init__(self, control_plane, name, *, secret):
        self.control_plane = control_plane
        self.name = name
        control_plane.run_kubectl("create", "namespace", name)
        control_plane.run_kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
        literals = [f"--from-literal={key}={value}" for key, value in secret.items()]
        self.run_kubectl("create", "secret", "generic", "distinf-storage", *literals)
        self.wait_until(lambda: self.list_objects("serviceaccounts"), "the default service account")

    def run_kubectl(self, *arguments):
        return self.control_plane.run_kubectl(f"--namespace={self.name}", *arguments)

    def list_objects(self, kinds, *options):
        return json.loads(self.run_kubectl("get", kinds, *options, "--output=json"))["items"]

    def get_object(self, kind, name):
        return json.loads(self.run_kubectl("get", kind, name, "--output=json"))

    def wait_until(self, condition, description):
        return self.control_plane.wait_until(condition, description)

    def wait_until_empty(self):
        """Wait until every object of a DaskJob is deleted."""
        kinds = "daskjobs,daskclusters,networkpolicies,deployments,pods,configmaps"
        self.wait_until(lambda: not self.list_objects(kinds), "the deletion of the run's objects")

    def wait_for_pods(self, component, count=1):
        """Wait until the operator has created `count` Pods of `component`, and return them."""

        def get_pods_if_complete():
            pods = self.list_objects("pods", f"--selector=dask.org/component={component}")
            return pods if len(pods) == count else None

        return self.wait_until(get_pods_if_complete, f"{count} {component} Pod(s)")

    def set_pod_status(self, pod, phase, *, exit_code=None, message=""):
        """Set the status of `pod`, as a kubelet does."""
        status = {"phase": phase}
        if exit_code is not None:
            [container] = pod["spec"]["containers"]
            container_status = {
                "name": container["name"],
                "image": container["image"],
                "imageID": "",
                "ready": False,
                "restartCount": 0,
                "state": {"terminated": {"exitCode": exit_code, "message": message}},
            }
            status["containerStatuses"] = [container_status]
        options = ("--subresource=status", "--type=merge", "--patch", json.dumps({"status": status}))
        self.run_kubectl("patch", "pod", pod["metadata"]["name"], *options)
