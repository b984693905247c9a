"""Divide and conquer for any estimator: fit each partition separately, and average the estimates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import pandas as pd

from dask_distinf.base.result import Result
from dask_distinf.base.validation import Probability, reject_conflicts, validate_arguments
from dask_distinf.engine.communication import Communication
from dask_distinf.engine.inputs import to_dataset
from dask_distinf.engine.layout import LayoutCheck
from dask_distinf.errors import format_names
from dask_distinf.models.averaging import BIAS_ASSUMPTION, average_local_fits
from dask_distinf.models.local_fits import LocalFit
from dask_distinf.models.subsampling import CUBE_ROOT, SQUARE_ROOT, Subsampling
from dask_distinf.models.table import build_coefficient_table
from dask_distinf.regression.local_estimators import LocalEstimator, make_local_estimator, reorder_values
from dask_distinf.regression.tables import make_effects_plot
from dask_distinf.reporting.formatting import format_number
from dask_distinf.reporting.section import Section
from dask_distinf.storage.saved import Floats, Matrix, saved_keys
from dask_distinf.summaries.row_counts import NanPolicy, RowCounts
from dask_distinf.summaries.table import Table

Rate = Literal["square_root", "cube_root"]


@saved_keys(
    "names",
    "estimates",
    "std_errors",
    "biases",
    "local_estimates",
    "machine_weights",
    "rate",
    "confidence_level",
    "tally",
    "communication",
)
@dataclass(frozen=True, eq=False, repr=False)
class AveragedEstimate(Result):
    """The result of `divide_and_conquer`.

    Attributes
    ----------
    names : tuple of str
        The names of the parameters.
    estimates : array
        The weighted mean of the local estimates of each parameter.
    std_errors : array
        They include `biases`.
    biases : array
        The estimated bias of each of `estimates`.
    local_estimates : array
        A row for each non-empty partition.
    machine_weights : array
        The weight of each row of `local_estimates`.
    rate : {"square_root", "cube_root"}
        The convergence rate that set the weights.
    confidence_level : float
        The coverage of the intervals.
    tally : RowCounts
        The rows used and omitted.
    communication : Communication
        The rounds and bytes of the fit.
    """

    names: tuple[str, ...]
    estimates: Floats
    std_errors: Floats
    biases: Floats
    local_estimates: Matrix
    machine_weights: Floats
    rate: Rate
    confidence_level: float
    tally: RowCounts
    communication: Communication

    def __repr__(self) -> str:
        return f"<AveragedEstimate of {format_names(self.names)} from {len(self.machine_weights):,} partitions>"

    def summary(self) -> pd.DataFrame:
        """Return a row for each parameter, with Student's t on one degree of freedom less than the partition count."""
        index = pd.Index(self.names, name="parameter")
        df = len(self.machine_weights) - 1
        table = build_coefficient_table(index, self.estimates, self.std_errors, df, self.confidence_level)
        return table.assign(bias=self.biases)

    def describe(self) -> Section:
        """Return the result as the report shows it."""
        table = self.summary()
        findings = [
            f"{name!r} is {format_number(row.estimate)} ({100 * self.confidence_level:g}% interval "
            f"{format_number(row.ci_lower)} to {format_number(row.ci_upper)})."
            for name, row in table.head(5).iterrows()
        ]
        weight = "its row count to the power 2/3" if self.rate == "cube_root" else "its row count"
        return Section(
            title="Divide and conquer",
            findings=findings,
            assumptions=[
                f"Each of the {len(self.machine_weights):,} partitions is weighted by {weight}.",
                BIAS_ASSUMPTION,
            ],
            table=table,
            tally=self.tally,
            communication=self.communication,
            plot=make_effects_plot("Average of the local estimates", self.confidence_level),
        )

    def _validate_loaded(self) -> None:
        if self.local_estimates.shape != (len(self.machine_weights), len(self.names)):
            raise ValueError("the shape of local_estimates does not match machine_weights and names")
        super()._validate_loaded()


