"""The options of a monitor that follow from the current window of a job's `compare`."""

import datetime
from collections.abc import Sequence
from typing import Any

_DAY = datetime.timedelta(days=1)
_MAX_DAYS = 366


def derive_day_options(start: object, end: object, values: Sequence[object] | None) -> dict[str, Any]:
    """Return `day_start` and `current_days` for a window of ISO dates or times, and nothing for any other window.

    Days begin at the window's time of day, so that none is split. A day that has not ended yet is not expected.
    """
    try:
        if values is not None:
            return {"current_days": [datetime.date.fromisoformat(str(value)) for value in values]}
        first = datetime.datetime.fromisoformat(str(start))
        last = None if end is None else datetime.datetime.fromisoformat(str(end))
    except ValueError:
        return {}
    options: dict[str, Any] = {"day_start": first.timetz()}
    if last is not None:
        now = datetime.datetime.now(first.tzinfo or datetime.UTC)
        day_count = (min(last.replace(tzinfo=None), now.replace(tzinfo=None)) - first.replace(tzinfo=None)) // _DAY
        options["current_days"] = [first.date() + index * _DAY for index in range(min(day_count, _MAX_DAYS))]
    return options
