"""What the baseline's batches lead one to expect of each batch: a prediction and its standard error."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dask_distinf.drift.metrics import Metrics
from dask_distinf.drift.timeline import Timeline
from dask_distinf.summaries.blocks import Array

_MIN_RESIDUAL_DF = 6  # For a model with more than an intercept.


class Forecast(NamedTuple):
    """For each batch and metric, a prediction whose error over `std_errors` has a t distribution on `df`."""

    predictions: Array
    std_errors: Array
    df: Array


def forecast_metrics(metrics: Metrics, timeline: Timeline) -> Forecast:
    """Fit each metric's baseline as a constant, with a linear trend and weekday effects where BIC prefers them.

    The variance between batches is at least their sampling variance, and a batch that is smaller or noisier than the
    baseline's gets its excess sampling variance too.
    """
    is_training = ~timeline.is_current & metrics.is_defined
    training_count = is_training.sum()
    values = metrics.values[is_training]
    sampling_variance = metrics.variances[is_training].mean(axis=0)
    excess_variances = np.maximum(metrics.variances - sampling_variance, 0)
    forecasts = []
    criteria = []
    for design, inverse, leverages in _build_models(timeline, is_training.tobytes()):
        df = training_count - design.shape[1]
        predictions = design @ (inverse @ values)
        variance = np.maximum(((values - predictions[is_training]) ** 2).sum(axis=0) / df, sampling_variance)
        std_errors = np.sqrt(variance * (1 + leverages) + excess_variances)
        forecasts.append(Forecast(predictions, std_errors, np.full(predictions.shape, df)))
        criteria.append(training_count * np.log(variance) + design.shape[1] * np.log(training_count))
    best = np.argmin(criteria, axis=0)
    return Forecast(*(np.choose(best, candidates) for candidates in zip(*forecasts, strict=True)))


class _Model(NamedTuple):
    """A design over all batches, the pseudo-inverse of its training rows, and each batch's leverage."""

    design: Array
    inverse: Array
    leverages: Array


@lru_cache(maxsize=8)  # Most metrics are defined on the same batches.
def _build_models(timeline: Timeline, training_mask: bytes) -> list[_Model]:
    is_training = np.frombuffer(training_mask, dtype=bool)
    models = []
    for design in _list_designs(timeline, is_training):
        inverse = np.linalg.pinv(design[is_training])
        models.append(_Model(design, inverse, ((design @ inverse) ** 2).sum(axis=1, keepdims=True)))
    return models


def _list_designs(timeline: Timeline, is_training: Array) -> list[Array]:
    intercept = np.ones((len(timeline.times), 1))
    levels = [intercept]
    if timeline.is_daily:
        weekdays = timeline.times[:, None] % 7 == np.unique(timeline.times % 7)
        if weekdays[is_training].sum(axis=0).min() >= 2:
            levels.append(weekdays.astype(float))
    trend = (timeline.times - timeline.times.mean())[:, None]
    designs = [*levels[1:], *(np.hstack([design, trend]) for design in levels)]
    return [intercept, *(design for design in designs if is_training.sum() - design.shape[1] >= _MIN_RESIDUAL_DF)]
