"""`DriftTestResult`: its table, findings and charts."""

from dataclasses import dataclass

import pandas as pd

from dask_distinf.base.result import Result
from dask_distinf.engine.communication import Communication
from dask_distinf.errors import format_names
from dask_distinf.reporting.formatting import format_number
from dask_distinf.reporting.section import BarChart, HistoryChart, Section
from dask_distinf.storage.saved import Floats, saved_keys
from dask_distinf.summaries.row_counts import RowCounts
from dask_distinf.summaries.terms import Label

_MAX_DESCRIBED_COLUMNS = 8


@saved_keys("labels", "baseline", "current")
@dataclass(frozen=True, eq=False)
class Distribution:
    """The fraction of a column's non-null rows in each bin or level, in the baseline and in one current batch."""

    labels: tuple[str, ...]
    baseline: Floats
    current: Floats

    def __post_init__(self) -> None:
        if not self.baseline.shape == self.current.shape == (len(self.labels),):
            raise ValueError("a distribution's arrays differ in length")


@saved_keys(
    "column", "metric", "is_rate", "batch_index", "effect", "p_value", "p_adjusted", "observed", "expected", "lower",
    "upper", "distribution",
)  # fmt: skip
@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnChange:
    """A column's most notable metric, which stood out most in the batch `batch_index`.

    The arrays have an entry for each batch, in the metric's unit. A value outside `lower` to `upper` is drift.
    """

    column: str
    metric: str
    is_rate: bool
    batch_index: int
    effect: float
    p_value: float
    p_adjusted: float
    observed: Floats
    expected: Floats
    lower: Floats
    upper: Floats
    distribution: Distribution | None

    def __post_init__(self) -> None:
        if len({values.shape for values in (self.observed, self.expected, self.lower, self.upper)}) > 1:
            raise ValueError("a column's history arrays differ in length")

    def format_value(self, values: Floats) -> str:
        value = values[self.batch_index]
        return f"{100 * value:.3g}%" if self.is_rate else format_number(value)


@saved_keys(
    "pvalue", "changes", "batch", "batches", "baseline_count", "min_effect", "significance", "partly_monitored",
    "tally", "communication",
)  # fmt: skip
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DriftTestResult(Result):
    """What `drift_test` returns.

    Attributes
    ----------
    pvalue : float
        The least adjusted p-value among the changes larger than `min_effect`, or 1 if there is none.
    drifted : list of str
        The columns whose adjusted p-value is under `significance`, the largest change first. A change in the number
        of rows is listed as "(rows)".
    batches : tuple
        The labels of the `baseline_count` batches of the baseline, and then of the current ones.
    partly_monitored : tuple of str
        The columns of which only the null rate was tested.
    tally, communication
        The rows used, and the rounds and bytes.
    """

    pvalue: float
    changes: tuple[ColumnChange, ...]
    batch: str
    batches: tuple[Label, ...]
    baseline_count: int
    min_effect: float
    significance: float
    partly_monitored: tuple[str, ...]
    tally: RowCounts
    communication: Communication

    @property
    def drifted(self) -> list[str]:
        return [change.column for change in self.changes if change.p_adjusted < self.significance]

    def __repr__(self) -> str:
        return f"DriftTestResult(pvalue={self.pvalue:.4g}, drifted={self.drifted})"

    def summary(self) -> pd.DataFrame:
        """Return a row for each column with its most notable metric: first those that drifted, by size of effect.

        `p_value` is that of this metric in this batch alone. `p_adjusted` allows for all metrics, batches and columns,
        and is 1 if no change of the column exceeds `min_effect`.
        """
        rows = [
            {
                "metric": change.metric,
                "batch": str(self.batches[change.batch_index]),
                "observed": change.observed[change.batch_index],
                "expected": change.expected[change.batch_index],
                "effect": change.effect,
                "p_value": change.p_value,
                "p_adjusted": change.p_adjusted,
                "drifted": change.p_adjusted < self.significance,
            }
            for change in self.changes
        ]
        return pd.DataFrame(rows, index=pd.Index([change.column for change in self.changes], name="column"))

    def describe(self) -> Section:
        drifted = self.changes[: len(self.drifted)]
        described = drifted[:_MAX_DESCRIBED_COLUMNS]
        current = self.batches[self.baseline_count :]
        period = str(current[0]) if len(current) == 1 else f"{current[0]} to {current[-1]}"
        verdict = f"{len(drifted):,} of {len(self.changes):,} checks found drift" if drifted else "Nothing drifted"
        findings = [f"{verdict} in {period}, against {self.baseline_count:,} earlier batches of {self.batch}."]
        findings += [
            f"{change.column}, {change.metric}: {change.format_value(change.observed)} in "
            f"{self.batches[change.batch_index]}, where {change.format_value(change.lower)} to "
            f"{change.format_value(change.upper)} was expected."
            for change in described
        ]
        assumptions = [
            "A current batch varies as the baseline's do, around any weekly pattern or linear trend that they show.",
            f"Drift is a change with an effect over {self.min_effect:g} and an adjusted p-value under "
            f"{self.significance:g}. An effect is in standard deviations for a mean, Cohen's h for a rate, and "
            "relative for a standard deviation or the row count.",
        ]
        if self.partly_monitored:
            assumptions.append(f"Only the null rate is monitored for {format_names(self.partly_monitored)}.")
        chart_rows = sorted(map(self._make_charts, described), key=len, reverse=True)  # Pairs stay side by side.
        charts = [chart for row in chart_rows for chart in row]
        title = f"Drift by {self.batch}"
        return Section(title, findings, assumptions, self.summary(), self.tally, self.communication, charts=charts)

    def _make_charts(self, change: ColumnChange) -> list[HistoryChart | BarChart]:
        factor = 100 if change.is_rate else 1
        history = HistoryChart(
            title=f"{change.column}: {change.metric}{' (%)' if change.is_rate else ''}",
            labels=list(map(str, self.batches)),
            values=factor * change.observed,
            lower=factor * change.lower,
            upper=factor * change.upper,
            baseline_count=self.baseline_count,
        )
        if (distribution := change.distribution) is None:
            return [history]
        series = {
            "baseline": 100 * distribution.baseline,
            str(self.batches[change.batch_index]): 100 * distribution.current,
        }
        return [history, BarChart(f"{change.column}: % of non-null rows", distribution.labels, series)]

    def _validate_loaded(self) -> None:
        if any(change.observed.shape != (len(self.batches),) for change in self.changes):
            raise ValueError("a column's history does not fit the batches")
        super()._validate_loaded()
