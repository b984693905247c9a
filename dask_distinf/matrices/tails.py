"""The check that the noise around a block has Gaussian tails. The largest cells of heavier tails mimic a block."""

from collections.abc import Sequence

import numpy as np

from dask_distinf.engine.dataset import Dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.errors import DataError, format_names
from dask_distinf.matrices.searches import Submatrix
from dask_distinf.matrices.top_rows import Cells, get_local_indices
from dask_distinf.summaries.blocks import Array, RowBlocks
from dask_distinf.summaries.column_pass import add_powers
from dask_distinf.summaries.table import Table
from dask_distinf.summaries.terms import get_term_names

_MIN_VARIANCE = 1e-24  # A column may be constant outside the block.


def require_gaussian_tails(
    dataset: Dataset, columns: Sequence[str], cells: Cells, block: Submatrix, row_count: int
) -> None:
    """Raise a `DataError` if a column of `block`, or their average, is heavy-tailed in the other rows. One round."""
    other_count = row_count - len(block.rows)
    unit = cells.unit[block.columns]
    other_cells = Cells(
        terms=tuple(cells.terms[j] for j in block.columns),
        required_columns=cells.required_columns,
        center=cells.center[block.columns] - block.values[:, block.columns].sum(axis=0) / other_count / unit,
        unit=unit,
    )
    power_sums = dataset.run(Reduction(columns, _sum_powers, broadcast=(other_cells, block.rows)))
    _, second, third, fourth = power_sums / other_count
    has_variation = second > _MIN_VARIANCE
    if not has_variation.any():
        return
    skewness = third[has_variation] / second[has_variation] ** 1.5
    excess_kurtosis = fourth[has_variation] / second[has_variation] ** 2 - 3
    is_heavy = _exceeds_gaussian_bounds(skewness, excess_kurtosis, other_count)
    if is_heavy.any() or _exceeds_gaussian_bounds(skewness.mean(), excess_kurtosis.mean(), other_count * len(skewness)):
        names = np.array(get_term_names(other_cells.terms))[has_variation]
        raise DataError(
            f"Outside the block, the tails of {format_names((names[is_heavy] if is_heavy.any() else names).tolist())} "
            "are heavier than Gaussian, so their largest cells would be mistaken for a raised block. Transform such "
            "columns, by a logarithm or to normal scores. If the block has more rows than shape says, increase shape."
        )


def _sum_powers(table: Table, cells: Cells, excluded_ids: Array) -> Array:
    power_sums = np.zeros((4, len(cells.terms)))
    excluded_indices = get_local_indices(table, excluded_ids)
    for block in RowBlocks(table, cells.terms, cells.required_columns, cells.center):
        values = np.multiply(block.dense, cells.unit[:, None], out=block.dense)
        values[:, np.isin(block.indices, excluded_indices)] = 0
        add_powers(values, np.zeros(len(values)), power_sums)
    return power_sums


def _exceeds_gaussian_bounds(skewness: Array, excess_kurtosis: Array, row_count: int) -> Array:
    """Return where a bound is exceeded that Gaussian samples of `row_count` exceed about once in 100,000 times."""
    max_skewness = (6 / row_count) ** 0.5 * (4.7 + 12 / row_count**0.5)
    max_kurtosis = (24 / row_count) ** 0.5 * (4.7 + 70 / row_count**0.5)
    return (skewness > max_skewness) | (excess_kurtosis > max_kurtosis)
