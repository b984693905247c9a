import numpy as np
import pandas as pd
import pytest

import dask_distinf as di
from dask_distinf.engine.inputs import to_dataset
from dask_distinf.engine.layout import LayoutCheck
from dask_distinf.engine.reduction import Reduction
from support.layout_data import PARTITION_SIZES, draw_columns, is_refused
from support.layouts import split_evenly, split_sorted


def check_layout(X, columns, **options):
    dataset, _ = to_dataset(X)
    LayoutCheck("method='average'", columns, **options).validate_dataset(dataset)
    return dataset.communication


@pytest.fixture
def frame(rng):
    kind = rng.choice(["a", "b", "c"], 2000)
    return pd.DataFrame({"x": rng.normal(size=2000) + (kind == "a"), "cost": rng.lognormal(size=2000), "kind": kind})


@pytest.mark.parametrize("column", ["x", "cost", "kind"])
def test_sorted_rows_are_refused_with_column_and_alternatives(frame, column):
    with pytest.raises(di.LayoutError, match=rf"method='average'.*column '{column}'.*method='global'.*deal"):
        check_layout(split_sorted(frame, column), list(frame))


def test_random_rows_pass_in_one_round(frame):
    assert check_layout(split_evenly(frame, 7), list(frame)).rounds == 1


def test_disabled_check_sends_nothing(frame):
    assert check_layout(split_sorted(frame, "x"), list(frame), enabled=False).bytes_up == 0


def test_partitions_that_differ_only_in_variance_are_refused(rng):
    frame = pd.DataFrame({"x": rng.normal(size=2000) * np.repeat([1, 2], 1000)})
    with pytest.raises(di.LayoutError, match="variance of column 'x'"):
        check_layout(split_evenly(frame, 4), ["x"])


def test_rows_sorted_by_class_pass_only_if_imbalance_is_allowed(frame):
    rows = split_sorted(frame, "kind")
    check_layout(rows, ["x", "cost"], by="kind", allow_class_imbalance=True)
    with pytest.raises(di.LayoutError, match="column 'kind'"):
        check_layout(rows, ["x", "cost"], by="kind")


def test_check_shares_the_pass_of_a_reduction(frame):
    dataset, _ = to_dataset(split_evenly(frame, 3))
    reduction = Reduction(["cost"], lambda table, factor: factor * len(table), broadcast=(2,))
    assert LayoutCheck("it", ["x"]).run_reduction(dataset, reduction) == 4000
    assert dataset.communication.rounds == 1


@pytest.mark.parametrize("sizes", PARTITION_SIZES.values(), ids=PARTITION_SIZES)
def test_no_false_alarms_on_skewed_columns_and_small_partitions(rng, sizes):
    assert not any(is_refused(draw_columns(rng, sum(sizes)), sizes) for _ in range(400))


@pytest.mark.parametrize("sizes", PARTITION_SIZES.values(), ids=PARTITION_SIZES)
def test_sorted_column_is_detected_despite_long_tail(rng, sizes):
    X = draw_columns(rng, sum(sizes))
    assert all(is_refused(X[X[:, j].argsort()], sizes) for j in (0, 1, 3))
