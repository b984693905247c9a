from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

from dask_distinf.engine.reduction import sum_messages
from dask_distinf.summaries.column_pass import (
    _add_rows,
    compute_column_moments,
    compute_higher_moments,
    compute_target_moments,
)
from dask_distinf.summaries.table import Table
from support.means_data import make_vector_dataset

CUTS = st.lists(st.integers(0, 50), max_size=4).map(sorted)


def make_sorted_frame():
    """Return 50 rows, sorted so that a partition lacks some groups and levels."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.lognormal(size=50) + 1e6, "shop": rng.choice(list("abc"), 50)})
    return frame.assign(group=rng.integers(3, size=50), y=rng.normal(size=50)).sort_values(["group", "shop"])


def split_into_tables(frame, cuts):
    return [Table.from_data(frame.iloc[start:stop], i) for i, (start, stop) in enumerate(pairwise([0, *cuts, 50]))]


@given(CUTS, st.sampled_from([1, 3]), st.booleans())
def test_buckets_of_any_split_merge_to_central_powers(cuts, bucket_count, is_vector):
    X = np.sort(np.random.default_rng(0).lognormal(size=(50, 2)), axis=0) + 1e6
    tables = make_vector_dataset(X, cuts).source.tables if is_vector else map(Table.from_data, np.split(X, cuts))
    columns = ["x"] if is_vector else ["x0", "x1"]
    actual = sum_messages(
        [
            compute_column_moments(
                table, columns, buckets=np.arange(len(table)) % bucket_count, bucket_count=bucket_count
            )
            for table in tables
        ]
    )
    centered = X - X.mean(axis=0)
    expected = [X.mean(axis=0), (centered**2).sum(axis=0), (centered**3).sum(axis=0)]
    np.testing.assert_allclose([actual.mean, actual.squares[0], actual.cubes[0]], expected, rtol=1e-7)


@given(CUTS)
def test_higher_moments_of_any_split_merge_to_those_of_each_group(cuts):
    frame = make_sorted_frame()
    tables = split_into_tables(frame, cuts)
    actual = sum_messages([compute_higher_moments(table, ["x", "shop"], "group") for table in tables])
    dense = pd.get_dummies(frame[["x", "shop"]], dtype=float)
    groups = dense.groupby(frame.group)
    centered = dense - groups.transform("mean")
    for power, name in enumerate(["squares", "cubes", "fourths"], start=2):
        expected = (centered**power).groupby(frame.group).sum()
        np.testing.assert_allclose(getattr(actual, name), expected, rtol=1e-6, atol=1e-9)
    np.testing.assert_array_equal(actual.minima, groups.min())
    np.testing.assert_array_equal(actual.maxima, groups.max())


@given(CUTS, st.booleans())
def test_target_products_of_any_split_merge_to_centered_products(cuts, classes):
    frame = make_sorted_frame()
    target = "group" if classes else "y"
    tables = split_into_tables(frame, cuts)
    actual = sum_messages([compute_target_moments(table, ("x", "shop"), target, classes) for table in tables])
    X = pd.get_dummies(frame[["x", "shop"]], dtype=float).to_numpy()
    Y = (pd.get_dummies(frame.group, dtype=float) if classes else frame[["y"]]).to_numpy()
    np.testing.assert_allclose(actual.within_squares, 50 * X.var(axis=0))
    np.testing.assert_allclose(actual.target.squares, 50 * Y.var(axis=0))
    np.testing.assert_allclose(actual.target.products, (X - X.mean(axis=0)).T @ (Y - Y.mean(axis=0)), atol=1e-7)
    np.testing.assert_allclose(actual.to_uncentered().target.products, X.T @ Y)


def test_level_absent_from_one_partition_has_cubes_of_its_indicator():
    parts = [pd.DataFrame({"kind": list(letters)}) for letters in ("aab", "aacaa")]
    actual = sum_messages([compute_column_moments(Table.from_data(part), ["kind"]) for part in parts])
    indicators = pd.get_dummies(pd.concat(parts)).astype(float)
    np.testing.assert_allclose(actual.cubes[0], ((indicators - indicators.mean()) ** 3).sum())


def test_kernel_is_compiled_once_for_each_dtype(rng):
    X = rng.normal(size=(9, 2))
    groups = np.arange(9) % 2
    for columns in (["a"], ["a", "b"]):
        compute_column_moments(Table.from_data(pd.DataFrame(X, columns=["a", "b"]).assign(g=groups)), columns, "g")
    compute_column_moments(make_vector_dataset(X, g=groups).source.tables[0], ["x"], "g")
    assert len({signature[0].dtype for signature in _add_rows.signatures}) == len(_add_rows.signatures)


@pytest.mark.parametrize(("by", "bucket_count"), [(None, 1), (None, 3), ("group", 1), ("group", 3)])
@pytest.mark.parametrize("columns", [["shop", "a", "kind", "b"], ["shop"]])
def test_moments_of_text_equal_those_of_its_indicators(rng, columns, by, bucket_count):
    frame = pd.DataFrame(rng.normal(size=(9000, 2)), columns=["a", "b"])
    frame = frame.assign(kind="only", shop=rng.choice(["x", "y", "z", None], 9000), group=rng.integers(2, size=9000))
    dense = pd.get_dummies(frame[columns], dtype=float).mask(frame.shop.isna(), axis=0).assign(group=frame.group)
    options = {"by": by, "buckets": np.arange(9000) % bucket_count, "bucket_count": bucket_count}
    actual = compute_column_moments(Table.from_data(frame), columns, **options)
    names = [term.name.replace("=", "_") for term in actual.terms]
    expected = compute_column_moments(Table.from_data(dense), names, **options)
    for name in "counts", "bucket_means", "squares", *(["cubes"] if by is None else []):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-7)
