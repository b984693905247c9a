"""Blocks and their cross-products equal the same products of a dense matrix, for every shape that has its own loop."""

import numpy as np
import pandas as pd
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dask_distinf.summaries.blocks import CrossProducts, RowBlocks
from dask_distinf.summaries.table import Table

SHAPES = st.fixed_dictionaries(
    {
        "row_count": st.sampled_from([1, 40, 700, 9000]),
        "width": st.sampled_from([0, 1, 2, 5, 13, 14]),
        "level_counts": st.lists(st.sampled_from([1, 2, 3, 8, 20]), max_size=4),
        "missing_fraction": st.sampled_from([0, 0.02]),
        "seed": st.integers(0, 100),
    }
)


def make_blocks(row_count, width, level_counts, missing_fraction, seed):
    """Return blocks of some shuffled and centered terms, their dense matrix, and the indices of its complete rows."""
    rng = np.random.default_rng(seed)
    columns = {f"x{index}": rng.normal(size=row_count) for index in range(width)}
    columns |= {
        f"c{index}": rng.integers(count, size=row_count).astype(str) for index, count in enumerate(level_counts)
    }
    frame = pd.DataFrame(columns, index=range(row_count))
    frame = frame.mask(rng.random(frame.shape) < missing_fraction)
    table = Table.from_data(frame)
    all_terms = table.get_terms(frame)
    terms = [all_terms[index] for index in rng.permutation(len(all_terms)) if rng.random() < 0.8]
    center = rng.normal(size=len(terms))
    values = [frame[term.column] if term.level is None else frame[term.column] == term.level for term in terms]
    matrix = np.array(values, dtype=float).reshape(len(terms), row_count).T - center
    return RowBlocks(table, terms, frame.columns, center), matrix, np.flatnonzero(frame.notna().all(axis=1))


@given(SHAPES)
def test_block_products_match_dense_matrix(shape):
    rows, matrix, complete_indices = make_blocks(**shape)
    rng = np.random.default_rng(0)
    slopes = rng.normal(size=(matrix.shape[1], 3)) * (rng.random((matrix.shape[1], 1)) < 0.5)
    indices = []
    for block in rows:
        expected = matrix[block.indices]
        values = rng.normal(size=(len(block), 2))
        assert_allclose(block.to_matrix(), expected)
        assert_allclose(block.dot(slopes), expected @ slopes, atol=1e-12)
        assert_allclose(block.dot(slopes[:, 0]), expected @ slopes[:, 0], atol=1e-12)
        assert_allclose(block.tdot(values), expected.T @ values, atol=1e-9)
        assert_allclose(block.tdot(values[:, 0]), expected.T @ values[:, 0], atol=1e-9)
        indices += block.indices.tolist()
    assert_array_equal(indices, complete_indices)


@given(SHAPES, st.sampled_from([1, 2, 30]))
def test_cross_products_match_dense_matrix(shape, cell_count):
    rows, matrix, complete_indices = make_blocks(**shape)
    rng = np.random.default_rng(0)
    weights = rng.integers(3, size=len(matrix)) / 2
    cells = np.sort(rng.integers(cell_count, size=len(matrix), dtype=np.int32))
    products = CrossProducts(rows, cell_count)
    for block in rows:
        products.add(block, weights[block.indices], cells[block.indices] if cell_count > 1 else None)
        products.compute_totals()  # It must not change the sums.
    for cell, (total_weight, mean, scatter) in enumerate(zip(*products.compute_totals(), strict=True)):
        indices = complete_indices[cells[complete_indices] == cell]
        assert products.counts[cell] == len(indices)
        assert_allclose(total_weight, weights[indices].sum())
        if total_weight:
            assert_allclose(mean, weights[indices] @ matrix[indices] / total_weight, atol=1e-11)
            centered = matrix[indices] - mean
            assert_allclose(scatter, centered.T * weights[indices] @ centered, atol=1e-8)
