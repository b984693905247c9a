"""`drift_test`."""

import datetime
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from scipy.special import stdtr, stdtrit

from dask_distinf.base.validation import Probability, reject_conflicts, validate_arguments
from dask_distinf.drift.distributions import compare_distributions
from dask_distinf.drift.forecast import forecast_metrics
from dask_distinf.drift.metrics import Metrics, compute_column_metrics, compute_row_count_metric
from dask_distinf.drift.profile import ColumnProfile, TableProfile, merge_profiles, profile_table
from dask_distinf.drift.result import ColumnChange, DriftTestResult
from dask_distinf.drift.timeline import MIN_BASELINE_BATCHES, Timeline, build_timeline
from dask_distinf.engine.inputs import to_dataset
from dask_distinf.engine.reduction import CacheKey, Reduction
from dask_distinf.summaries.row_counts import RowCounts

ROW_COUNT_CHECK = "(rows)"


@validate_arguments
def drift_test(
    X: Any,
    by: str,
    batch: str,
    *,
    min_effect: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.1,
    significance: Probability = 0.001,
    current_days: list[datetime.date] | None = None,
    day_start: datetime.time = datetime.time.min,
) -> DriftTestResult:
    """Test whether any current batch of rows differs from the baseline's by more than those differ among themselves.

    One pass gives each batch's row count and, for each column, its null rate, mean, standard deviation and
    distribution. Infinite values count as null.

    Parameters
    ----------
    X : DataFrame, on Dask or in memory
        Every column but `by` and `batch` is monitored.
    by : str
        A column with two values. The period whose batches end later is the current one, and the other the baseline.
        If the batches are text other than ISO dates, `by` must be True or "current" in the current period.
    batch : str
        The column that names the batches, such as a date. A timestamp gives its calendar day. The baseline needs at
        least four batches, and one current batch is enough.
    min_effect : float
        The least change that counts: in the baseline's standard deviations for a mean, Cohen's h for a rate (0.1 is
        from 50% to 55%, or from 0% to 0.25%), and relative for a standard deviation or the row count.
    significance : float
        The adjusted p-value under which a column is reported as drifted.
    current_days : list of date, optional
        The days on which the current period should have rows. By default, those from its first batch to its last. If
        the baseline has rows on every day, a current day without any is tested as having zero rows.
    day_start : time
        When a day of a timestamp `batch` begins: in the column's time zone, unless it has a UTC offset.

    Returns
    -------
    DriftTestResult

    Examples
    --------
    >>> import pandas as pd
    >>> day = np.arange(15).repeat(200)
    >>> amount = np.random.default_rng(0).normal(100, 20, len(day)) * np.where(day == 14, 100, 1)
    >>> drift_test(pd.DataFrame({"day": day, "today": day == 14, "amount": amount}), by="today", batch="day").drifted
    ['amount']
    """
    reject_conflicts({f"Column {by!r} is passed as both by= and batch=. Use different columns.": by == batch})
    dataset, _ = to_dataset(X)
    columns = tuple(dataset.get_features(by, batch))
    profile: TableProfile = dataset.run(
        Reduction(
            (*columns, by, batch),
            partial(profile_table, columns=columns, by=by, batch=batch, day_start=day_start),
            combine=merge_profiles,
            is_row_additive=True,
            cache_key=CacheKey(TableProfile, (columns, by, batch, day_start.isoformat())),
        )
    )
    timeline = build_timeline(profile.keys, by, batch, current_days)
    row_counts = timeline.arrange(profile.row_counts)
    find_change = partial(
        _find_largest_change,
        timeline=timeline,
        check_count=len(columns) + 1,
        min_effect=min_effect,
        significance=significance,
    )
    changes = [find_change(ROW_COUNT_CHECK, None, [compute_row_count_metric(row_counts)])]
    changes += [
        find_change(name, column, list(compute_column_metrics(column, row_counts, timeline)))
        for name, column in profile.columns.items()
    ]
    changes.sort(key=lambda change: (change.p_adjusted >= significance, -change.effect, change.column))
    unassigned = {
        name: int(sum(count for key, count in zip(profile.keys, profile.row_counts, strict=True) if key[axis] is None))
        for axis, name in enumerate([by, batch])
    }
    tally = RowCounts(
        used=int(row_counts.sum()),
        left_out=int(profile.row_counts.sum() - row_counts.sum()),
        missing={name: count for name, count in unassigned.items() if count},
    )
    tally.enforce("omit")
    return DriftTestResult(
        pvalue=min(change.p_adjusted for change in changes),
        changes=tuple(changes),
        batch=batch,
        batches=tuple(timeline.labels),
        baseline_count=int((~timeline.is_current).sum()),
        min_effect=min_effect,
        significance=significance,
        partly_monitored=tuple(name for name, column in profile.columns.items() if column.kind == "other"),
        tally=tally,
        communication=dataset.communication,
    )


def _find_largest_change(
    column: str,
    profile: ColumnProfile | None,
    metric_sets: Sequence[Metrics],
    *,
    timeline: Timeline,
    check_count: int,
    min_effect: float,
    significance: float,
) -> ColumnChange:
    """Test each metric in each current batch, and return the largest that drifted, or else the most significant.

    Bonferroni's correction divides `significance` evenly among the checks, a check's part among its sets of metrics,
    and a set's part among its tests. So a column of many levels costs the other tests no power.
    """
    metric_sets = [
        metrics
        for metrics in metric_sets
        if (metrics.is_defined & ~timeline.is_current).sum() >= MIN_BASELINE_BATCHES
        and (metrics.is_defined & timeline.is_current).any()
    ]
    p_adjusted = 1.0
    candidates = []
    for metrics in metric_sets:
        forecast = forecast_metrics(metrics, timeline)
        is_tested = (timeline.is_current & metrics.is_defined)[:, None]
        differences = metrics.values - forecast.predictions
        effects = np.where(is_tested, differences.clip(0) if metrics.is_one_sided else np.abs(differences), 0)
        p_values = np.where(is_tested, 2 * stdtr(forecast.df, -effects / forecast.std_errors), np.inf)
        multiplicity = check_count * len(metric_sets) * is_tested.sum() * len(metrics.names)
        adjusted = np.where(effects > min_effect, multiplicity * p_values, np.inf)
        p_adjusted = min(p_adjusted, float(adjusted.min()))
        priorities = np.where(adjusted < significance, 1 + effects, -multiplicity * p_values)
        index = np.unravel_index(priorities.argmax(), priorities.shape)
        candidates.append((priorities[index], metrics, forecast, multiplicity, index, effects[index], p_values[index]))
    _, metrics, forecast, multiplicity, (batch_index, j), effect, p_value = max(candidates, key=lambda each: each[0])
    critical_values = -stdtrit(forecast.df[:, j], significance / multiplicity / 2)
    margins = np.maximum(critical_values * forecast.std_errors[:, j], min_effect)
    predictions = forecast.predictions[:, j]
    return ColumnChange(
        column=column,
        metric=metrics.names[j],
        is_rate=metrics.is_rate,
        batch_index=int(batch_index),
        effect=float(effect),
        p_value=float(p_value),
        p_adjusted=p_adjusted,
        observed=np.where(metrics.is_defined, metrics.to_natural(metrics.values[:, j]), np.nan),
        expected=metrics.to_natural(predictions),
        lower=metrics.to_natural(np.zeros_like(predictions) if metrics.is_one_sided else predictions - margins),
        upper=metrics.to_natural(predictions + margins),
        distribution=None if profile is None else compare_distributions(profile, timeline, int(batch_index)),
    )
