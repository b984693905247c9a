"""The Airflow provider: ``hooks.DaskHook``, ``operators.DistInfOperator`` and ``kubernetes.DaskJobOperator``.

Airflow imports this module during its own initialization, and parses DAG files repeatedly. This module
therefore has no imports, and the others import Dask only when a task runs.
"""


def get_provider_info() -> dict[str, object]:
    """Return the provider's metadata. Airflow calls this function through an entry point.

    Returns
    -------
    dict
        The package name, the description and the ``dask`` connection type.
    """
    return {
        "package-name": "dask-distinf",
        "name": "Dask distinf",
        "description": "Statistical inference on data too big for one machine, on Dask",
        "connection-types": [
            {
                "connection-type": "dask",
                "hook-class-name": "dask_distinf.airflow.hooks.DaskHook",
                "hook-name": "Dask",
                "ui-field-behaviour": {"hidden-fields": ["schema", "login", "password"], "relabeling": {}},
            }
        ],
    }
