"""Hotelling's test, and its form for two groups with different covariances."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from dask_distinf.errors import DataError
from dask_distinf.means.hypothesis import Significance, TestResult
from dask_distinf.means.sample import Sample
from dask_distinf.numerics.tails import log_f_sf
from dask_distinf.summaries.blocks import Array
from dask_distinf.summaries.design import find_exclusions, get_reasons

_ADVICE = "Use method='auto', which then chooses a test for high dimensions."


@dataclass(frozen=True, kw_only=True)
class IndependentTerms:
    """The linearly independent terms at `indices`, scaled to a unit sum of squares within the groups."""

    indices: Array
    differences: Array
    scatters: Array  # One for each group.
    sizes: Array
    exclusions: dict[str, str]
    violated_indices: Array  # The terms that others determine, at a value that differs from the null.

    @classmethod
    def from_sample(cls, sample: Sample, candidates: Array) -> IndependentTerms:
        """Return those of the terms at `candidates` that vary within the groups and do not depend on the others."""
        moments = sample.moments
        indices = candidates[~sample.differences.constant_mask[candidates]]
        terms = [moments.terms[j] for j in indices]
        scatters = sample.take_scatters(indices)
        df = moments.n - len(moments.labels)
        exclusions = find_exclusions(
            terms, np.zeros(len(terms), dtype=bool), products=scatters.sum(axis=0), row_count=df + 1
        )
        if len(indices) - len(exclusions) > df:
            raise DataError(
                f"{moments.n:,} rows are too few to invert the covariance of {len(indices):,} features. {_ADVICE}"
            )
        scales = 1 / np.sqrt(moments.within_squares[indices])
        scaled = cls(
            indices=indices,
            differences=sample.differences.values[indices] * scales,
            scatters=scatters * scales * scales[:, None],
            sizes=moments.sizes,
            exclusions=get_reasons(exclusions),
            violated_indices=indices[:0],
        )
        if not exclusions:
            return scaled
        is_dependent = np.array([term.name in exclusions for term in terms])
        is_retained = ~is_dependent
        correlation = scaled.scatters.sum(axis=0)[is_retained]
        slopes = np.linalg.solve(correlation[:, is_retained], correlation[:, is_dependent]).T
        tolerances = sample.differences.tolerances[indices] * scales
        tolerances += 1e-5 * (np.abs(scaled.differences) + 1 / np.sqrt(moments.sizes.sum()))
        residuals = scaled.differences[is_dependent] - slopes @ scaled.differences[is_retained]
        is_violated = np.abs(residuals) > tolerances[is_dependent] + np.abs(slopes) @ tolerances[is_retained]
        return replace(scaled.select(is_retained), violated_indices=indices[is_dependent][is_violated])

    def select(self, mask: Array) -> IndependentTerms:
        scatters = self.scatters[:, mask][:, :, mask]
        return replace(self, indices=self.indices[mask], differences=self.differences[mask], scatters=scatters)

    def compute_hotelling(self) -> Significance:
        """Return T squared with the pooled covariance."""
        df = self.sizes.sum() - len(self.sizes)
        covariance = self.scatters.sum(axis=0, keepdims=True) * (1 / self.sizes).sum() / df
        return self._compute_t_squared(covariance, np.array([df]))

    def compute_welch(self, variance_increments: Array | None = None) -> Significance:
        """Return T squared with each group's own covariance, after Krishnamoorthy and Yu."""
        covariances = self.scatters / (self.sizes * (self.sizes - 1))[:, None, None]
        if variance_increments is not None:
            covariances[self.sizes.argmin()] += np.diag(variance_increments)
        return self._compute_t_squared(covariances, self.sizes - 1)

    def _compute_t_squared(self, covariances: Array, dfs: Array) -> Significance:
        """Test differences whose covariance is the sum of `covariances`, which have `dfs` degrees of freedom."""
        if not (p := len(self.differences)):
            return Significance(0.0, 0.0)
        factor, has_failed = lapack.dpotrf(covariances.sum(axis=0))
        statistic = float(self.differences @ lapack.dpotrs(factor, self.differences)[0])
        df = float(dfs[0])
        if len(covariances) == 2:
            fraction = lapack.dpotrs(factor, covariances[0])[0]
            trace = fraction.trace()
            square_trace = np.sum(fraction * fraction.T)
            first_part = (square_trace + trace**2) / dfs[0]
            second_part = (p - 2 * trace + square_trace + (p - trace) ** 2) / dfs[1]
            df = (p + p * p) / (first_part + second_part)
        if has_failed or df <= p - 1:
            raise DataError(
                f"A group of {self.sizes.min():,.0f} rows is too small for its own covariance of {p:,} features. "
                f"{_ADVICE}"
            )
        return Significance(statistic, compute_hotelling_log_pvalue(statistic, p, df), df=(p, float(df - p + 1)))


def compute_hotelling_log_pvalue(statistic: float, p: int, df: float) -> float:
    """Return the log p-value of T squared on `p` features, whose covariance has `df` degrees of freedom."""
    return log_f_sf(statistic * (df - p + 1) / (df * p), p, df - p + 1)


def run_classical_test(method: str, sample: Sample) -> TestResult:
    """Run "hotelling" or "welch", without corrections."""
    differences = sample.differences
    tested = differences.select_terms()
    terms = IndependentTerms.from_sample(sample, tested.indices)
    violated = np.append(differences.violated_constants, terms.violated_indices)
    if rejection := differences.reject_with_certainty(method, violated):
        return rejection
    significance = terms.compute_hotelling() if method == "hotelling" else terms.compute_welch()
    return TestResult(method, significance, sample.moments, tested.exclusions | terms.exclusions)
