"""`Timeline`: the batches in order, and which of them are current."""

import datetime
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from dask_distinf.drift.profile import BatchKey
from dask_distinf.errors import DataError, EmptyGroupError, format_names
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.terms import Label

MIN_BASELINE_BATCHES = 4
_MAX_MISSING_BATCHES = 31
_ISO_PREFIX = re.compile(r"\d{4}-W?\d{2}")


@dataclass(frozen=True, eq=False)
class Timeline:
    """The baseline's batches and then the current ones.

    `indices` has each one's index in the profile, or -1 for a current day without rows. `times` are day numbers if
    `is_daily`, and else ranks.
    """

    labels: list[Label]
    indices: Array
    times: Array
    is_current: Array
    is_daily: bool

    def arrange(self, values: Array) -> Array:
        """Return `values`, which has a row for each batch of the profile, in this order. A missing day has zeros."""
        return np.concatenate([values, np.zeros_like(values[:1])])[self.indices]


def build_timeline(
    keys: Sequence[BatchKey], by: str, batch: str, current_days: Sequence[datetime.date] | None
) -> Timeline:
    """Order the batches `keys`. The current period is the one labeled "current", or else the one that ends later."""
    periods: dict[Label, dict[Label, int]] = {}
    for index, (period, label) in enumerate(keys):
        if period is not None and label is not None:
            periods.setdefault(period, {})[label] = index
    if len(periods) < 2:
        raise EmptyGroupError(f"by={by!r} must give rows to two periods, but gives {len(periods)}.", periods)
    if len(periods) > 2:
        raise DataError(f"by={by!r} must have two values, but has {len(periods):,}: {format_names(periods)}.")
    if len({isinstance(label, str) for batches in periods.values() for label in batches}) > 1:
        raise DataError(f"Column {batch!r} holds text in some partitions and numbers in others.")
    baseline, current = (periods[period] for period in _order_periods(periods, by, batch))
    if len(baseline) < MIN_BASELINE_BATCHES:
        raise DataError(
            f"The baseline has {len(baseline)} batch(es) of {batch!r}, and at least {MIN_BASELINE_BATCHES} are needed "
            "to measure how batches vary. Use a longer baseline or a finer batch."
        )
    days = {label: _to_day_number(label) for label in (*baseline, *current)}
    is_daily = None not in days.values()
    if is_daily:
        for label in _list_missing_days(sorted(baseline), sorted(current), current_days):
            current[label] = -1
    entries = [(label, period[label]) for period in (baseline, current) for label in sorted(period, key=_get_sort_key)]
    labels = [label for label, _ in entries]
    return Timeline(
        labels=labels,
        indices=np.array([index for _, index in entries]),
        times=np.array(list(map(_to_day_number, labels))) if is_daily else np.arange(len(labels)),
        is_current=np.arange(len(labels)) >= len(baseline),
        is_daily=is_daily,
    )


def _order_periods(periods: dict[Label, dict[Label, int]], by: str, batch: str) -> list[Label]:
    """Return the baseline's label and then the current period's."""
    if "current" in periods:
        return sorted(periods, key=lambda period: period == "current")
    if not any(isinstance(label, str) and not _ISO_PREFIX.match(label) for each in periods.values() for label in each):
        return sorted(periods, key=lambda period: (max(periods[period]), str(period)))
    if not all(isinstance(period, bool) for period in periods):
        raise DataError(
            f"The batches of {batch!r} are text without an order in time, so by={by!r} must be True or 'current' in "
            f"the current period. It has {format_names(periods)}."
        )
    return [False, True]


def _get_sort_key(label: Label) -> list[Label]:
    """Return a key that orders the numbers inside text by value, as in day_9 and day_10."""
    if not isinstance(label, str):
        return [label]
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", label))]


def _to_day_number(label: Label) -> int | None:
    """Return the ordinal of an ISO date or of an integer such as 20270131; any other integer counts days itself."""
    with suppress(ValueError):
        return datetime.date.fromisoformat(str(label)).toordinal()
    return label if isinstance(label, int) else None


def _list_missing_days(
    baseline: Sequence[Label], current: Sequence[Label], current_days: Sequence[datetime.date] | None
) -> list[Label]:
    """Return the current period's dates without rows, if the baseline has rows on every one of its dates."""
    baseline_days, observed = ([_to_day_number(label) or 0 for label in labels] for labels in (baseline, current))
    if baseline_days[-1] - baseline_days[0] >= len(baseline):
        return []
    expected = [day.toordinal() for day in current_days] if current_days else range(observed[0], observed[-1])
    missing = list(islice((day for day in expected if day not in observed), _MAX_MISSING_BATCHES))
    if isinstance(baseline[0], str):
        return [datetime.date.fromordinal(day).isoformat() for day in missing]
    if baseline_days[0] != baseline[0]:  # Integers such as 20270131.
        return [int(f"{datetime.date.fromordinal(day):%Y%m%d}") for day in missing]
    return []
