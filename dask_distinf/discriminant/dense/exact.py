"""The exact linear discriminant of all rows, from their `Moments` by class."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_distinf.discriminant.fisher import ClassScores, resolve_priors, solve_within_covariance
from dask_distinf.errors import DataError
from dask_distinf.storage.saved import Floats
from dask_distinf.summaries.column_moments import ColumnMoments
from dask_distinf.summaries.design import Design, choose_design
from dask_distinf.summaries.moments import Moments


@dataclass(frozen=True, kw_only=True)
class DiscriminantFit:
    """A fitted discriminant.

    Attributes
    ----------
    design : Design
    class_moments : ColumnMoments
        With a group for each class.
    priors : array
    scores : ClassScores
        Without the priors, and with a row of slopes for each of `design.terms`.
    partition_count : int or None
        The number of partitions that a protocol averaged.
    """

    design: Design
    class_moments: ColumnMoments
    priors: Floats
    scores: ClassScores
    partition_count: int | None = None


def fit_exact_discriminant(
    moments: Moments, target: str, *, priors: Sequence[float] | None, shrinkage: float | None
) -> DiscriminantFit:
    """Return Fisher's rule of `moments`, which are grouped by `target`. The options are `LinearDiscriminant`'s."""
    class_moments = ColumnMoments.from_moments(moments)
    class_count = len(class_moments.labels)
    class_priors = resolve_priors(priors, class_moments.labels, class_moments.sizes, target)
    design = choose_design(moments.pool(), moments.columns)
    feature_count = len(design.terms)
    if moments.tally.used - class_count < (1 if shrinkage else max(feature_count, 1)):
        raise DataError(
            f"{moments.tally.used:,} samples in {class_count:,} classes are too few for the covariance of "
            f"{feature_count:,} features. Pass shrinkage=, or use SparseLinearDiscriminant."
        )
    features = moments.take(design.terms)
    is_occupied = features.weights > 0
    if shrinkage and feature_count:
        within = np.tensordot(class_priors / class_moments.sizes, features.scatters[is_occupied], 1)
        within = (1 - shrinkage) * within + shrinkage * within.trace() / feature_count * np.eye(feature_count)
    else:
        within = features.scatters.sum(axis=0) / features.n
    means = features.means[is_occupied]
    center = class_priors @ means
    variances = within.diagonal() + class_priors @ (means - center) ** 2
    slopes = solve_within_covariance(within, variances, (means - center).T)
    return DiscriminantFit(
        design=design,
        class_moments=class_moments,
        priors=class_priors,
        scores=ClassScores.from_slopes(slopes, means, center),
    )
