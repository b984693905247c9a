from dataclasses import replace

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from scipy import stats
from scipy.special import expit
from sklearn.isotonic import IsotonicRegression as SklearnIsotonic

import dask_distinf as di
from dask_distinf.jobs.predict import score_parquet
from dask_distinf.regression.isotonic import exact
from dask_distinf.regression.isotonic.pooling import round_up
from dask_distinf.regression.isotonic.segments import Points
from support.calibration import assert_error_rate
from support.layouts import split_evenly, split_sorted, write_files

FEATURES = {
    "uniform": lambda rng, row_count: rng.random(row_count),
    "skewed": lambda rng, row_count: np.exp(30 * rng.normal(size=row_count)) * rng.choice([-1, 1], row_count),
    "tied": lambda rng, row_count: rng.integers(300, size=row_count),
    "epoch": lambda rng, row_count: 1e9 + 1e-4 * rng.random(row_count),
}
WEIGHTED_ROWS = st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 3), st.integers(1, 3)), min_size=4)


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("is_binary", [False, True])
def test_exact_fit_equals_scikit_learn_in_two_rounds(rng, monkeypatch, feature, is_binary):
    monkeypatch.setattr(exact, "_MAX_RANGE_ROWS", 2000)
    x = pd.Series(FEATURES[feature](rng, 20_000))
    y = 8 * x.rank(pct=True) + rng.normal(size=len(x))
    frame = pd.DataFrame({"x": x, "y": y > 4 if is_binary else y})
    fit = di.IsotonicRegression(min_level_size=1).fit(split_sorted(frame, "y"), "y")
    np.testing.assert_allclose(fit.predict(frame), SklearnIsotonic().fit_transform(x.rank(), frame.y), atol=1e-10)
    assert fit.communication_.rounds == 2
    assert fit.communication_.bytes_up < (3 if feature == "tied" else 18) * len(x) + 20_000


@given(WEIGHTED_ROWS, st.booleans(), st.sampled_from([1, 3, 100]))
def test_exact_fit_equals_scikit_learn_on_any_weighted_rows(rows, increasing, max_range_rows):
    frame = pd.DataFrame(rows, columns=["x", "y", "w"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "_MAX_RANGE_ROWS", max_range_rows)
        fit = di.IsotonicRegression(increasing=increasing, weights="w", min_level_size=1).fit(
            split_evenly(frame, 3), "y"
        )
    expected = SklearnIsotonic(increasing=increasing, out_of_bounds="clip").fit(frame.x, frame.y, frame.w)
    grid = np.linspace(-10, 10, 41)
    np.testing.assert_allclose(fit.predict(grid), expected.predict(grid), atol=1e-12)


@given(WEIGHTED_ROWS, st.booleans(), st.sampled_from([1, 3, 100]))
def test_pooled_levels_are_means_of_enough_rows_on_any_partitioning(rows, increasing, max_range_rows):
    frame = pd.DataFrame(rows, columns=["x", "y", "w"])
    repeated = frame.loc[frame.index.repeat(frame.w), ["x", "y"]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "_MAX_RANGE_ROWS", max_range_rows)
        fit = di.IsotonicRegression(increasing=increasing, weights="w", weight_type="frequency").fit(
            split_evenly(frame[["w", "y", "x"]], 3), "y"
        )
    expected = di.IsotonicRegression(increasing=increasing).fit(repeated, "y")
    np.testing.assert_array_equal(
        [fit.x_low_, fit.x_high_, fit.sizes_], [expected.x_low_, expected.x_high_, expected.sizes_]
    )
    min_size = min(5, len(repeated))
    assert fit.sizes_.min() >= min_size
    assert (np.diff(fit.estimates_) * (1 if increasing else -1) > 0).all()
    for low, high, estimate in zip(fit.x_low_, fit.x_high_, fit.estimates_, strict=True):
        assert estimate == pytest.approx(repeated.y[repeated.x.between(low, high)].mean())
        for end in (low, high):
            assert not 0 < (repeated.x == end).sum() < min_size


@pytest.mark.parametrize("options", [{}, {"method": "average"}])
@pytest.mark.parametrize("feature", ["uniform", "skewed"])
def test_saved_fit_holds_no_single_row(rng, tmp_path, options, feature):
    x = pd.Series(FEATURES[feature](rng, 5000))
    frame = pd.DataFrame({"x": x, "y": 30 * x.rank(pct=True) + rng.normal(size=5000)})
    di.IsotonicRegression(**options).fit(split_evenly(frame, 2), "y").save(tmp_path / "fit.json")
    fit = di.load(tmp_path / "fit.json")
    half_step = (fit.x_low_[1] - fit.x_low_[0]) / 2
    revealed_x = np.concatenate([fit.x_low_, fit.x_high_, [fit.x_low_[0] - half_step, fit.x_high_[-1] + half_step]])
    assert not np.isclose(revealed_x[:, None], frame.x, rtol=1e-12, atol=0).any()
    assert not np.isclose(fit.estimates_[:, None], frame.y, rtol=1e-12, atol=0).any()


def test_values_that_many_rows_share_are_not_rounded():
    doses = np.repeat([0.123, 4.56, 78.9], 5)
    fit = di.IsotonicRegression().fit(doses, doses)
    np.testing.assert_array_equal([fit.x_low_, fit.x_high_], [doses[::5], doses[::5]])


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.floats(1, 1 + 1e-14)))
def test_points_are_sorted_for_any_values(values):
    values = np.array(values, dtype=float)
    points = Points(values, np.arange(len(values))).sort_by_x()
    np.testing.assert_array_equal(np.sort(points.y), np.arange(len(values)))
    np.testing.assert_array_equal(points.x, np.sort(values))
    np.testing.assert_array_equal(values[points.y], points.x)


