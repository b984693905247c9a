import numpy as np
from hypothesis import given, strategies as st

from dask_distinf.numerics import pool

SIZES = st.integers(0, 5)


@given(SIZES, SIZES, SIZES)
def test_pooled_results_match_numpy_and_do_not_overwrite_each_other(row_count, inner_count, column_count):
    rng = np.random.default_rng(0)
    left = rng.normal(size=(row_count, inner_count))
    right = rng.normal(size=(inner_count, column_count))
    indices = np.flatnonzero(rng.random(inner_count) < 0.5)
    actual_results = (
        pool.multiply_matrices(left, right),
        pool.multiply_matrices(left.sum(axis=0), right),
        pool.take_rows(right, indices),
    )
    expected_results = (left @ right, left.sum(axis=0) @ right, right[indices])
    for actual, expected in zip(actual_results, expected_results, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
