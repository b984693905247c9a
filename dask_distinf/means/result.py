"""`MeanTestResult`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dask_distinf.base.result import Result
from dask_distinf.engine.communication import Communication
from dask_distinf.errors import format_names
from dask_distinf.means.hypothesis import ErrorVariances, MeanDifferences, MeanHypothesis, TestResult
from dask_distinf.means.table import COLUMNS, build_feature_table, run_feature_tests
from dask_distinf.reporting.formatting import format_number
from dask_distinf.reporting.section import IntervalPlot, Section
from dask_distinf.storage.saved import Floats, saved_keys
from dask_distinf.summaries.column_moments import ColumnMoments
from dask_distinf.summaries.row_counts import RowCounts
from dask_distinf.summaries.terms import Label, get_term_names

_METHOD_DESCRIPTIONS = {
    "hotelling": "Hotelling's T squared, which is exact for Gaussian rows; two groups must have equal covariances",
    "welch": "Hotelling's T squared with each group's own covariance matrix",
    "max_sum": "a combination of the features' own tests, by their largest z-score and their sum of squares",
    "permutation": "a permutation test that reassigns whole clusters to the groups",
    "bracketed": "Hotelling's T squared, from rounds of O(p) numbers; two groups must have equal covariances",
    "bai_saranadasa": "Bai and Saranadasa's, which depends on the columns' units; groups must have equal covariances",
    "srivastava_du": "Srivastava and Du's, on standardized columns; two groups must have equal covariances",
    "chen_qin": "Chen and Qin's, which depends on the columns' units",
    "diagonal": "a sum of squares of standardized columns, with each group's own covariance matrix",
    "spatial_sign": "Wang, Peng and Li's on the rows' directions from mu0, which tests their spatial median",
    "buckets": "a sum of products of standardized bucket means, which is valid on any layout",
    "traces": "a sum of squares whose variance is bounded within partitions; it is conservative on sorted rows",
    "dc_hotelling": "Du and Zhao's sum of each partition's T squared, which needs Gaussian rows in random partitions",
    "dc_spatial_sign": "Du and Zhao's sum of each partition's sign test, which needs random partitions",
    "clustered": "a Wald test with the cluster-robust covariance",
    "scalar": "a t test along a direction that some rows of the largest partition chose",
    "signs": "a t test on some rows, along a direction that the signs of the other rows' random projections chose",
    "sums": "a sum of squares of each partition's quantized means, whose variance is bounded within partitions",
}
_MAX_DESCRIBED_FEATURES = 5


@saved_keys(
    "statistic",
    "pvalue",
    "log_pvalue",
    "method",
    "df",
    "notes",
    "by",
    "groups",
    "confidence_level",
    "significance",
    "set_aside",
    "tally",
    "communication",
    "mu0",
    "min_pvalue",
    "table_columns",
    moments="margins",
    errors="noise",
)
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MeanTestResult(Result):
    """The result of `mean_test`.

    Attributes
    ----------
    statistic, pvalue, log_pvalue : float
        The test of all means together. The log stays finite where the p-value underflows.
    min_pvalue : float
        The least p-value that the test could have given with these numbers of rows and clusters, or 0 if it has no
        such limit. A threshold at or below it can never be reached.
    method : str
        The test that ran; never "auto".
    df : tuple of float
        The degrees of freedom of the null distribution: two for F, one for chi-squared or t, and otherwise none.
    notes : tuple of str
        Why the method was chosen, what it corrected for, and where its p-values may be unreliable.
    by : str or None
        The group column.
    groups : tuple
        The two values of `by`. Differences are the second group's mean less the first's.
    confidence_level, significance : float
        The options of `mean_test`.
    set_aside : dict
        By name, the reason why a feature adds nothing to the test.
    tally : RowCounts
        The rows that were used and left out.
    communication : Communication
        The rounds and bytes.
    mu0 : ndarray or None
        The null value of each row of `summary()`.
    moments, errors, table_columns
        What `summary()` is computed from: the groups' moments, the variances and degrees of freedom if rows are
        dependent, and the table itself if those do not determine it.
    """

    statistic: float
    pvalue: float
    log_pvalue: float
    method: str
    df: tuple[float, ...]
    notes: tuple[str, ...]
    by: str | None
    groups: tuple[Label, ...]
    confidence_level: float
    significance: float
    set_aside: dict[str, str]
    tally: RowCounts
    communication: Communication
    moments: ColumnMoments | None
    mu0: Floats | None
    errors: tuple[Floats, Floats] | None = None
    min_pvalue: float = 0.0
    table_columns: dict[str, Floats] | None = None

    @classmethod
    def from_test(
        cls, test: TestResult, hypothesis: MeanHypothesis, significance: float, communication: Communication
    ) -> MeanTestResult:
        """Return the public form of a test procedure's result.

        Parameters
        ----------
        test : TestResult
        hypothesis : MeanHypothesis
        significance : float
        communication : Communication
        """
        moments = test.moments
        labels: Any = test.groups if moments is None else moments.labels
        table = test.table
        return cls(
            statistic=float(test.significance.statistic),
            pvalue=test.pvalue,
            log_pvalue=float(test.significance.log_pvalue),
            min_pvalue=float(test.min_pvalue),
            method=test.method,
            df=tuple(map(float, test.significance.df)),
            notes=test.notes,
            by=hypothesis.by,
            groups=() if hypothesis.by is None else labels,
            confidence_level=hypothesis.confidence_level,
            significance=significance,
            set_aside=test.exclusions,
            tally=test.tally if moments is None else moments.tally,
            communication=communication,
            moments=moments,
            mu0=None if moments is None else hypothesis.get_null_means(moments.terms),
            errors=None if test.errors is None else (test.errors.variances, test.errors.df),
            table_columns=None if table is None else dict(zip(table.columns, table.to_numpy().T, strict=True)),
        )

    def __repr__(self) -> str:
        return f"MeanTestResult(statistic={self.statistic:.6g}, pvalue={self.pvalue:.4g}, method={self.method!r})"

    def _validate_loaded(self) -> None:
        if self.moments is not None:
            self.moments.validate_shapes()
        super()._validate_loaded()

    def summary(self) -> pd.DataFrame:
        """Return a row for each feature, and for every level of a text column.

        `estimate` is the mean, or the difference of means. `p_value` is that feature's own test, and `p_adjusted`
        controls the family-wise error rate. The table is empty for a protocol that sends nothing about each feature.
        """
        if self.moments is None or self.mu0 is None:
            return pd.DataFrame(columns=pd.Index(COLUMNS), index=pd.Index([], dtype=str, name="feature"), dtype=float)
        if self.table_columns is not None:
            return pd.DataFrame(self.table_columns, index=pd.Index(get_term_names(self.moments.terms), name="feature"))
        differences = MeanDifferences.from_moments(self.moments, self.mu0)
        errors = None if self.errors is None else ErrorVariances(*self.errors)
        tests = run_feature_tests(differences, errors, is_pooled=self.method in ("hotelling", "bracketed"))
        return build_feature_table(differences, tests, self.confidence_level)

    def describe(self) -> Section:
        """Return the result as the report shows it."""
        table = self.summary()
        assumptions = [f"The test is {_METHOD_DESCRIPTIONS[self.method]}.", *self.notes]
        if self.errors is None:
            assumptions.append("Rows are independent. If they share a customer or a day, p-values are too small.")
        plot = None
        if self.moments is not None:
            stds = np.sqrt(self.moments.within_squares / self.moments.sizes.sum())
            plot = IntervalPlot(
                axis=f"{'mean' if self.by is None else 'difference'}, in standard deviations",
                intervals={f"{self.confidence_level:.0%} interval": ("ci_lower", "ci_upper")},
                scale=(1 / np.where(stds > 0, stds, 1)).tolist(),
            )
        return Section(
            title="A test of means" if self.by is None else f"A comparison of means by {self.by}",
            findings=[self._describe_test(), *self._describe_features(table)],
            assumptions=assumptions,
            table=table,
            tally=self.tally,
            communication=self.communication,
            plot=plot,
            set_aside=self.set_aside,
        )

    def _describe_test(self) -> str:
        claim = "the means differ from mu0"
        if self.by is not None:
            qualifier = " by other than mu0" if self.mu0 is not None and self.mu0.any() else ""
            first, second = self.groups
            claim = f"the means differ{qualifier} between the rows where {self.by!r} is {first!r} and {second!r}"
        evidence = "There is evidence" if self.pvalue < self.significance else "There is no clear evidence"
        return f"{evidence} that {claim} (p {_format_pvalue(self.pvalue)})."

    def _describe_features(self, table: pd.DataFrame) -> list[str]:
        if not len(table):
            return ["The protocol sends too little to identify the columns that differ."]
        significant = table[table["p_adjusted"] < self.significance].sort_values(["p_adjusted", "log_p_value"])
        if not len(significant):
            return ["No single feature is significant after adjusting for their number."]
        findings = [
            f"{len(significant):,} of {len(table):,} features differ after adjusting for their number: "
            f"{format_names(significant.index)}."
        ]
        for name, row in significant.head(_MAX_DESCRIBED_FEATURES).iterrows():
            if self.by is None:
                change = f"has mean {format_number(row['estimate'])}, not {format_number(row.get('mu0', 0))}"
            else:
                first, second = (format_number(row[f"mean_{label}"]) for label in self.groups)
                change = f"goes from a mean of {first} to {second}"
            findings.append(f"{name!r} {change} (adjusted p {_format_pvalue(row['p_adjusted'])}).")
        return findings


def _format_pvalue(pvalue: float) -> str:
    return "< 1e-300" if pvalue < 1e-300 else f"= {pvalue:.2g}"
