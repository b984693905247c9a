"""The option `mu0`, resolved to a value for each term."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dask_distinf.errors import ParameterError, format_names, require_columns
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.design import drop_reference_levels
from dask_distinf.summaries.terms import Term, get_indices, get_term_names


def has_levels(terms: Sequence[Term]) -> bool:
    return any(term.level is not None for term in terms)


def resolve_null_means(mu0: Any, terms: Sequence[Term], columns: Sequence[str], *, is_difference: bool) -> Array:
    """Return `mu0` for each of `terms`. A reference level without a value gets the remainder of its column."""
    if isinstance(mu0, float) and not has_levels(terms):
        return np.full(len(terms), mu0)
    design = drop_reference_levels(terms, columns)
    if isinstance(mu0, Mapping):
        values = _match_names(mu0, terms)
        if not is_difference and (unnamed := [term.name for term in design.candidates if term not in values]):
            raise ParameterError(f"mu0 gives no mean for {format_names(unnamed)}. Give one, or leave the column out.")
    elif np.ndim(mu0) and len(mu0) != len(design.candidates):
        raise ParameterError(
            f"mu0 has {len(mu0):,} values for {len(design.candidates):,} features: "
            f"{format_names(get_term_names(design.candidates))}."
        )
    else:
        values = dict(zip(design.candidates, np.broadcast_to(mu0, len(design.candidates)), strict=True))
    null = np.zeros(len(terms))
    null[get_indices(values, terms)] = list(values.values())
    for column, level in design.references.items():
        if Term(column, level) not in values:
            other_levels = null[[term.column == column for term in terms]].sum()
            null[terms.index(Term(column, level))] = (0 if is_difference else 1) - other_levels
    return null


def _match_names(mu0: Mapping[str, Any], terms: Sequence[Term]) -> dict[Term, float]:
    """Return the value of each term that `mu0` names, by its own name or as an entry of a vector column."""
    lengths = {term.column: term.position + 1 for term in terms if term.position is not None}
    require_columns(mu0, [*get_term_names(terms), *lengths])
    for name, value in mu0.items():
        if np.ndim(value) and len(value) != lengths.get(name):
            raise ParameterError(f"mu0[{name!r}] has {len(value):,} values, but needs {lengths.get(name, 'one')}.")
    return {
        term: value[term.position] if np.ndim(value) else value
        for term in terms
        if (value := mu0.get(term.name, mu0.get(term.column))) is not None
    }


def compute_null_group_means(means: Array, sizes: Array, null: Array) -> Array:
    """Return the estimates of the groups' means under the null hypothesis."""
    if len(sizes) == 1:
        return null[None]
    return sizes @ means / sizes.sum() + np.outer([-sizes[1], sizes[0]], null) / sizes.sum()
