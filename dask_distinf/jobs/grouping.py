"""One fit for each group of rows, from scans that all groups share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from dask_distinf.base.grouped_result import GroupedResult
from dask_distinf.base.result import Result
from dask_distinf.engine.communication import ByteCounter, Communication, SizedMessage
from dask_distinf.engine.dataset import Dataset
from dask_distinf.errors import DataError, DistInfError
from dask_distinf.jobs.scheduler import ScanSource, get_first_reduction
from dask_distinf.jobs.shared_scan import Group
from dask_distinf.summaries.moments_request import MomentsRequest
from dask_distinf.summaries.row_counts import RowCounts
from dask_distinf.summaries.terms import Label

type Fit = Callable[[Dataset, Label | None], Result]  # The second argument is the group's label.


def _try_fit(fit: Fit, dataset: Dataset, label: Label) -> Result | DistInfError:
    try:
        return fit(dataset, label)
    except DistInfError as error:
        return error


def fit_groups(fit: Fit, dataset: Dataset, source: ScanSource, by: str) -> GroupedResult:
    """Fit each group of the column `by` of `dataset`, whose source is `source`. A failed group is only reported.

    The scan that finds the groups also computes the `Moments` that each fit starts from.
    """
    schema = replace(dataset.schema, vector_lengths=dataset.get_vector_lengths(dataset.columns))
    first_reduction = get_first_reduction(lambda probe: fit(probe, None), schema)
    request = first_reduction.moments_request if first_reduction else None
    source = replace(source, isolates_errors=True)
    ungrouped = replace(dataset, source=source, schema=replace(schema, columns=(*schema.columns, by)))
    try:
        moments = ungrouped.compute_moments(
            replace(request, by=(by, *request.by)) if request else MomentsRequest((), by=(by,))
        )
    except DataError:  # Some group's rows are invalid. Each group then runs a separate request, so only that one fails.
        request = None
        moments = ungrouped.compute_moments(MomentsRequest((), by=(by,)))
    group_moments = moments.split_all(by)
    unlabeled = group_moments.pop(None, None)
    first_pass = dataset.communication
    datasets = {}
    for label, part in group_moments.items():
        assert label is not None
        precomputed: dict[MomentsRequest | None, SizedMessage] = {}
        if request:  # The groups' summaries travel as one message, whose bytes are divided evenly.
            precomputed[request] = SizedMessage(
                part.select(request.columns),
                total_bytes=first_pass.bytes_up // len(group_moments),
                max_bytes=first_pass.most_up // len(group_moments),
            )
        group_source = replace(source, group=Group(by, label), precomputed=precomputed)
        datasets[label] = Dataset(group_source, schema, ByteCounter(Communication()))
    outcomes = source.scheduler.run_concurrently(
        {label: partial(_try_fit, fit, group_dataset, label) for label, group_dataset in datasets.items()}
    )
    results = tuple((label, outcome) for label, outcome in outcomes.items() if isinstance(outcome, Result))
    failures = tuple((label, str(outcome)) for label, outcome in outcomes.items() if not isinstance(outcome, Result))
    if not results:
        reason = f"{by}={failures[0][0]} failed: {failures[0][1]}" if failures else "There are no rows."
        raise DataError(f"No group of {by!r} has a result. {reason}")
    row_counts = sum((_get_row_counts(result) for _, result in results), unlabeled.tally if unlabeled else RowCounts())
    costs = [group_dataset.communication for group_dataset in datasets.values()]
    total_cost = sum(costs, Communication() if request else first_pass)
    round_count = max(cost.rounds for cost in costs) + (request is None)
    return GroupedResult(by, results, failures, row_counts, replace(total_cost, rounds=round_count))


def _get_row_counts(result: Any) -> RowCounts:
    return result.tally_ if hasattr(result, "tally_") else result.tally
