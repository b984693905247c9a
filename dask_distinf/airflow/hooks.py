"""Create a Dask client and storage options from Airflow connections."""

from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook, Connection

from dask_distinf.errors import DistInfError

if TYPE_CHECKING:
    from distributed import Client

_DEFAULT_SCHEDULER_PORT = 8786
_TLS_EXTRAS = ("tls_ca_file", "tls_client_cert", "tls_client_key")
_S3_EXTRAS = ("endpoint_url", "region_name", "aws_session_token")


class DaskHook(BaseHook):
    """Connect to the Dask scheduler of an Airflow connection, such as ``dask://scheduler:8786``.

    The connection's extras may contain ``timeout``, in seconds, and the TLS file paths ``tls_ca_file``,
    ``tls_client_cert`` and ``tls_client_key``.

    Parameters
    ----------
    dask_conn_id : str, default "dask_default"
        The ID of the connection.
    """

    conn_name_attr = "dask_conn_id"
    default_conn_name = "dask_default"
    conn_type = "dask"
    hook_name = "Dask"

    def __init__(self, dask_conn_id: str = default_conn_name) -> None:
        super().__init__()
        self.dask_conn_id = dask_conn_id

    def get_conn(self) -> Client:
        """Create a Dask client.

        Returns
        -------
        distributed.Client
            A new client, which is Dask's default client until it is closed.

        Raises
        ------
        DistInfError
            If the connection has no host, or has an unsupported extra.
        OSError
            If the scheduler is unreachable.
        """
        from distributed import Client, Security

        connection = self.get_connection(self.dask_conn_id)
        extras = _validate_extras(connection, supported=(*_TLS_EXTRAS, "timeout"))
        if not connection.host:
            raise DistInfError(
                f"Connection {self.dask_conn_id!r} has no host. Set it to the Dask scheduler's host, "
                "or pass dask_conn_id=None to compute inside the task."
            )
        address = f"{connection.host}:{connection.port or _DEFAULT_SCHEDULER_PORT}"
        tls_paths = {name: extras.pop(name) for name in _TLS_EXTRAS if name in extras}
        if tls_paths:
            return Client(f"tls://{address}", security=Security(require_encryption=True, **tls_paths), **extras)
        return Client(address, **extras)

    def test_connection(self) -> tuple[bool, str]:
        """Check that the scheduler responds. ``airflow connections test`` and the web form call this method.

        Returns
        -------
        is_connected : bool
            Whether a client could connect.
        message : str
            The worker count, or the error message.
        """
        try:
            with self.get_conn() as client:
                return True, f"Connected to a scheduler with {len(client.nthreads())} worker(s)."
        except (OSError, DistInfError) as error:
            return False, str(error)


def get_s3_options(aws_conn_id: str) -> dict[str, Any]:
    """Convert an AWS connection to s3fs options.

    Parameters
    ----------
    aws_conn_id : str
        The ID of the connection.

    Returns
    -------
    dict
        The connection's credentials, endpoint and region, as far as they are set.

    Raises
    ------
    DistInfError
        If the connection has an unsupported extra, such as ``role_arn``.
    """
    connection = BaseHook.get_connection(aws_conn_id)
    extras = _validate_extras(connection, supported=_S3_EXTRAS)
    options = {
        "key": connection.login,
        "secret": connection.password,
        "token": extras.get("aws_session_token"),
        "endpoint_url": extras.get("endpoint_url"),
    }
    if region_name := extras.get("region_name"):
        options["client_kwargs"] = {"region_name": region_name}
    return {name: value for name, value in options.items() if value}


def _validate_extras(connection: Connection, *, supported: tuple[str, ...]) -> dict[str, Any]:
    """Return the extras of `connection`. An unsupported one is an error: ignoring a role or a TLS file is unsafe."""
    extras = dict(connection.extra_dejson)
    if unsupported := sorted(set(extras) - set(supported)):
        raise DistInfError(
            f"Connection {connection.conn_id!r} has unsupported extras: {', '.join(unsupported)}. "
            f"The supported extras are {', '.join(supported)}."
        )
    return extras
