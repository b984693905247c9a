"""Anytime-valid t tests and intervals (Lindon, Ham, Tingley and Bojinov, 2022), which hold at all sample sizes at once.

The likelihood ratio, averaged over a normal prior on the effect, is a martingale under the null. By Ville's inequality
it ever exceeds 1 / alpha with probability at most alpha, so its inverse is a p-value at any stopping time.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# A 95% interval is shortest, relative to the standard error, where rows outweigh the prior by this factor.
_OPTIMAL_INFORMATION_RATIO = 8.2
_MAX_DF = 1e10


@dataclass(frozen=True)
class ConfidenceSequence:
    """The test at `row_count` rows of a sequence that is tuned for `planned_row_count`."""

    row_count: float
    planned_row_count: float

    @property
    def _prior_fraction(self) -> float:
        return 1 / (1 + _OPTIMAL_INFORMATION_RATIO * self.row_count / self.planned_row_count)

    def compute_log_p_values(self, statistic: NDArray[np.float64], df: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the two-sided log p-value of each t `statistic` on `df` degrees of freedom."""
        df = np.minimum(df, _MAX_DF)
        ratio = statistic**2 / df
        log_evidence = (df + 1) / 2 * (np.log1p(ratio) - np.log1p(self._prior_fraction * ratio))
        return np.minimum(-log_evidence - np.log(self._prior_fraction) / 2, 0)

    def compute_critical_values(self, df: NDArray[np.float64], confidence_level: float) -> NDArray[np.float64]:
        """Return the statistic whose p-value is `1 - confidence_level`, or infinity if `df` allows none that small."""
        df = np.minimum(df, _MAX_DF)
        exponent = np.log((1 - confidence_level) ** 2 * self._prior_fraction) / (df + 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            squares = -df * np.expm1(exponent) / np.maximum(np.exp(exponent) - self._prior_fraction, 0)
        return np.where(df > 0, np.sqrt(squares), np.inf)
