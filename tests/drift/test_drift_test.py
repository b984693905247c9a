import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import dask_distinf as di
from dask_distinf.jobs import demo
from dask_distinf.summaries.histogram import decode_bins, summarize_segments
from support.calibration import assert_error_rate
from support.drift_data import FAULTS, break_current_day, make_daily_table
from support.layouts import split_at


def run_test(frame, **options):
    return di.drift_test(frame, by="is_current", batch="date", **options)


def make_series(daily_values, rows_per_day=50, current_count=1):
    """Return a table whose column x has exactly these daily means."""
    day = np.arange(len(daily_values)).repeat(rows_per_day)
    noise = np.tile(np.linspace(-1, 1, rows_per_day), len(daily_values))
    is_current = day >= len(daily_values) - current_count
    return pd.DataFrame({"date": day, "is_current": is_current, "x": np.asarray(daily_values)[day] + noise})


@given(st.lists(st.floats(-1e150, 1e150, allow_subnormal=False), min_size=1, max_size=30))
def test_histogram_bins_are_ordered_and_within_one_percent(values):
    values = np.array(values)
    values.flags.writeable = False
    moments, codes, counts = summarize_segments(values, np.array([0, len(values)]))
    order = codes.argsort()
    assert_allclose(decode_bins(codes[order]).repeat(counts[order]), np.sort(values), rtol=2**-7)
    assert moments[0, 1] == pytest.approx(values.mean(), abs=1e-12 * np.abs(values).max())


def test_p_value_is_that_of_a_two_sample_t_test_on_the_daily_means(rng):
    means = np.append(rng.normal(size=7), 9)
    row = run_test(make_series(means)).summary().loc["x"]
    assert (row.metric, row.observed, row.expected) == ("mean", pytest.approx(9), pytest.approx(means[:7].mean()))
    assert row.p_value == pytest.approx(stats.ttest_ind(means[:7], means[7:]).pvalue)


def test_false_alarm_rate_with_daily_variation():
    def is_alarm(seed):
        frame = make_daily_table(np.random.default_rng(seed), rows_per_day=200)
        return run_test(frame[["date", "is_current", "amount", "latency"]]).pvalue < 0.1

    assert_error_rate([is_alarm(seed) for seed in range(300)], 0.1, min_rate=0.03)


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_found_in_its_columns_only(rng, fault):
    result = run_test(break_current_day(make_daily_table(rng), fault))
    assert set(result.drifted) == FAULTS[fault][1]
    assert result.pvalue < 0.001


@settings(max_examples=5)
@given(
    cuts=st.lists(st.integers(0, 2800), max_size=6),
    order=st.permutations(range(7)),
    by=st.sampled_from(["amount", "country"]),
)
def test_result_does_not_depend_on_partitions_column_order_or_level_names(cuts, order, by):
    frame = break_current_day(make_daily_table(np.random.default_rng(0), rows_per_day=100), "doubled spread")
    expected = run_test(frame).summary()
    changed = frame.assign(country=frame.country.str[::-1], is_current=np.where(frame.is_current, "after", "before"))
    actual = run_test(split_at(changed.sort_values(by).iloc[:, order], sorted(cuts))).summary()
    assert_frame_equal(actual.drop(columns="metric"), expected.drop(columns="metric"))


@pytest.mark.parametrize(
    "pattern", [np.where(np.arange(29) % 7 == 0, -5.0, 0), np.arange(29) * 0.3], ids=["weekly", "trend"]
)
def test_continued_pattern_passes_and_its_interruption_fires(rng, pattern):
    means = pattern + 0.1 * rng.normal(size=29)
    assert run_test(make_series(means)).drifted == []
    assert run_test(make_series(np.append(means[:-1], pattern.mean()))).drifted == ["x"]


def test_significant_change_under_min_effect_passes():
    frame = make_series(np.append(np.zeros(28), 0.03), rows_per_day=40_000)
    assert (run_test(frame).pvalue, run_test(frame, min_effect=0.01).drifted) == (1, ["x"])


