"""`LocalFit`, the estimate of one partition, and the alignment of local fits whose designs differ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_distinf.errors import DataError, format_names
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.design import Design, Exclusion
from dask_distinf.summaries.terms import get_term_names

MIN_LOCAL_ROWS = 20
_NOT_ESTIMATED = Exclusion("constant or redundant on every partition")


@dataclass(frozen=True, kw_only=True)
class LocalFit:
    """The result of an estimator on the rows of one partition.

    Parameters
    ----------
    row_count : float
        The number of rows, or the sum of their frequency weights.
    estimate : array
        Its last axis runs over the coefficients.
    design : Design, optional
        The terms that this partition estimates.
    precision : array, optional
        The weight of each entry of `estimate`, up to a common factor. By default a power of `row_count`.
    variance : array, optional
        Variances or sums that give them. Its last axis runs over the coefficients.
    bias : array, optional
        From `Subsampling.estimate_relevant_bias`.
    details : object, optional
        Other values that the caller needs from each partition.
    summary : object, optional
        A mergeable summary of the rows. `average_local_fits` sums these into `Average.summary`.
    partition_index : int
        Set by `average_local_fits`.
    """

    row_count: float
    estimate: Array
    design: Design | None = None
    precision: Array | None = None
    variance: Array | None = None
    bias: Array | None = None
    details: Any = None
    summary: Any = None
    partition_index: int = -1


@dataclass(frozen=True)
class SkippedFit:
    """The result for a partition that has no estimate. Its rows count only towards `Average.summary`."""

    summary: Any


def require_same_design(local_designs: Sequence[Design | None], protocol: str) -> None:
    """Raise `DataError` unless all `local_designs` have the same terms and reference levels. None is skipped."""
    designs = [design for design in local_designs if design is not None]
    for design in designs[1:]:
        mismatched = set(get_term_names(designs[0].terms)) ^ set(get_term_names(design.terms))
        mismatched |= {
            f"{column}={level}" for column, level in designs[0].references.items() ^ design.references.items()
        }
        if mismatched:
            raise DataError(
                f"{protocol} needs every partition to estimate every coefficient, but "
                f"{format_names(sorted(mismatched))} is absent, constant or redundant on some of them. "
                "Pool rare levels, or use fewer partitions or method='global'."
            )


def align_to_design(fits: Sequence[LocalFit], design: Design, protocol: str) -> list[LocalFit]:
    """Return `fits` over the terms of the global `design`, with zero precision for a term that a fit lacks.

    A local coefficient is also ignored where it estimates a different quantity: a level, if the partition lacks the
    column's reference level, and a feature that has a duplicate on that partition only. A term that no partition
    estimates is excluded from the design.
    """
    if not fits:
        raise DataError(
            f"{protocol} needs partitions with at least {MIN_LOCAL_ROWS} rows on which the target varies, "
            "and there are none. Use fewer partitions, or method='global'."
        )
    names = get_term_names(design.terms)
    local_indices = np.array([_get_local_indices(fit, design, names) for fit in fits])
    is_estimated = (local_indices >= 0).any(axis=0)
    design = design.exclude({names[index]: _NOT_ESTIMATED for index in np.flatnonzero(~is_estimated)})
    return [_reindex_fit(fit, design, indices[is_estimated]) for fit, indices in zip(fits, local_indices, strict=True)]


def _get_local_indices(fit: LocalFit, design: Design, names: list[str]) -> Array:
    """Return the index in `fit` of each of `names`, the terms of `design`; or -1 if it has no comparable estimate."""
    local = fit.design
    assert local is not None
    recoded_columns = {column for column, level in local.references.items() if design.references.get(column) != level}
    indices = {term.name: index for index, term in enumerate(local.terms) if term.column not in recoded_columns}
    global_names = set(names)
    for name, exclusion in local.exclusions.items():
        if exclusion.duplicate_of is not None and name in global_names:
            indices.pop(exclusion.duplicate_of, None)
    return np.array([indices.get(name, -1) for name in names], dtype=np.intp)


def _reindex_fit(fit: LocalFit, design: Design, indices: Array) -> LocalFit:
    def reindex(values: Array) -> Array:
        return np.where(indices >= 0, values[..., indices], 0.0)

    precision = np.full(fit.estimate.shape, fit.row_count) if fit.precision is None else fit.precision
    return replace(
        fit,
        design=design,
        estimate=reindex(fit.estimate),
        precision=reindex(precision),
        variance=None if fit.variance is None else reindex(fit.variance),
    )
