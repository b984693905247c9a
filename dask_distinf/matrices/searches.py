"""Searches for a raised block, each with the range of its sum over which the search would end as it did.

Inference moves the block's sum and holds fixed whatever is independent of it. That raises the block's rows by t times
`covariances`, each column's covariance with the sum of the block's columns. Where columns were centered, all rows fall
by the fraction `centering` of that. Each comparison that a search made is then a condition slack + slope * t >= 0.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np

from dask_distinf.errors import DataError, LimitError
from dask_distinf.matrices.top_rows import RemoteMatrix
from dask_distinf.summaries.blocks import Array

Method = Literal["greedy", "scan", "sum"]
Conditions = Iterator[tuple[Array, Array]]  # Slacks, and their slopes.

MAX_NUMBERS = 2 * 10**7  # In one partition's message.
MAX_SCAN_SETS = 100_000
MAX_SCAN_WORK = 5 * 10**9
_MAX_STEPS = 50
_TIE_TOLERANCE = 1e-9


def check_limits(method: Method, shape: tuple[int, int], starts: int, n: int, p: int) -> None:
    """Refuse a search that is too large in `n` rows of `p` columns, and so in more rows too."""
    height, width = shape
    if min(2 * height + 1, n) * starts * p > MAX_NUMBERS:
        raise LimitError(f"The search would send over {MAX_NUMBERS:,} numbers. Use fewer rows in shape, or starts.")
    sets = math.comb(p, width) if method == "scan" else 0
    if sets > MAX_SCAN_SETS or sets * n * width > MAX_SCAN_WORK or 4 * height * sets > MAX_NUMBERS:
        raise LimitError(
            f"A scan for {width:,} of {p:,} columns is too large. Use method='greedy'. The limits are "
            f"{MAX_SCAN_SETS:,} sets of columns, {MAX_SCAN_WORK:,} additions and {MAX_NUMBERS:,} numbers."
        )


class Submatrix(NamedTuple):
    """Sorted row ids and column indices, and all cells of those rows."""

    rows: Array
    columns: Array
    values: Array

    @property
    def total(self) -> float:
        return float(self.values[:, self.columns].sum())


class SearchResult(NamedTuple):
    """A block, the standard deviation of its sum, and by how many of those the sum can move with the same result."""

    block: Submatrix
    std: float
    limits: tuple[float, float]


class _Step(NamedTuple):
    """The best rows over the columns `given`, and then the best columns by `column_sums`."""

    given: Array
    ids: Array
    sums: Array
    column_sums: Array
    block: Submatrix
    sums_block_rows: bool  # Whether the column sums are over the block's rows, and not over all.


@dataclass(frozen=True)
class _Line:
    """How the cells move with the sum of the `best` block."""

    best: Submatrix
    covariances: Array
    centering: float

    @property
    def variance(self) -> float:
        """The variance of the block's sum, which is also the slope of that sum in t."""
        return self._compute_growth(self.best)

    def compute_overlap(self, shared_rows: Array | int) -> Array | float:
        """Return the slope of a column's sum over a block's rows, in units of its entry of `covariances`."""
        return shared_rows - self.centering * len(self.best.rows)

    def _compute_growth(self, block: Submatrix) -> float:
        return float(
            self.compute_overlap(int(np.isin(block.rows, self.best.rows).sum())) * self.covariances[block.columns].sum()
        )

    def compare_with(self, competitor: Submatrix) -> Conditions:
        yield (
            np.array([self.best.total - competitor.total]),
            np.array([self.variance - self._compute_growth(competitor)]),
        )

    def repeat_step(self, step: _Step) -> Conditions:
        """Yield the conditions under which a step picks the same rows and the same columns."""
        best = self.best
        others = ~np.isin(step.ids, self.best.rows)
        ids = np.concatenate([step.ids[others], best.rows])
        sums = np.concatenate([step.sums[others], best.values[:, step.given].sum(axis=1)])
        chosen = np.isin(ids, step.block.rows)
        raised = np.arange(len(ids)) >= others.sum()
        rate = self.covariances[step.given].sum()
        for side, slope in [(raised, rate), (~raised, -rate)]:
            if (chosen & side).any() and (~chosen & ~side).any():
                yield np.array([sums[chosen & side].min() - sums[~chosen & ~side].max()]), np.array([slope])
        rates = self.covariances * (
            self.compute_overlap(int(np.isin(step.block.rows, best.rows).sum()))
            if step.sums_block_rows
            else len(best.rows)
        )
        rest = np.delete(np.arange(len(rates)), step.block.columns)
        for j in step.block.columns:
            yield step.column_sums[j] - step.column_sums[rest], rates[j] - rates[rest]

    def solve_conditions(self, *conditions: Conditions) -> SearchResult:
        if self.variance < _TIE_TOLERANCE:
            raise DataError("The block's columns add up to a constant, so its sum cannot vary. Leave one of them out.")
        std = math.sqrt(self.variance)
        low = -math.inf
        high = math.inf
        for slacks, slopes in (pair for group in conditions for pair in group):
            moving = np.abs(slopes) > _TIE_TOLERANCE
            ends = -std * slacks[moving] / slopes[moving]
            rising = slopes[moving] > 0
            # A tie above would leave no upper tail, and a p-value of zero. To drop that limit errs on the safe side.
            low = ends[rising].max(initial=low)
            high = ends[~rising & (ends > _TIE_TOLERANCE)].min(initial=high)
        return SearchResult(self.best, std, (low if low < -_TIE_TOLERANCE else 0.0, high))


