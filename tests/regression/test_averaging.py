from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dask_distinf as di
from support.calibration import assert_error_rate
from support.layouts import split_at, split_evenly, split_sorted, write_files
from support.means_data import make_vector_dataset
from support.methods import make_rows
from support.wide_data import make_vector_frame

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def draw_choices(rng, n):
    a, b = rng.normal(size=(2, n))
    return pd.DataFrame({"a": a, "b": b, "y": a + b / 2 + (0.2 + np.abs(a) / 4) * rng.normal(size=n) > 0})


def test_equal_partitions_give_student_interval(rng, tmp_path):
    frame = pd.DataFrame({"x": rng.normal(size=600), "g": rng.choice(["u", "v"], 600)})
    result = di.divide_and_conquer(split_evenly(frame, 6), lambda rows: rows.groupby("g").x.median())
    result.save(tmp_path / "result.json")
    medians = frame[frame.g == "v"].groupby(lambda row: row // 100).x.median()
    row = di.load(tmp_path / "result.json").summary().loc["v"]
    assert row.estimate == pytest.approx(medians.mean())
    assert row.std_error == pytest.approx(np.hypot(medians.sem(), row.bias))
    expected = stats.t(5, row.estimate, row.std_error)
    np.testing.assert_allclose([row.ci_lower, row.ci_upper], expected.interval(0.95))


@pytest.mark.parametrize(("rate", "power"), [("square_root", 1), ("cube_root", 2 / 3)])
def test_partitions_are_weighted_by_rate_and_empty_ones_are_skipped(rng, rate, power):
    frame = pd.DataFrame({"x": rng.normal(size=900)})
    result = di.divide_and_conquer(split_at(frame, [0, 100]), "median", rate=rate)
    medians = [frame.x[:100].median(), frame.x[100:].median()]
    assert result.estimates[0] == pytest.approx(np.average(medians, weights=[100**power, 800**power]))


def test_maximum_score_matches_grid_search_on_each_partition(rng):
    frame = draw_choices(rng, 200)
    result = di.divide_and_conquer(split_evenly(frame, 2), "maximum_score", target="y")
    for part, (slope,) in zip([frame[:100], frame[100:]], result.local_estimates, strict=True):
        slopes = np.append(np.linspace(-3, 3, 6001), slope)[:, None]
        correct_counts = ((part.a.to_numpy() + slopes * part.b.to_numpy() > 0) == part.y.to_numpy()).sum(axis=1)
        assert correct_counts[-1] == correct_counts.max()


def test_cube_root_intervals_cover(rng):
    misses = []
    for _ in range(150):
        columns = {name: values.to_numpy() for name, values in draw_choices(rng, 4000).items()}
        dataset = make_vector_dataset(np.zeros((4000, 1)), [400, 800, 1200, 2400], **columns)
        dataset = replace(dataset, schema=replace(dataset.schema, columns=tuple(columns)))
        result = di.divide_and_conquer(dataset, "maximum_score", target="y", check_layout=False)
        misses.append(abs(result.estimates[0] - 0.5) > stats.t.isf(0.1, 4) * result.std_errors[0])
    assert result.rate == "cube_root"
    assert_error_rate(misses, 0.2, min_rate=0.12)


def test_sorted_rows_are_refused(rng):
    with pytest.raises(di.LayoutError, match="'a'"):
        di.divide_and_conquer(split_sorted(draw_choices(rng, 500)[["a"]], "a"), "median")


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (lambda rows: np.nan, "no finite value"),
        (lambda rows: "high", "must return numbers"),
        (lambda rows: np.eye(2), "a number, or a vector"),
        (lambda rows: {rows.a.idxmax(): 1.0}, "some partitions only"),
        ("maximum_score", "needs a target"),
        ("os.system", "not valid"),
    ],
)
def test_invalid_estimator_is_explained(rng, estimator, message):
    with pytest.raises(di.DistInfError, match=message):
        di.divide_and_conquer(split_evenly(draw_choices(rng, 300), 3), estimator)


def test_single_partition_is_refused(rng):
    with pytest.raises(di.DataError, match="deal"):
        di.divide_and_conquer(draw_choices(rng, 50), "median")


def test_bias_of_small_partitions_is_estimated_and_widens_interval(rng):
    """The variance of 20 rows about their own mean is 5% too small, and the median of skewed rows too large."""
    frame = pd.DataFrame(rng.normal(size=(6000, 30))).assign(site=np.arange(6000) % 300)
    table = di.divide_and_conquer(frame, lambda rows: rows.to_numpy().var(axis=0), machine="site").summary()
    assert table.bias.mean() == pytest.approx(-0.05, abs=0.004)
    assert ((table.ci_lower < 1) & (table.ci_upper > 1)).mean() > 0.9
    table = di.divide_and_conquer(
        np.exp(frame.drop(columns="site")).assign(site=frame.site), "median", machine="site"
    ).summary()
    assert table.estimate.mean() > 1.03
    assert ((table.ci_lower < 1) & (table.ci_upper > 1)).mean() > 0.9