def test_round_up_gives_fewest_digits():
    actual = round_up(np.array([0.1234, -7.7, 3.0, 1234.5, 1.0]), margins=np.array([0.01, 20, 0.35, 100, 1e-20]))
    np.testing.assert_array_equal(actual, [0.13, 0, 3.3, 1300, 1])


def test_agrees_with_scikit_learn_on_sorted_flights(flights, tmp_path):
    frame = flights[["dep_delay", "arr_delay"]]
    estimator = di.IsotonicRegression(min_level_size=1)
    estimator.fit(split_sorted(frame, "arr_delay"), "arr_delay").save(tmp_path / "fit.json")
    fit = di.load(tmp_path / "fit.json")
    expected = SklearnIsotonic().fit(frame.dep_delay, frame.arr_delay)
    np.testing.assert_allclose(fit.predict(split_evenly(frame, 2)).compute(), expected.predict(frame.dep_delay))
    assert fit.score(frame, "arr_delay") == pytest.approx(expected.score(frame.dep_delay, frame.arr_delay))


@pytest.mark.parametrize("increasing", [True, False])
def test_intervals_invert_normal_truncated_by_neighbors(rng, increasing):
    x = np.linspace(-1, 1, 300)
    y = (x if increasing else -x) + rng.normal(size=300)
    table = (
        di.IsotonicRegression(increasing=increasing, sigma=1, condition="model")
        .fit(x, y)
        .summary()
        .sort_values("estimate")
    )
    below = table.estimate.shift(1, fill_value=-np.inf)
    above = table.estimate.shift(-1, fill_value=np.inf)
    std_error = table.rows**-0.5
    for end, tail in [(table.ci_lower, 0.025), (table.ci_upper, 0.975)]:
        distribution = stats.truncnorm((below - end) / std_error, (above - end) / std_error, end, std_error)
        np.testing.assert_allclose(distribution.sf(table.estimate), tail, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"min_level_size": 1, "condition": "model"}])
def test_intervals_cover_level_means_under_heteroskedasticity(rng, options):
    x = np.linspace(0, 1, 400)
    misses = []
    for _ in range(80):
        y = x + (0.1 + x) * rng.normal(size=400)
        table = di.IsotonicRegression(**options).fit(x, y).summary()
        true_means = [x[(low <= x) & (x <= high)].mean() for low, high in zip(table.x_low, table.x_high, strict=True)]
        misses += list((table.ci_lower > true_means) | (table.ci_upper < true_means))
    assert_error_rate(misses, min_rate=0.03)


def test_default_intervals_are_bounded_and_contain_estimate(flights):
    table = di.IsotonicRegression().fit(flights[["dep_delay", "arr_delay"]], "arr_delay").summary()
    assert table.estimate.between(table.ci_lower, table.ci_upper).all()
    assert (table.ci_upper - table.ci_lower < 4 * (table.naive_ci_upper - table.naive_ci_lower)).all()


def test_average_is_weighted_mean_of_local_fits(rng):
    frame = pd.DataFrame({"x": rng.random(900), "site": rng.choice(3, 900, p=[0.1, 0.3, 0.6])})
    frame["y"] = frame.x + rng.normal(size=900)
    grid = [0.2, 0.5, 0.7]
    sites = [rows for _, rows in frame.groupby("site")]
    fit = di.IsotonicRegression(method="average", grid=grid, machine="site", min_level_size=1).fit(frame, "y")
    curves = [SklearnIsotonic().fit(rows.x, rows.y).predict(grid) for rows in sites]
    expected = np.average(curves, axis=0, weights=[len(rows) ** (2 / 3) for rows in sites])
    np.testing.assert_allclose(fit.summary().estimate, expected)
    with pytest.raises(di.LayoutError):
        di.IsotonicRegression(method="average").fit(split_sorted(frame[["x", "y"]], "x"), "y")


