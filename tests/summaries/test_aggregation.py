import warnings
from contextlib import contextmanager
from unittest import mock

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import dask_distinf as di
from dask_distinf.readers.parquet_file import ParquetFile
from dask_distinf.summaries import aggregation
from dask_distinf.summaries.aggregation import MULTIPLICITY, AggregationRequest, compute_aggregate
from dask_distinf.summaries.table import Table
from support.layouts import write_files


def make_experiment(seed, row_count, family="gaussian", tail_df=30, missing_fraction=0.0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({
        "treated": rng.integers(2, size=row_count).astype(bool),
        "price": rng.choice([0.5, 1.25, 3.0], size=row_count),
        "region": rng.choice(["east", "north", "west"], size=row_count),
    })  # fmt: skip
    eta = 0.4 * frame.treated + 0.2 * frame.price - 0.5 * (frame.region == "west")
    targets = {
        "gaussian": eta + (1 + frame.treated) * rng.standard_t(tail_df, row_count),
        "binomial": np.where(rng.random(row_count) < 1 / (1 + np.exp(-eta)), "yes", "no"),
        "poisson": rng.poisson(np.exp(eta - 1)),
    }
    frame["y"] = targets[family]
    for name in ("price", "region", "y"):
        frame[name] = frame[name].mask(rng.random(row_count) < missing_fraction)
    return frame


def aggregate_from(min_rows):
    return mock.patch.object(aggregation, "_MIN_ROWS", min_rows)


@contextmanager
def count_file_reads():
    with mock.patch.object(ParquetFile, "read_columns", autospec=True, side_effect=ParquetFile.read_columns) as read:
        yield read


def assert_same_as_rows(estimator, data, tolerance=1e-9):
    """Fit with and without aggregates, and check that the first fit had them."""
    fits = []
    to_table = aggregation.Aggregate.to_table
    for min_rows in (1, np.inf):
        with (
            aggregate_from(min_rows),
            mock.patch.object(aggregation.Aggregate, "to_table", autospec=True, side_effect=to_table) as spy,
            warnings.catch_warnings(action="ignore", category=di.MissingValuesWarning),
        ):
            estimator.fit(data, "y")
        assert spy.called == (min_rows == 1)
        fits.append((estimator.summary(), getattr(estimator, "df_", 0), estimator.tally_, estimator.communication_))
    (actual, actual_df, *actual_counts), (expected, expected_df, *expected_counts) = fits
    assert len(expected)
    pd.testing.assert_frame_equal(actual, expected, rtol=tolerance, atol=1e-12)
    np.testing.assert_allclose(actual_df, expected_df, rtol=tolerance)
    assert actual_counts == expected_counts


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    row_count=st.sampled_from([3000, 20_000, 150_000]),
    family=st.sampled_from(["gaussian", "gaussian", "binomial", "poisson"]),
    noise=st.sampled_from(["robust", "hc1"]),
    tail_df=st.sampled_from([1, 3, 30]),
    missing_fraction=st.sampled_from([0.0, 0.05]),
    fit_intercept=st.booleans(),
)
def test_glm_equals_the_fit_on_rows(seed, row_count, family, noise, tail_df, missing_fraction, fit_intercept):
    frame = make_experiment(seed, row_count, family, tail_df, missing_fraction)
    assert_same_as_rows(di.GLM(family=family, noise=noise, fit_intercept=fit_intercept), frame)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_lasso_equals_the_fit_on_rows(family):
    frame = make_experiment(0, 20_000, family, missing_fraction=0.01)
    assert_same_as_rows(di.SelectiveLasso(family=family), dd.from_pandas(frame, 2))


def test_offset_is_part_of_the_key():
    frame = make_experiment(0, 20_000, "poisson").assign(exposure=lambda rows: rows.index % 2 / 2)
    assert_same_as_rows(di.GLM(family="poisson", offset="exposure"), frame)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    shift=st.sampled_from([0.0, 1e9]),
    scale=st.sampled_from([1.0, 1e-100, 1e100]),
    zero_fraction=st.sampled_from([0.0, 0.9]),
)
def test_nodes_reproduce_the_powers_of_each_group(seed, shift, scale, zero_fraction):
    rng = np.random.default_rng(seed)
    deviations = rng.lognormal(sigma=2, size=2000) * (rng.random(2000) >= zero_fraction)
    frame = pd.DataFrame({"x": rng.geometric(0.3, 2000), "y": (shift + deviations) * scale})
    with aggregate_from(1):
        aggregate = compute_aggregate(Table.from_data(frame), AggregationRequest(("x", "y"), "y"))
    nodes = pd.DataFrame(aggregate.arrays)
    assert len(nodes) < 120
    for power in range(5):
        actual = (nodes[MULTIPLICITY] * ((nodes.y - shift * scale) / scale) ** power).groupby(nodes.x).sum()
        expected = (((frame.y - shift * scale) / scale) ** power).groupby(frame.x).sum()
        np.testing.assert_allclose(actual, expected, rtol=1e-5 if shift and power > 2 else 1e-10, atol=1e-12)


@pytest.mark.parametrize("repeated_fraction", [0.0, 0.5])
def test_sample_rejects_distinct_rows(rng, repeated_fraction):
    frame = pd.DataFrame({"x": rng.normal(size=60_000) * (rng.random(60_000) >= repeated_fraction), "y": 1})
    with mock.patch.object(aggregation, "_count_distinct_rows") as full_pass:
        assert compute_aggregate(Table.from_data(frame), AggregationRequest(("x", "y"))) is None
    assert not full_pass.called


@pytest.mark.parametrize("linear_target", [None, "y"])
def test_too_many_groups_give_no_aggregate(rng, linear_target):
    table = Table.from_data(pd.DataFrame(rng.normal(size=(60_000, 2)), columns=["x", "y"]))
    with mock.patch.object(aggregation, "_may_repeat", return_value=True):
        assert compute_aggregate(table, AggregationRequest(("x", "y"), linear_target)) is None


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_files_that_do_not_fit_are_read_once(tmp_path, family):
    directory = write_files(tmp_path, [make_experiment(seed, 100_000, family) for seed in range(3)])
    with dask.config.set({"distinf.hold": "100kB"}), count_file_reads() as read:
        fit = di.GLM(family=family).fit(di.read_parquet(directory), "y")
    assert fit.communication_.rounds > 1
    assert read.call_count == 3


def test_rows_are_read_again_where_single_residuals_matter(tmp_path):
    directory = write_files(tmp_path, [make_experiment(seed, 10_000) for seed in range(2)])
    with aggregate_from(1), count_file_reads() as read:
        di.GLM().fit(di.read_parquet(directory), "y")
    assert read.call_count == 4
    assert_same_as_rows(di.GLM(), di.read_parquet(directory))


def test_cluster_equals_the_fit_on_rows(tmp_path, client):
    frame = make_experiment(0, 120_000)
    frame.loc[frame.index % 30 == 0, "region"] = "south"  # Its leverage makes the workers read the rows again.
    actual = di.GLM().fit(di.read_parquet(write_files(tmp_path, [frame[:60_000], frame[60_000:]])), "y")
    with aggregate_from(np.inf):
        expected = di.GLM().fit(frame, "y")
    pd.testing.assert_frame_equal(actual.summary(), expected.summary(), rtol=1e-9)


@pytest.mark.parametrize("column", ["price", "y"])
def test_infinite_value_is_refused(column):
    frame = make_experiment(0, 60_000)
    frame.loc[7, column] = np.inf
    with pytest.raises(di.DataError, match=f"'{column}' holds an infinite"):
        di.GLM().fit(frame, "y")
