"""The metrics that are monitored, each as a series over the batches on a scale of effect sizes.

A difference on that scale is Cohen's d for a mean, Cohen's h for a rate, and a log or relative change for a row count
or a standard deviation.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from dask_distinf.drift.profile import ColumnProfile
from dask_distinf.drift.timeline import Timeline
from dask_distinf.reporting.formatting import format_number
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.histogram import decode_bins

_MONITORED_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


@dataclass(frozen=True, eq=False)
class Metrics:
    """Some metrics of one column, with a row for each batch and a column for each of `names`.

    `values` are on the scale of effect sizes, and `variances` are their sampling variances. `to_natural` maps values
    back to the metric's unit. Only the batches in `is_defined` have them. With `is_one_sided`, only a rise counts.
    """

    names: list[str]
    values: Array
    variances: Array
    is_defined: Array
    to_natural: Callable[[Array], Array]
    is_rate: bool = False
    is_one_sided: bool = False


@dataclass(frozen=True, eq=False)
class Frequencies:
    """A histogram for each batch. `points` are the sorted values of its bins, or the levels."""

    points: Array
    counts: Array


def compute_row_count_metric(row_counts: Array) -> Metrics:
    """Return the log row count."""
    counts = row_counts[:, None] + 0.5
    variances = np.full(counts.shape, 1 / np.median(counts))
    return Metrics(
        ["row count"], np.log(counts), variances, np.ones(len(counts), bool), lambda logs: np.exp(logs) - 0.5
    )


def compute_column_metrics(profile: ColumnProfile, row_counts: Array, timeline: Timeline) -> Iterator[Metrics]:
    """Yield the metrics of one column. Each but the null rate uses the column's non-null rows."""
    counts = timeline.arrange(profile.counts)
    yield _compute_rates(["null rate"], (row_counts - counts)[:, None], row_counts)
    if not counts[~timeline.is_current].any():
        return
    if profile.kind == "numbers":
        yield from _compute_numeric_metrics(profile, timeline)
    elif profile.kind == "text":
        yield from _compute_level_metrics(tabulate_bins(profile, timeline), timeline)
    elif profile.kind == "vectors":
        yield from _compute_vector_metrics(profile, timeline)


def tabulate_bins(profile: ColumnProfile, timeline: Timeline) -> Frequencies:
    """Return the histograms of a numeric or text column."""
    batches, codes = profile.split_bin_keys()
    if profile.kind == "text":
        order = np.array(sorted(range(len(profile.levels)), key=lambda j: str(profile.levels[j])))
        points = np.array(profile.levels, dtype=object)[order]
        bins = order.argsort()[codes]
    else:
        distinct_codes, bins = np.unique(codes, return_inverse=True)
        points = decode_bins(distinct_codes)
    counts = np.zeros((len(profile.counts), len(points)))
    counts[batches, bins] = profile.bin_counts
    return Frequencies(points, timeline.arrange(counts))


def find_quantile_bins(counts: Array, probabilities: Array | tuple[float, ...]) -> Array:
    """Return the distinct bins of the histogram `counts` that contain its quantiles."""
    return np.unique(counts.cumsum().searchsorted(np.multiply(probabilities, counts.sum())))


def _compute_rates(names: list[str], counts: Array, totals: Array, is_one_sided: bool = False) -> Metrics:
    """Return proportions on the arcsine scale, where their variance does not depend on their value."""
    sizes = np.maximum(totals, 1)[:, None]
    angles = 2 * np.arcsin(np.sqrt(counts / sizes))
    variances = np.broadcast_to(1 / sizes, angles.shape)
    return Metrics(
        names,
        angles,
        variances,
        totals > 0,
        lambda angle: np.sin(np.clip(angle, 0, np.pi) / 2) ** 2,
        is_rate=True,
        is_one_sided=is_one_sided,
    )


def _standardize_moments(profile: ColumnProfile, timeline: Timeline) -> tuple[Array, Array, Array, Array]:
    """Return the baseline's mean and standard deviation, and in those units each batch's means and variances."""
    counts = timeline.arrange(profile.counts)[:, None]
    means = timeline.arrange(profile.means)
    squares = timeline.arrange(profile.squares)
    weights = counts * ~timeline.is_current[:, None]
    center = (weights * means).sum(axis=0) / weights.sum()
    scale = np.sqrt((squares * (weights > 0) + weights * (means - center) ** 2).sum(axis=0) / weights.sum())
    is_constant = scale <= 1e-12 * np.abs(center)
    scale = np.where(is_constant, np.where(center == 0, 1, 1e-3 * np.abs(center)), scale)
    return center, scale, (means - center) / scale, squares / np.maximum(counts - 1, 1) / scale**2