def test_average_allows_for_bias_at_steep_increases(rng):
    """The curve has 60 steps, and the grid has one point beside each. The bias there limits the coverage to 0.9."""

    def compute_mean(x):
        return x + np.floor(x) + expit(200 * (x % 1 - 0.5))

    grid = np.arange(60) + np.linspace(0.46, 0.54, 60)
    misses = []
    for _ in range(10):
        x = 60 * rng.random(120_000)
        frame = pd.DataFrame({"x": x, "y": compute_mean(x) + 0.3 * rng.normal(size=len(x))})
        table = di.IsotonicRegression(method="average", grid=grid.tolist()).fit(split_evenly(frame, 8), "y").summary()
        misses.append((table.ci_lower > compute_mean(grid)) | (table.ci_upper < compute_mean(grid)))
    assert_error_rate(misses, nominal=0.1)


def test_missing_rows_are_omitted_and_predicted_as_null():
    frame = pd.DataFrame({"x": [1, 2, np.nan, 4], "y": [1, 2, 3, np.nan]})
    with pytest.warns(di.MissingValuesWarning):
        fit = di.IsotonicRegression(min_level_size=1).fit(frame, "y")
    with pytest.warns(di.MissingValuesWarning):
        np.testing.assert_array_equal(fit.predict(frame), [1, 2, np.nan, 2])
    assert fit.count_predictions(frame).null_count == 1
    assert np.isinf(fit.summary().ci_upper).all()


def test_two_features_and_one_row_are_refused(flights):
    with pytest.raises(di.DataError, match="one feature"):
        di.IsotonicRegression().fit(flights, "arr_delay")
    with pytest.raises(di.DataError, match="1 sample"):
        di.IsotonicRegression().fit([1.0], [2.0])


def test_distributed_fit_equals_local_fit(rng, monkeypatch, client):
    monkeypatch.setattr(exact, "_MAX_RANGE_ROWS", 500)
    x = rng.random(2000)
    frame = pd.DataFrame({"x": x, "y": x + rng.normal(size=2000)})
    actual = di.IsotonicRegression().fit(split_evenly(frame, 11), "y").summary()
    pd.testing.assert_frame_equal(actual, di.IsotonicRegression().fit(frame, "y").summary())


@pytest.mark.filterwarnings("ignore::dask_distinf.MissingValuesWarning")
@pytest.mark.parametrize("fills", [{}, {"a 'b\"": 0.3}])
@pytest.mark.parametrize("increasing", [True, False])
def test_sql_equals_predict(rng, increasing, fills):
    name = "a 'b\""
    x = rng.normal(size=3000).round(2)
    y = (x if increasing else -x) + rng.normal(size=3000) / 3
    fit = di.IsotonicRegression(increasing=increasing).fit(pd.DataFrame({name: x}), y)
    fit.rule_ = replace(fit.rule_, fills=fills)
    frame = pd.DataFrame({name: [*fit.x_low_, *fit.x_high_, *(3 * rng.normal(size=500)), np.nan]})
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.register("t", frame)
        actual = connection.execute(f"SELECT {fit.to_sql()} AS prediction FROM t").df().prediction
    np.testing.assert_allclose(actual, fit.predict(frame), atol=1e-12)
    assert np.isnan(actual.iloc[-1]) != bool(fills)


def test_saved_fit_scores_parquet(rng, tmp_path):
    frame = pd.DataFrame({"x": rng.random(200), "y": rng.random(200)})
    fit = di.IsotonicRegression().fit(frame, "y")
    fit.save(tmp_path / "fit.json")
    score_parquet(tmp_path / "fit.json", write_files(tmp_path / "rows", [frame]), tmp_path / "scores")
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "scores").prediction, fit.predict(frame))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": [0.5]}, "method='average'"),
        ({"check_layout": False}, "Leave out check_layout"),
        ({"method": "average", "sigma": 1}, "Leave out sigma"),
        ({"method": "average", "condition": "model"}, "Leave out condition"),
    ],
)
def test_option_without_effect_is_refused(options, message):
    with pytest.raises(di.ParameterError, match=message):
        di.IsotonicRegression(**options).fit([1, 2, 3], [1, 2, 3])
