"""The error of an unfitted estimator. It has a module of its own so that only raising it imports scikit-learn."""

import sklearn.exceptions

from dask_distinf.errors import DistInfError


class NotFittedError(DistInfError, sklearn.exceptions.NotFittedError):
    """The estimator has not been fitted."""