@dataclass(frozen=True)
class Search:
    """For a block of `height` x `width`. `centering` is height / n if the columns were centered, and else zero.

    `multiply_covariance` multiplies a vector by the covariance matrix of a row's cells.
    """

    matrix: RemoteMatrix
    height: int
    width: int
    centering: float
    multiply_covariance: Callable[[Array], Array]

    @property
    def _all_columns(self) -> Array:
        return np.arange(len(self.matrix.cells.terms))

    def run_greedy(self, starts: int, seed: int, max_steps: int = _MAX_STEPS) -> SearchResult:
        """Alternate between the best rows and the best columns. The first start is all columns; others are random."""
        first_steps = self._run_steps(self._all_columns[None])
        rng = np.random.default_rng(seed)
        if starts > 1:
            first_steps += self._run_steps(
                np.sort([rng.permutation(self._all_columns)[: self.width] for _ in range(starts - 1)])
            )
        paths = [[step] for step in first_steps]
        for _ in range(max_steps - 1):
            moving = [path for path in paths if not np.array_equal(path[-1].given, path[-1].block.columns)]
            if not moving:
                break
            steps = self._run_steps(np.array([path[-1].block.columns for path in moving]))
            for path, step in zip(moving, steps, strict=True):
                path.append(step)
        ends = [path[-1].block for path in paths]
        line = self._make_line(max(ends, key=lambda block: block.total))
        return line.solve_conditions(
            *(line.repeat_step(step) for path in paths for step in path), *map(line.compare_with, ends)
        )

    def run_sum(self, column_sums: Array) -> SearchResult:
        """Take the rows and columns with the highest sums. Centered columns sum to zero, so the rows rank them."""
        (step,) = self._run_steps(self._all_columns[None], None if self.centering else column_sums)
        line = self._make_line(step.block)
        return line.solve_conditions(line.repeat_step(step))

    def run_scan(self) -> SearchResult:
        """Find the best block. Given its columns the best rows are known, so only sets of columns are listed."""
        sets = np.array(list(combinations(self._all_columns.tolist(), self.width)))
        k = self.height
        top_rows = self.matrix.find_top_rows(sets, 2 * k, with_values=False)
        columns = sets[top_rows.sums[:, :k].sum(axis=1).argmax()]
        chosen = self.matrix.find_top_rows(columns[None], k, with_values=True)
        best = Submatrix(np.sort(chosen.ids[0]), columns, chosen.values[0, chosen.ids[0].argsort()])
        # For each set and each m, the best competitor has the best m of the chosen rows and the best k - m others.
        inside = -np.sort(-sum(best.values.T[column] for column in sets.T), axis=1)
        outside = -np.sort(np.where(np.isin(top_rows.ids, best.rows), np.inf, -top_rows.sums), axis=1)[:, :k]
        outside = np.pad(outside, [(0, 0), (0, k - outside.shape[1])], constant_values=-np.inf)
        running = [np.pad(sums.cumsum(axis=1), [(0, 0), (1, 0)]) for sums in (inside, outside)]
        competitors = running[0] + running[1][:, ::-1]
        line = self._make_line(best)
        slopes = line.variance - np.outer(line.covariances[sets].sum(axis=1), line.compute_overlap(np.arange(k + 1)))
        is_possible = np.isfinite(competitors)
        return line.solve_conditions(iter([(best.total - competitors[is_possible], slopes[is_possible])]))

    def _make_line(self, best: Submatrix) -> _Line:
        return _Line(best, self.multiply_covariance(1.0 * np.isin(self._all_columns, best.columns)), self.centering)

    def _run_steps(self, sets: Array, column_sums: Array | None = None) -> list[_Step]:
        row_count = 2 * self.height + 1  # Enough to hold the best unchosen row that is not in the final block either.
        top_rows = self.matrix.find_top_rows(sets, row_count, with_values=True)
        steps = []
        for given, ids, sums, values in zip(sets, top_rows.ids, top_rows.sums, top_rows.values, strict=True):
            rows = ids[: self.height].argsort()
            ranked = values[rows].sum(axis=0) if column_sums is None else column_sums
            columns = np.sort(np.argsort(-ranked, kind="stable")[: self.width])
            steps.append(
                _Step(given, ids, sums, ranked, Submatrix(ids[rows], columns, values[rows]), column_sums is None)
            )
        return steps
