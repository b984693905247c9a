"""Opening a saved file as the public class that wrote it."""

from typing import Any

from dask_distinf.base.registry import find_saved_class
from dask_distinf.storage.files import Location, StorageOptions, Url
from dask_distinf.storage.saved import from_json


def load(url: Url, storage_options: StorageOptions = None) -> Any:
    """Open a file that `save` or a job wrote. No code from the file is run.

    Parameters
    ----------
    url : str or path
        Any fsspec URL.
    storage_options : dict, optional
        Passed to the file system.

    Returns
    -------
    object
        The fitted estimator, test result, `GroupedResult` or `Moments`.

    Raises
    ------
    StorageError
        If the file is missing, damaged or of a newer format.
    """
    location = Location.from_url(url, storage_options)
    return from_json(location.read(), location, find_saved_class)
