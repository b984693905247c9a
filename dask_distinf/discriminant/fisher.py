"""Fisher's rule from class means and a within-class covariance, which every discriminant shares."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_distinf.errors import DataError, ParameterError
from dask_distinf.numerics.psd import factorize_psd, solve_factorized
from dask_distinf.storage.saved import Floats
from dask_distinf.summaries.terms import Label

_RIDGE = 1e-10
_MIN_PIVOT = (_RIDGE / 1000) ** 0.5


class ClassScores(NamedTuple):
    """Each class's log density at x, up to a constant: ``intercepts + x @ slopes``."""

    slopes: Floats
    intercepts: Floats

    @classmethod
    def from_slopes(cls, slopes: Floats, means: Floats, center: Floats) -> ClassScores:
        """Return the scores whose `slopes` are a precision matrix times ``means - center``, for each class."""
        return cls(slopes, -np.einsum("cj,jc->c", (means + center) / 2, slopes))

    def to_log_odds(self, priors: Floats) -> ClassScores:
        """Return the log posteriors as a rule stores them: of two classes, only the second less the first."""
        intercepts = self.intercepts + np.log(priors)
        if len(priors) == 2:
            return ClassScores(np.diff(self.slopes), np.diff(intercepts))
        return ClassScores(self.slopes, intercepts)


def solve_within_covariance(within: Floats, variances: Floats, right_side: Floats) -> Floats:
    """Return ``inv(within) @ right_side``, computed in units of the features' total `variances`.

    A direction that separates the classes and is constant within them gets a very large slope, from a small ridge.
    """
    scale = 1 / np.sqrt(variances)[:, None]
    scaled = within * scale * scale.T
    ridge = 0.0
    while (factor := factorize_psd(scaled + ridge * np.eye(len(scaled)) if ridge else scaled, _MIN_PIVOT)) is None:
        ridge = max(10 * ridge, _RIDGE * scaled.diagonal().max(initial=1))
    return solve_factorized(factor, right_side * scale) * scale


def compute_projected_slopes(directions: Floats, within: Floats, variances: Floats, mean_differences: Floats) -> Floats:
    """Return the slopes, on the features, of Fisher's rule on the rows' projections along `directions`.

    `within` and `variances` describe the projections. `mean_differences` has a row over the features for each class.
    """
    return directions @ solve_within_covariance(within, variances, (mean_differences @ directions).T)


def make_coefficient_columns(coef: Floats, effects: Floats, classes: Sequence[Label | None]) -> dict[str, Floats]:
    """Return the first columns of a summary. `effects` is the change in each score per standard deviation of a term."""
    if len(classes) == 2:
        return {"coef": coef[:, 0], "importance": compute_importances(effects)}
    columns = {f"coef_{label}": class_coef for label, class_coef in zip(classes, coef.T, strict=True)}
    return columns | {"importance": compute_importances(effects)}


def compute_importances(effects: Floats) -> Floats:
    """Return for each row of `effects` the largest change in the log odds of any two classes."""
    return np.abs(effects[:, 0]) if effects.shape[1] == 1 else np.ptp(effects, axis=1)


def resolve_priors(
    priors: Sequence[float] | None, classes: Sequence[Label | None], class_sizes: Floats, target: str
) -> Floats:
    """Validate the classes, and return `priors` normalized to sum to one, or else the class frequencies."""
    if len(classes) < 2:
        raise DataError(f"Column {target!r} has only one class, {classes[0]!r}; a discriminant needs two or more.")
    if any(isinstance(label, float) for label in classes):
        raise DataError(f"Unknown label type: {target!r} is continuous, and a discriminant needs classes. Bin it.")
    if priors is not None and len(priors) != len(classes):
        raise ParameterError(f"There are {len(priors)} priors for the {len(classes)} classes of {target!r}.")
    weights = class_sizes if priors is None else np.array(priors)
    return weights / weights.sum()