def _estimate_kurtosis(frequencies: Frequencies) -> Array:
    """Return each histogram's kurtosis, and at least that of a normal distribution."""
    points = frequencies.points / (np.abs(frequencies.points).max() or 1)
    weights = frequencies.counts / np.maximum(frequencies.counts.sum(axis=1, keepdims=True), 1)
    squares = (points - (weights @ points)[:, None]) ** 2
    second = (weights * squares).sum(axis=1)
    return np.maximum((weights * squares**2).sum(axis=1) / np.maximum(second**2, 1e-300), 3)


def _compute_numeric_metrics(profile: ColumnProfile, timeline: Timeline) -> Iterator[Metrics]:
    counts = timeline.arrange(profile.counts)
    sizes = np.maximum(counts, 1)[:, None]
    center, scale, means, variances = _standardize_moments(profile, timeline)
    yield Metrics(["mean"], means, np.maximum(variances, 1) / sizes, counts > 0, lambda z: center + scale * z)

    frequencies = tabulate_bins(profile, timeline)
    baseline = frequencies.counts[~timeline.is_current].sum(axis=0)
    # A batch's own kurtosis keeps one far outlier from passing for a wider distribution.
    kurtosis = _estimate_kurtosis(Frequencies(frequencies.points, np.vstack([frequencies.counts, baseline])))
    std_variances = np.maximum(variances * (kurtosis[:-1, None] - 1), kurtosis[-1] - 1) / (4 * sizes)
    yield Metrics(["standard deviation"], np.sqrt(variances), std_variances, counts > 1, lambda z: scale * z.clip(0))

    bins = find_quantile_bins(baseline, _MONITORED_QUANTILES)
    names = [f"rows up to {format_number(point, 3)}" for point in frequencies.points[bins]]
    yield _compute_rates(names, frequencies.counts.cumsum(axis=1)[:, bins], counts)


def _compute_level_metrics(frequencies: Frequencies, timeline: Timeline) -> Iterator[Metrics]:
    """A level is new to a batch if no other batch of the baseline has it."""
    counts = frequencies.counts
    totals = counts.sum(axis=1)
    baseline = counts[~timeline.is_current].sum(axis=0)
    is_new = baseline - counts * ~timeline.is_current[:, None] == 0
    yield _compute_rates(["rows with a new level"], (counts * is_new).sum(axis=1, keepdims=True), totals, True)
    yield _compute_rates(
        [f"rows of {level}" for level in frequencies.points[baseline > 0]], counts[:, baseline > 0], totals
    )


def _compute_vector_metrics(profile: ColumnProfile, timeline: Timeline) -> Iterator[Metrics]:
    """The joint metric is the root mean square distance of a batch's mean from that of the other baseline batches."""
    counts = timeline.arrange(profile.counts)
    sizes = np.maximum(counts, 1)[:, None]
    _, _, means, variances = _standardize_moments(profile, timeline)
    in_baseline = (~timeline.is_current & (counts > 0))[:, None]
    others = ((means * in_baseline).sum(axis=0) - means * in_baseline) / np.maximum(in_baseline.sum() - in_baseline, 1)
    # A smaller batch lies further away by chance, so each batch's sampling noise is replaced by the typical one.
    noise = variances.mean(axis=1, keepdims=True) / sizes
    typical_noise = 1 / np.median(sizes[in_baseline])
    distances = np.sqrt((((means - others) ** 2).mean(axis=1, keepdims=True) - noise).clip(0) + typical_noise)
    distance_variances = typical_noise / (2 * means.shape[1]) + (1 / sizes - 2 * typical_noise).clip(0)
    yield Metrics(
        ["distance of the mean"], distances, distance_variances, counts > 0, lambda z: z.clip(0), is_one_sided=True
    )
    stds = np.sqrt(variances.mean(axis=1, keepdims=True))
    yield Metrics(["relative standard deviation"], stds, 1 / (2 * sizes), counts > 1, lambda z: z.clip(0))