@validate_arguments
def divide_and_conquer(
    X: Any,
    estimator: Literal["median", "maximum_score"] | Callable[..., Any],
    *,
    target: str | None = None,
    rate: Rate | None = None,
    machine: str | None = None,
    confidence_level: Probability = 0.95,
    check_layout: bool = True,
    nan_policy: NanPolicy = "omit",
) -> AveragedEstimate:
    """Run an estimator on each partition and average the estimates, with intervals from their variation.

    It takes one round, and needs randomly partitioned rows. The estimator may also be run on two halves of a
    partition to estimate its bias, which widens the intervals.

    Parameters
    ----------
    X : DataFrame or array
        On Dask or in memory.
    estimator : callable or {"median", "maximum_score"}
        A callable receives one partition's complete rows as a pandas frame (or as a matrix, if `X` is an array), and
        returns a number, a vector, a dict or a Series. With `target`, it receives the other columns and the target.
        "median" is each column's median. "maximum_score" is Manski's estimator: with two features and a 0/1 target,
        the b for which the sign of ``first + b * second`` is most often correct.
    target : str, optional
        The name of the target column.
    rate : {"square_root", "cube_root"}, optional
        The estimator's convergence rate. A partition of n rows is weighted by n, or by n^(2/3) (Shi, Lu and Song).
        The default is "cube_root" for "maximum_score", and otherwise "square_root".
    machine : str, optional
        A column whose values define the partitions.
    confidence_level : float
        The coverage of the intervals.
    check_layout : bool
        Whether to refuse rows that are not randomly partitioned.
    nan_policy : {"omit", "raise"}
        Whether rows with a missing value are omitted, with a warning, or refused.

    Returns
    -------
    AveragedEstimate

    Examples
    --------
    >>> import pandas as pd
    >>> sites = pd.DataFrame({"site": list("aabbcc"), "x": [1.0, 3.0, 2.0, 6.0, 1.0, 5.0]})
    >>> divide_and_conquer(sites, lambda rows: rows["x"].median(), machine="site").estimates
    array([3.])
    """
    reject_conflicts(
        {
            "estimator='median' takes no target. Remove target=.": estimator == "median" and target is not None,
            "estimator='maximum_score' needs a target of zeros and ones.": estimator == "maximum_score" and not target,
        }
    )
    dataset = to_dataset(X)[0].regroup(machine)
    features = dataset.get_features(target)
    rate = rate or ("cube_root" if estimator == "maximum_score" else "square_root")
    subsampling = Subsampling(
        partition_count=dataset.partition_count, rate=CUBE_ROOT if rate == "cube_root" else SQUARE_ROOT
    )
    local_estimator = make_local_estimator(estimator, features, target, as_frame=dataset.schema.has_column_names)
    columns = [*features, target] if target else features
    average = average_local_fits(
        dataset,
        partial(_fit_partition, estimator=local_estimator, subsampling=subsampling),
        LayoutCheck("divide_and_conquer", columns, "a global estimator such as GLM", enabled=check_layout),
        nan_policy=nan_policy,
        rate=subsampling.rate,
        align=_align_by_name,
        needs_replicates=True,
    )
    return AveragedEstimate(
        names=average.fits[0].details,
        estimates=average.estimate,
        std_errors=average.compute_std_errors(),
        biases=average.estimate_bias(),
        local_estimates=average.local_estimates,
        machine_weights=average.partition_weights,
        rate=rate,
        confidence_level=confidence_level,
        tally=average.tally,
        communication=dataset.communication,
    )


def _fit_partition(table: Table, estimator: LocalEstimator, subsampling: Subsampling) -> LocalFit:
    """Return the local fit, whose `details` are the names of the parameters."""
    names, estimate = estimator(table)
    bias = subsampling.estimate_relevant_bias(
        table, lambda subsample: reorder_values(*estimator(subsample), expected_names=names), estimate
    )
    return LocalFit(row_count=len(table), estimate=estimate, bias=bias, details=names)


def _align_by_name(fits: list[LocalFit], summary: None) -> list[LocalFit]:
    names = fits[0].details
    return [
        replace(
            fit,
            estimate=reorder_values(fit.details, fit.estimate, expected_names=names),
            bias=None if fit.bias is None else reorder_values(fit.details, fit.bias, expected_names=names),
            details=names,
        )
        for fit in fits
    ]