def test_large_partitions_run_estimator_once(rng):
    sizes = []
    di.divide_and_conquer(
        pd.DataFrame({"x": rng.normal(size=40_000), "site": [0, 1] * 20_000}),
        lambda rows: sizes.append(len(rows)) or rows.x.mean(),
        machine="site",
    )
    assert sizes == [20_000, 20_000]


def test_partitions_too_small_to_subsample_are_refused(rng):
    with pytest.raises(di.DataError, match="fewer partitions"):
        di.divide_and_conquer(split_evenly(draw_choices(rng, 5), 5), "median")


def average_medians(frame, cuts=(0, 1, 200, 400), **options):
    return di.divide_and_conquer(split_at(frame, cuts), "median", **options)


NUMBERS = ["a", "b", "c", "flag"]


def test_files_of_mixed_types_give_weighted_mean_of_medians(tmp_path):
    frame = make_rows()[NUMBERS]
    types = [{}, {"b": float}, {"a": "float32", "c": "int8"}, {"a": "double[pyarrow]", "c": "Int64", "flag": "boolean"}]
    parts = [frame[span].astype(dtypes) for span, dtypes in zip(np.s_[:0, :1, 1:200, 200:], types, strict=True)]
    result = di.divide_and_conquer(di.read_parquet(write_files(tmp_path, parts)), "median")
    expected = sum(len(part) * part.astype(float).median() for part in parts[1:]) / 600
    pd.testing.assert_series_equal(result.summary().estimate, expected, check_names=False)


def test_result_is_invariant_to_offsets_units_and_constant_columns():
    expected = average_medians(make_rows()[NUMBERS])
    actual = average_medians(
        make_rows()[NUMBERS].assign(a=lambda d: d.a + 1e9, b=lambda d: d.b * 1e-8, constant=-0.0018, zero=0)
    )
    np.testing.assert_allclose(actual.std_errors[:4] * [1, 1e8, 1, 1], expected.std_errors, rtol=1e-5)
    assert (actual.estimates[4:].tolist(), actual.std_errors[4:].tolist()) == ([-0.0018, 0], [0, 0])
    assert actual.summary().notna().all(axis=None)


def test_rows_with_nulls_are_omitted_and_counted():
    frame = pd.concat([make_rows(9, seed=1).assign(a=np.nan), make_rows()])[NUMBERS]
    with pytest.warns(di.MissingValuesWarning, match="9 in 'a'"):
        result = average_medians(frame, (9, 10, 209, 409))
    pd.testing.assert_frame_equal(result.summary(), average_medians(make_rows()[NUMBERS]).summary())
    with pytest.raises(di.DataError, match="'a'"):
        average_medians(frame, nan_policy="raise")


@pytest.mark.parametrize("check_layout", [True, False])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda frame: frame.assign(a=np.nan), "every value of 'a' is null"),
        (lambda frame: frame.assign(a=None), "every value of 'a' is null"),
        (lambda frame: frame[:0], "no rows"),
        (lambda frame: frame.assign(a=frame.a.mask(frame.index == 5, np.inf)), "'a' holds an infinite"),
        (lambda frame: frame.assign(a=pd.Timestamp("2027-01-01")), "'a'"),
        (lambda frame: frame.assign(a="text"), "numbers, unlike 'a'"),
    ],
)
def test_error_names_cause_of_unusable_rows(corrupt, message, check_layout):
    with pytest.raises(di.DistInfError, match=message):
        average_medians(corrupt(make_rows()[NUMBERS]), check_layout=check_layout)


def test_vector_column_has_median_per_entry_and_is_passed_as_arrays(rng):
    X = rng.normal(size=(600, 3))
    y = rng.normal(size=600)
    result = average_medians(make_vector_frame(X, y))
    assert result.names == ("v[0]", "v[1]", "v[2]", "y")
    np.testing.assert_allclose(result.estimates, average_medians(pd.DataFrame(X).assign(y=y)).estimates)
    means = di.divide_and_conquer(split_evenly(make_vector_frame(X, y), 3), lambda rows: np.stack(rows.v).mean(axis=0))
    np.testing.assert_allclose(means.estimates, X.mean(axis=0))


def test_column_name_is_escaped_in_report(tmp_path):
    average_medians(make_rows()[["a"]].rename(columns={"a": "<script>é"})).report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "&lt;script&gt;é" in page
    assert "<script>" not in page
