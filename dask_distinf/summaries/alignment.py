"""Alignment of two partitions' arrays to one list of terms, when the partitions have different levels."""

from collections.abc import Sequence

import numpy as np

from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.terms import Term, get_indices, merge_terms


def merge_term_pair(first: tuple[Term, ...], second: tuple[Term, ...]) -> tuple[Term, ...]:
    """Return the union of the terms of two partitions that both have complete rows."""
    if first == second:
        return first
    return merge_terms([first, second], list(dict.fromkeys(term.column for term in first + second)))


def expand_to_terms(values: Array, terms: Sequence[Term], all_terms: Sequence[Term]) -> Array:
    """Return `values`, whose last axis is `terms`, with a last axis of `all_terms` and zeros for the new ones."""
    if terms is all_terms or terms == all_terms:
        return values
    expanded = np.zeros((*values.shape[:-1], len(all_terms)))
    expanded[..., get_indices(terms, all_terms)] = values
    return expanded
