"""Create, poll and delete the Kubernetes objects of one run, and retry the API requests that fail."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import tenacity
from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
from kubernetes.client import V1Pod
from kubernetes.client.exceptions import ApiException
from kubernetes.dynamic import DynamicClient, Resource
from kubernetes.dynamic.exceptions import ConflictError, NotFoundError, ResourceNotFoundError
from urllib3.exceptions import HTTPError

from dask_distinf.errors import DistInfError

type KubernetesObject = dict[str, Any]

# In seconds.
_POLL_INTERVAL = 2.0
_MAX_RETRY_INTERVAL = 15.0
_DELETE_TIMEOUT = 300.0
_LOG_TIMEOUT = 15.0

_REQUEST_ERRORS = (ApiException, HTTPError)
# The client reports a TLS failure as status 0.
_TRANSIENT_STATUSES = {0, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS}


class Submission:
    """The objects of one run on a Kubernetes API server.

    Parameters
    ----------
    hook : KubernetesHook
        The connection to the API server.
    objects : list of dict
        The objects in creation order, all with the same name. The DaskJob is last.
    api_timeout : float
        The time in seconds for which a failing request is retried.

    Attributes
    ----------
    name : str
        The name of the objects.
    namespace : str
        The DaskJob's namespace, or else the connection's.
    """

    def __init__(self, hook: KubernetesHook, objects: list[KubernetesObject], *, api_timeout: float) -> None:
        self._hook = hook
        self._api_timeout = api_timeout
        metadata = objects[-1]["metadata"]
        self.name = metadata["name"]
        self.namespace = metadata.get("namespace") or hook.get_namespace() or "default"
        client = self._send_request(partial(DynamicClient, hook.api_client))
        self._objects = [(self._discover_resource(client, body), body) for body in objects]

    def create_objects(self) -> None:
        """Create the objects."""
        for resource, body in self._objects:
            self._send_request(partial(self._create_object, resource, body))

    def delete_objects(self) -> None:
        """Delete the objects that exist, in reverse order, so that the network policy outlives the Pods."""
        for resource, body in reversed(self._objects):
            identifier = {"name": self.name, "namespace": self.namespace}
            with suppress(NotFoundError):
                self._send_request(partial(resource.delete, body={"propagationPolicy": "Foreground"}, **identifier))
                deadline = time.monotonic() + _DELETE_TIMEOUT
                while self._send_request(partial(resource.get, **identifier)):
                    if time.monotonic() > deadline:
                        raise DistInfError(
                            f"{body['kind']} {self.name} still exists {_DELETE_TIMEOUT:g} s after its deletion. "
                            "Check that the Dask operator and the Pods' nodes are running."
                        )
                    time.sleep(_POLL_INTERVAL / 4)

    def wait_for_runner(self, start_timeout: float) -> V1Pod:
        """Poll the runner's Pod until it terminates.

        Parameters
        ----------
        start_timeout : float
            The time in seconds that the Pod may take to start.

        Returns
        -------
        kubernetes.client.V1Pod
            The Pod, in phase ``Succeeded`` or ``Failed``.

        Raises
        ------
        DistInfError
            If a timeout expires, or if the Pod is deleted while it runs.
        """
        deadline = time.monotonic() + start_timeout
        has_started = False
        runner = self._send_request(self._get_runner)
        while runner is None or runner.status.phase not in ("Succeeded", "Failed"):
            if has_started and runner is None:
                raise DistInfError(f"The runner of DaskJob {self.name} was deleted before it terminated.")
            phase = runner.status.phase if runner else "not created"
            has_started = has_started or phase == "Running"
            if not has_started and time.monotonic() > deadline:
                raise DistInfError(
                    f"The runner of DaskJob {self.name} was still {phase} after start_timeout={start_timeout:g} s. "
                    "Check that the Dask operator is running, and that the image and the Secret exist: "
                    f"see `kubectl get events -n {self.namespace}`."
                )
            time.sleep(_POLL_INTERVAL)
            # This request has succeeded before, so even 401 and 403 may be temporary, as during a token rotation.
            runner = self._send_request(self._get_runner, is_retryable=_is_request_error)
        return runner

    def read_runner_log(self) -> str:
        """Read the runner's log. A failure is not an error, because the Pod's node may already be removed.

        Returns
        -------
        str
            The log, or the reason why it is not available.
        """
        try:
            return self._send_request(self._get_runner_log, timeout=min(self._api_timeout, _LOG_TIMEOUT))
        except (ApiException, DistInfError) as error:
            return f"not available ({_describe_error(error)})"

    def _send_request[T](
        self,
        request: Callable[[], T],
        *,
        is_retryable: Callable[[BaseException], bool] | None = None,
        timeout: float | None = None,
    ) -> T:
        """Call `request`, and retry it with exponential backoff: by default on transient errors, for `api_timeout`."""
        timeout = self._api_timeout if timeout is None else timeout
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_retryable or _is_transient_error),
            stop=tenacity.stop_after_delay(timeout),
            wait=tenacity.wait_exponential(multiplier=_POLL_INTERVAL / 4, max=_MAX_RETRY_INTERVAL),
            before_sleep=self._log_retry,
        )
        try:
            return retrying(request)
        except tenacity.RetryError as error:
            cause = error.last_attempt.exception()
            raise DistInfError(
                f"A Kubernetes API request for DaskJob {self.name} still failed after {timeout:g} s of retries: "
                f"{_describe_error(cause)}"
            ) from cause

    def _log_retry(self, state: Any) -> None:
        self._hook.log.warning("Retrying a Kubernetes API request: %s", _describe_error(state.outcome.exception()))

    def _discover_resource(self, client: DynamicClient, body: KubernetesObject) -> Resource:
        try:
            return self._send_request(partial(client.resources.get, api_version=body["apiVersion"], kind=body["kind"]))
        except ResourceNotFoundError as error:
            raise DistInfError(
                f"The Kubernetes API server does not serve {body['kind']} in {body['apiVersion']}. "
                "Check that it is available and that the Dask operator is installed."
            ) from error

    def _create_object(self, resource: Resource, body: KubernetesObject) -> None:
        try:
            resource.create(body=body, namespace=self.namespace)
        except ConflictError as error:
            # The object exists if an earlier attempt succeeded and its response was lost.
            if json.loads(error.body).get("reason") != "AlreadyExists":
                raise

    def _get_runner(self) -> V1Pod | None:
        selector = f"dask.org/cluster-name={self.name},dask.org/component=job-runner"
        pods = self._hook.core_v1_client.list_namespaced_pod(self.namespace, label_selector=selector)
        return next(iter(pods.items), None)

    def _get_runner_log(self) -> str:
        response = self._hook.get_pod_logs(f"{self.name}-runner", namespace=self.namespace)
        return response.data.decode(errors="replace")


def _is_request_error(error: BaseException) -> bool:
    return isinstance(error, _REQUEST_ERRORS)


def _is_transient_error(error: BaseException) -> bool:
    """Return whether `error` is a connection failure, a server error or a request to try again later."""
    if isinstance(error, ApiException):
        return error.status in _TRANSIENT_STATUSES or error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return isinstance(error, HTTPError)


def _describe_error(error: BaseException | None) -> str:
    return f"HTTP {error.status} {error.reason}" if isinstance(error, ApiException) else str(error)
