"""Batches: the units, such as days, whose variation a gate compares a change with."""

import datetime

import pyarrow as pa
import pyarrow.compute as pc

from dask_distinf.summaries.table import Table


def floor_to_batches(table: Table, column: str, day_start: datetime.time = datetime.time.min) -> Table:
    """Return `table` with a timestamp `column` replaced by its day. Any other column is its own batch.

    A day begins at `day_start`, which is in the column's time zone unless it has a UTC offset.
    """
    if table.get_kind(column) != "times" or not pa.types.is_timestamp((values := table.get_arrow(column)).type):
        return table
    if day_start.tzinfo:
        values = values.cast(pa.timestamp(values.type.unit, day_start.strftime("%:z")))
    offset = datetime.timedelta(hours=day_start.hour, minutes=day_start.minute, seconds=day_start.second)
    if offset:
        values = pc.subtract(pc.local_timestamp(values), pa.scalar(offset, pa.duration(values.type.unit)))
    return table.with_columns({column: values.cast(pa.date32())})
