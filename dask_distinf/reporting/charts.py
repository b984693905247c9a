"""The geometry of the report's small charts, which their template draws as SVG. Positions run from 0 to 1."""

from dataclasses import dataclass

import numpy as np

from dask_distinf.reporting.plot import choose_ticks
from dask_distinf.reporting.section import BarChart, HistoryChart

type Point = tuple[float, float]


@dataclass(frozen=True)
class HistoryLayout:
    """`points` has each value's position, whether it is current, and whether it is outside the band."""

    ticks: list[tuple[float, str]]
    band: list[Point]
    points: list[tuple[float, float, bool, bool]]
    divider: float


@dataclass(frozen=True)
class BarLayout:
    """`groups` has each label with the length of its bar in each series."""

    ticks: list[tuple[float, str]]
    groups: list[tuple[str, list[float]]]


def layout_history(chart: HistoryChart) -> HistoryLayout:
    """Return the positions of a history's values and band."""
    drawn = np.concatenate([chart.values, chart.lower, chart.upper])
    drawn = drawn[np.isfinite(drawn)]
    margin = 0.06 * np.ptp(drawn) or 1.0
    bottom = drawn.min() - margin
    top = drawn.max() + margin
    count = len(chart.values)
    xs = ((np.arange(count) + 0.5) / count).tolist()
    values, lower, upper = (
        ((series - bottom) / (top - bottom)).tolist() for series in (chart.values, chart.lower, chart.upper)
    )
    steps = [(i, (i + side) / count) for i in range(count) for side in (0, 1)]
    return HistoryLayout(
        ticks=choose_ticks(bottom, top, max_intervals=5),
        band=[*((x, upper[i]) for i, x in steps), *((x, lower[i]) for i, x in reversed(steps))],
        points=[
            (xs[i], values[i], i >= chart.baseline_count, not lower[i] <= values[i] <= upper[i])
            for i in np.flatnonzero(np.isfinite(chart.values)).tolist()
        ],
        divider=chart.baseline_count / count,
    )


def layout_bars(chart: BarChart) -> BarLayout:
    """Return the lengths of a chart's bars."""
    values = np.array(list(chart.series.values()))
    limit = 1.02 * values.max() or 1.0
    groups = list(zip(chart.labels, (values.T / limit).tolist(), strict=True))
    return BarLayout(choose_ticks(0, limit, max_intervals=5), groups)
