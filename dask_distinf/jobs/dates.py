"""The logical date of a run, which distinguishes a backfill from a newer run."""

import datetime
import re
from collections import defaultdict
from contextlib import suppress

from dask_distinf.errors import ParameterError
from dask_distinf.jobs.spec import Job

# A local date begins up to 14 hours before the same date in UTC. The rest allows for clock skew, and for a scheduler
# that labels a run with the end of its day.
MAX_FUTURE_OFFSET = datetime.timedelta(hours=24)

# 2027-01-31 with or without a time, 2027-01, or 20270131.
_TIME_PATTERN = r"[T ]\d{2}:\d{2}(?::\d{2}(?:\.\d+)?)?(?:Z|[+-]\d{2}:\d{2})?"
_DATE = re.compile(rf"(?<![\d.])(?:\d{{4}}-\d{{2}}(?:-\d{{2}}(?:{_TIME_PATTERN})?)?|20\d{{6}})(?![\d-])")
_UPPER_BOUND_OPERATORS = ("<", "<=", "==", "=", "in")


def parse_timestamp(value: str | datetime.date) -> datetime.datetime:
    """Return an ISO date or time as an aware timestamp, in UTC unless it has an offset."""
    try:
        timestamp = datetime.datetime.fromisoformat(str(value))
        if timestamp.tzinfo is None:
            timestamp = timestamp.replace(tzinfo=datetime.UTC)
        timestamp.astimezone(datetime.UTC)  # Overflows outside the years 1 to 9999.
    except ValueError, OverflowError:
        raise ParameterError(
            f"{value!r} is not an ISO date or time in the years 1 to 9999 UTC, such as 2027-01-31."
        ) from None
    return timestamp


def parse_as_of(as_of: str | datetime.date, now: datetime.datetime) -> datetime.datetime:
    """Return an explicit logical date, unless it is more than `MAX_FUTURE_OFFSET` after `now`."""
    timestamp = parse_timestamp(as_of)
    if timestamp - now > MAX_FUTURE_OFFSET:
        raise ParameterError(
            f"as_of={str(as_of)!r} is in the future: the time is {now:%Y-%m-%d %H:%M} UTC, and a run's logical date "
            "may be at most 24 hours later. Correct --as-of, or omit it."
        )
    return timestamp


def _find_dates(value: object) -> list[datetime.datetime]:
    dates = []
    for text in _DATE.findall(str(value)):
        with suppress(ParameterError):  # The digits only resemble a date.
            dates.append(parse_timestamp(f"{text}-01" if len(text) == len("2027-01") else text))
    return dates


def infer_logical_date(job: Job, now: datetime.datetime) -> datetime.datetime:
    """Return the last date that the job's input name, windows or filters include, or `now` if that is earlier."""
    end_dates = _find_dates(job.input)[-1:]
    for analysis in job.analyses.values():
        conditions = job.conditions + analysis.conditions
        if compare := analysis.compare:
            conditions += compare.current.to_conditions(compare.column)
        upper_bounds = defaultdict(list)
        for condition in conditions:
            if condition.operator in _UPPER_BOUND_OPERATORS and (dates := _find_dates(condition.value)):
                upper_bounds[condition.column].append(max(dates))
        end_dates += map(min, upper_bounds.values())
    return min(max(end_dates, default=now), now)
