"""A substitute for the kubelet that runs Pods as local processes."""

import base64
import re

from kubernetes.utils import parse_quantity

from tests.services.processes import LOOPBACK, get_free_port

CLUSTER_ADDRESS_PATTERN = r"(?:0\.0\.0\.0|(?P<service>[\w-]+)\.[\w-]+\.svc\.cluster\.local):(?P<port>\d+)"


class FakeKubelet:
    """Runs a Pod's command as a local process, with the environment that the API server has for it.

    Unlike on a node, addresses are mapped to free loopback ports, and a ConfigMap is a local directory.
    """

    def __init__(self, namespace, processes):
        self.namespace = namespace
        self.processes = processes
        self.local_ports = {8786: get_free_port(), 8787: get_free_port()}

    def start_pod(self, pod):
        [container] = pod["spec"]["containers"]
        assert "command" not in container, "`command` would override the image's entry point"
        environment = self.get_environment(container)
        command = [expand_variables(argument, environment) for argument in container["args"]]
        for mount_path, directory in self.write_config_maps(pod, container).items():
            command = [argument.replace(mount_path, str(directory)) for argument in command]
        return self.processes.start(*command, **environment)

    def run_dask_job(self, runner):
        """Run a DaskJob's Pods until `runner` exits, set its status, and return its process."""
        for pod in self.namespace.wait_for_pods("scheduler") + self.namespace.wait_for_pods("worker", count=2):
            self.start_pod(pod)
        process = self.start_pod(runner)
        self.namespace.set_pod_status(runner, "Running")
        exit_code = process.wait()
        phase = "Failed" if exit_code else "Succeeded"
        self.namespace.set_pod_status(runner, phase, exit_code=exit_code, message=process.output[-2000:])
        return process

    def get_environment(self, container):
        environment = {}
        for source in container.get("envFrom", []):
            secret = self.namespace.get_object("secret", source["secretRef"]["name"])
            environment |= {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}
        for variable in container["env"]:
            environment[variable["name"]] = self.resolve_variable(variable, container)
        return environment

    def resolve_variable(self, variable, container):
        match variable:
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return LOOPBACK
            case {"valueFrom": {"resourceFieldRef": {"resource": resource}}}:
                section, name = resource.split(".")
                return str(int(parse_quantity(container["resources"][section][name])))
        return re.sub(CLUSTER_ADDRESS_PATTERN, self.get_local_address, variable["value"])

    def get_local_address(self, match):
        port = int(match["port"])
        if match["service"]:
            port = self.get_container_port(match["service"], port)
        return f"{LOOPBACK}:{self.local_ports[port]}"

    def get_container_port(self, service, service_port):
        """Return the target of `service_port` in the only Pod that `service` selects."""
        spec = self.namespace.get_object("service", service)["spec"]
        selector = ",".join(f"{key}={value}" for key, value in spec["selector"].items())
        [pod] = self.namespace.list_objects("pods", f"--selector={selector}")
        [port_name] = [entry["targetPort"] for entry in spec["ports"] if entry["port"] == service_port]
        container_ports = pod["spec"]["containers"][0]["ports"]
        return next(entry["containerPort"] for entry in container_ports if entry["name"] == port_name)

    def write_config_maps(self, pod, container):
        """Write each ConfigMap volume of `pod` to a directory, and return the directories by mount path."""
        mount_paths = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        directories = {}
        for volume in pod["spec"]["volumes"]:
            if "configMap" in volume:
                directory = self.processes.directory / volume["name"]
                directory.mkdir(exist_ok=True)
                config_map = self.namespace.get_object("configmap", volume["configMap"]["name"])
                for name, text in config_map["data"].items():
                    (directory / name).write_text(text)
                directories[mount_paths[volume["name"]]] = directory
        return directories


def expand_variables(argument, environment):
    """Expand $(NAME) and the escape $$, as Kubernetes does."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: environment[match[1]] if match[1] else "$", argument)