def test_one_broken_or_missing_day_in_a_current_week_is_named(rng):
    frame = make_daily_table(rng, day_count=35)
    is_broken = frame.date == "2026-07-01"
    row = run_test(frame.assign(latency=frame.latency.mask(is_broken))).summary().iloc[0]
    assert (row.name, row.metric, row.batch, row.observed) == ("latency", "null rate", "2026-07-01", pytest.approx(1))
    row = run_test(frame[~is_broken]).summary().iloc[0]
    assert (row.name, row.batch, row.observed, row.drifted) == ("(rows)", "2026-07-01", pytest.approx(0), True)


def test_vanished_level_is_named(rng):
    frame = make_daily_table(rng)
    frame.loc[frame.is_current & (frame.country == "us"), "country"] = "nl"
    assert run_test(frame).summary().metric["country"] == "rows of us"


def test_vector_column_is_tested_jointly(rng):
    frame = make_daily_table(rng, rows_per_day=300)[["date", "is_current"]]
    day = frame.groupby("date").ngroup().to_numpy()
    vectors = rng.normal(size=(len(frame), 100)) + 0.1 * rng.normal(size=(29, 100))[day]
    assert run_test(frame.assign(v=list(vectors))).drifted == []
    vectors[frame.is_current] += 0.2 * rng.choice([-1, 1], 100)
    assert run_test(split_at(frame.assign(v=list(vectors)), [0, 1000])).drifted == ["v"]


def test_ids_and_times_are_monitored_for_nulls_and_timestamps_give_days(rng):
    frame = make_daily_table(rng, rows_per_day=200)
    frame["date"] += pd.to_timedelta(rng.integers(86_400, size=len(frame)), "s")
    frame = frame.assign(id=frame.index.astype(str), loaded=frame.date.mask(frame.is_current), empty=None, fixed=3.7)
    result = run_test(split_at(frame, [500, 1200]))
    assert (result.drifted, result.partly_monitored, result.baseline_count) == (
        ["loaded"],
        ("id", "loaded", "empty"),
        28,
    )


def test_flights_fire_on_the_blizzard_and_not_on_the_week_before():
    flights = demo.load_flights()[["date", "dep_delay", "arr_delay", "distance", "carrier", "origin"]]

    def test_day(day):
        window = flights[flights.date.between(day - pd.Timedelta(days=28), day)]
        return run_test(window.assign(is_current=window.date == day)).drifted

    *ordinary_days, blizzard = map(test_day, pd.date_range("2013-02-01", "2013-02-08"))
    assert (ordinary_days, set(blizzard)) == ([[]] * 7, {"dep_delay", "arr_delay"})


def test_saved_result_and_report_show_the_change_as_text(rng, tmp_path):
    frame = break_current_day(make_daily_table(rng), "new level on 1%")
    result = run_test(frame.replace({"xx": "<b>"}).rename(columns={"country": "<script>"}))
    result.save(tmp_path / "drift.json")
    loaded = di.load(tmp_path / "drift.json")
    assert_frame_equal(loaded.summary(), result.summary())
    html = loaded._repr_html_()
    assert (html.count("<svg"), html.count('class="alarm"'), "<script>" in html, "<b>" in html) == (2, 1, False, False)
    assert "&lt;script&gt;, rows with a new level: 1" in html


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda frame: frame[~frame.is_current], di.EmptyGroupError, "two periods"),
        (lambda frame: frame[:0], di.EmptyGroupError, "two periods"),
        (lambda frame: frame.assign(is_current=frame.date % 3), di.DataError, "two values, but has 3"),
        (lambda frame: frame[frame.date > 24], di.DataError, "has 3 batch"),
        (lambda frame: frame.assign(date=frame.index), di.LimitError, "10,000 batches"),
    ],
)
def test_unusable_periods_and_batches_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        run_test(change(make_series(np.zeros(29), rows_per_day=400)))


def test_text_batches_need_an_explicit_current_period(rng):
    day = np.arange(12).repeat(100)
    frame = pd.DataFrame({"x": rng.normal(size=len(day)) + 5 * (day == 11), "day": [f"day_{i}" for i in day]})
    result = di.drift_test(frame.assign(is_current=day == 11), by="is_current", batch="day")
    assert (result.drifted, result.batches) == (["x"], tuple(f"day_{i}" for i in range(12)))
    with pytest.raises(di.DataError, match="must be True or 'current'"):
        di.drift_test(frame.assign(period=np.where(day == 11, "a", "b")), by="period", batch="day")
