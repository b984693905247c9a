"""From `SandwichSums` to variances and their degrees of freedom."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from dask_distinf.models.covariance.records import Output, ResidualSums, SandwichSums
from dask_distinf.summaries.blocks import Array

# A variance below this fraction of the constant-dispersion one is rounding error.
MIN_VARIANCE_RATIO = 1e-16
_TINY = 1e-300
# Satterthwaite's approximation gives 1 / df = concentration / 2. That is too little where samples often miss the
# extremes. The weight and the allowance for the design were chosen on resampled real tables. The floor limits what one
# outlier can cost.
_TAIL_WEIGHT = 2.0
_MIN_TAIL_DF = 4.0


def shrink_sandwich_variance(
    meat: Array, constant: Array, sums: Array, variance: float, kurtosis: float = 3.0
) -> Array:
    """Return sandwich variances shrunk toward the constant-dispersion ones, for use with normal critical values.

    Parameters
    ----------
    meat, constant : array
        The two covariances, with the contrasts on the last axis.
    sums : array
        For each contrast: the sandwich variance, the sum of the rows' working variances, and that of their squares.
    variance : float
        The dispersion.
    kurtosis : float
        Of all residuals.
    """
    sandwich, working, working_squares = sums
    df = np.maximum(working**2 / np.maximum(working_squares, _TINY) - 1, 0).clip(max=1e12)
    return _shrink(meat, constant, sandwich < variance * working, df, kurtosis)


def _shrink(sandwich: Array, pooled: Array, is_below: Array, df: Array, kurtosis: float) -> Array:
    """Give `pooled` the weight of two or three rows, and widen the result about as Student's t widens a normal.

    With skewed or heavy-tailed residuals, a few rows often have small residuals by chance just when their mean is off.
    So the higher the `kurtosis`, the more rows it takes to go below `pooled`.
    """
    evidence = np.where(is_below, df * (2 / 3) * 2 / max(kurtosis - 1, 2), df)
    prior = 2 / (2 + evidence + evidence**2 / 50)  # It decays fast, so that a large level can have a low variance.
    return (sandwich + prior * (pooled - sandwich)) * (1 + 2 * df / (df + 2) ** 2)


def get_kurtosis(residuals: ResidualSums) -> float:
    """Return the ratio of the mean fourth power to the squared mean square."""
    return residuals.unit_count * residuals.fourths / residuals.squares**2 if residuals.squares**2 else 3.0


def compute_design_df(sums: SandwichSums, dispersions: Array) -> Array:
    """Return a lower bound of the Bell-McCaffrey degrees of freedom, which is exact for a comparison of equal groups.

    `dispersions` has an entry for each part of the scores.
    """
    dispersions = dispersions / dispersions.max()
    denominator = np.einsum("p,q,pqk->k", dispersions, dispersions, sums.variance_products)
    return (dispersions @ sums.variances) ** 2 / np.maximum(
        denominator, 1e-12 * (dispersions @ sums.variances) ** 2 + _TINY
    )


class CorrectedVariances(NamedTuple):
    """Variances of unit-variance contrasts. `sandwich` is the part that has the direction of the meat."""

    variances: Array
    df: Array
    sandwich: Array
    concentration: Array | None = None


def correct_variances(
    sums: SandwichSums, dispersions: Array, kurtosis: float, max_df: float, event_counts: Array | float = math.inf
) -> CorrectedVariances:
    """Return the variances and degrees of freedom that make each 95% interval the widest of three.

    1. The leverage-corrected sandwich (HC2 or CR2) with Bell-McCaffrey degrees of freedom, for few rows or clusters.
    2. That sandwich shrunk toward the pooled variance, for residuals that are small by chance.
    3. The jackknife (HC3 or CR3) with degrees of freedom from the scores' excess kurtosis, for heavy tails.

    A saturated unit contributes its pooled variance to each.

    Parameters
    ----------
    sums : SandwichSums
    dispersions : array
        For each part of the scores.
    kurtosis : float
        Of the residuals.
    max_df : float
    event_counts : array or float
        The effective number of events behind each contrast. A Wald statistic that rests on k events has about the tail
        of Student's t with 2k + 2 degrees of freedom.
    """
    sandwich = sums.squares + dispersions @ sums.saturated
    pooled = dispersions @ sums.variances
    design_df = compute_design_df(sums, dispersions)
    model_df = np.minimum(max_df, 2 + 2 * event_counts)
    # The sum of the units' squared shares of the sandwich, less what the design and the few events explain.
    concentration = sums.fourths / np.maximum(sandwich**2, _TINY) - 2 / np.maximum(design_df, 1) - 1 / event_counts
    concentration = concentration.clip(0, 1)
    tail_df = np.maximum(1 / np.maximum(_TAIL_WEIGHT * concentration, _TINY), _MIN_TAIL_DF)
    bell_mccaffrey_df = np.clip(design_df, 1, model_df)
    df = np.minimum(bell_mccaffrey_df, tail_df)
    candidates = [
        (sandwich, bell_mccaffrey_df),
        (_shrink(sandwich, pooled, sandwich < pooled, design_df, kurtosis), model_df),
        (sandwich + sums.jackknife.clip(0), np.minimum(tail_df, max_df)),
    ]
    squared_margins = [variance * stdtrit(candidate_df, 0.975) ** 2 for variance, candidate_df in candidates]
    variances = np.maximum(np.max(squared_margins, axis=0) / stdtrit(df, 0.975) ** 2, sandwich)
    return CorrectedVariances(variances=variances, df=df, sandwich=sums.squares, concentration=concentration)


def rescale_meat(
    meat: Array, meat_variances: Array, sandwich: Array, variances: Array, unit: Array, output: Output
) -> Array:
    """Return the covariance that has the given `variances`, from a `meat` that has `meat_variances`.

    The meat is scaled to the `sandwich` variances. What `variances` add to those has the direction of `unit`, the
    covariance under constant dispersion, whose variances are 1.
    """
    denominators = np.where(meat_variances > MIN_VARIANCE_RATIO * variances, meat_variances, np.inf)
    meat_scale = np.minimum(variances, sandwich) / denominators
    unit_scale = np.maximum(variances - meat_scale * meat_variances, 0)
    if output == "cross":
        return meat * meat_scale + unit * unit_scale
    meat_scale = np.sqrt(meat_scale)
    unit_scale = np.sqrt(unit_scale)
    return meat * meat_scale * meat_scale[:, None] + unit * unit_scale * unit_scale[:, None]
