"""Several requests for `Moments` served by one matrix product, each omitting only its own incomplete rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dask_distinf.errors import LimitError
from dask_distinf.summaries.moments import Moments
from dask_distinf.summaries.moments_request import MomentsRequest, compute_table_moments
from dask_distinf.summaries.table import Table

_PATTERN = "(pattern)"  # A grouping column with a bit for each column that a row lacks.
_MAX_PATTERN_COLUMNS = 8  # Up to 2**8 patterns, each with its own matrix.


def compute_shared_moments(table: Table, requests: Sequence[MomentsRequest]) -> list[Moments]:
    """Return the `Moments` of each request, at about the cost of one if they have most columns in common."""
    batches = defaultdict(list)
    for request in dict.fromkeys(requests):
        batches[request.weights, request.folds].append(request)
    results: dict[MomentsRequest, Moments] = {}
    for batch in batches.values():
        try:
            results |= _compute_by_pattern(table, batch) if len(batch) > 1 else {}
        except LimitError:
            continue  # Each request alone may still be within the limits.
    return [results.get(request) or compute_table_moments(table, request) for request in requests]


def _compute_by_pattern(table: Table, requests: Sequence[MomentsRequest]) -> dict[MomentsRequest, Moments]:
    """Serve `requests` from the union of their columns, grouped by `_PATTERN`; or serve none, if that costs more."""
    columns = tuple(dict.fromkeys(name for request in requests for name in request.columns))
    if len(columns) ** 2 > sum(len(request.columns) ** 2 for request in requests):
        return {}
    non_null_columns = [set(request.non_null_columns) for request in requests]
    common_columns = set.intersection(*non_null_columns)
    other_columns = sorted(set.union(*non_null_columns) - common_columns)
    missing_masks = {name: mask for name in other_columns if (mask := table.get_missing_mask(name)).any()}
    if len(missing_masks) > _MAX_PATTERN_COLUMNS or any(mask.all() for mask in missing_masks.values()):
        return {}
    patterns = np.zeros(len(table), dtype=np.int16)
    filled_columns = {}  # Each missing value is replaced by a placeholder: the column's first value.
    for bit, (name, mask) in enumerate(missing_masks.items()):
        patterns |= mask.view(np.uint8) << bit
        filled_columns[name] = table.take(np.where(mask, mask.argmin(), np.arange(len(table)))).get_array(name)
    union_request = replace(
        requests[0],
        columns=columns,
        by=(_PATTERN, *dict.fromkeys(name for request in requests for name in request.by)),
        required_columns=tuple(sorted(common_columns)),
    )
    union = compute_table_moments(table.with_columns({**filled_columns, _PATTERN: patterns}), union_request)
    return {request: _extract_moments(request, union, list(missing_masks)) for request in requests}


def _extract_moments(request: MomentsRequest, union: Moments, pattern_columns: list[str]) -> Moments:
    """Return the result of `request`, from the cells of `union` that lack none of its columns."""
    patterns = np.array([key[0] for key in union.keys], dtype=np.int64)
    keys = union.keys
    sizes = union.counts + union.left_out
    missing = dict(union.missing)
    is_complete = np.ones(len(patterns), dtype=bool)
    for bit, name in enumerate(pattern_columns):
        if name in request.non_null_columns:
            missing_mask = (patterns >> bit & 1).astype(bool)
            missing[name] = sizes * missing_mask
            is_complete &= ~missing_mask
            if name in request.by:  # Undo the placeholder.
                axis = union.by.index(name)
                keys = tuple(
                    (*key[:axis], None, *key[axis + 1 :]) if is_missing else key
                    for key, is_missing in zip(keys, missing_mask, strict=True)
                )
    counts = union.counts * is_complete
    masked = replace(
        union,
        keys=keys,
        counts=counts,
        left_out=sizes - counts,
        missing=missing,
        weights=union.weights * is_complete,
        zero_weight_counts=None if union.zero_weight_counts is None else union.zero_weight_counts * is_complete,
    )
    return masked.pool(request.grouping).select(request.columns)
