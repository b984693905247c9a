"""Ordinary inputs that break other packages, against every public method."""

import decimal
from functools import cache
from html.parser import HTMLParser

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import dask_distinf as di
from support.layouts import split_at, split_sorted, write_files
from support.methods import ESTIMATORS, METHODS, MULTIVARIATE, make_rows

every_method = pytest.mark.parametrize("name", METHODS)
every_multivariate = pytest.mark.parametrize("name", [*MULTIVARIATE, "mean_test-by"])
every_regressor = pytest.mark.parametrize("name", [name for name in MULTIVARIATE if METHODS[name].target == "y"])
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::dask_distinf.ExcludedFeaturesWarning")


@cache
def fit_clean_rows(name):
    return METHODS[name](make_rows())


def assert_same(result, name, rtol=1e-5):
    assert_frame_equal(result.summary(), fit_clean_rows(name).summary(), rtol=rtol, atol=1e-9)
    if hasattr(result, "pvalue"):
        assert result.pvalue == pytest.approx(fit_clean_rows(name).pvalue, rel=rtol)


@every_method
@settings(max_examples=4)
@given(cuts=st.lists(st.integers(0, 600), min_size=1, max_size=6), by=st.sampled_from(["y", "late", "shop", "a"]))
def test_any_split_of_sorted_rows_gives_the_same_result(name, cuts, by):
    assert_same(METHODS[name](split_at(make_rows().sort_values(by), sorted(cuts))), name)


@every_method
def test_empty_and_one_row_partitions_and_classes_that_a_partition_lacks(name):
    assert_same(METHODS[name](split_sorted(make_rows(), ["late", "shop"])), name)


@pytest.fixture(scope="module")
def heterogeneous_directory(tmp_path_factory):
    """Types that differ by file, categories that differ by file, Spark's leftovers and an empty file."""
    frame = make_rows().sort_values("shop")
    types = [
        {"a": "float32", "c": "int8", "shop": "category"},
        {"c": "float64", "flag": "boolean", "late": "float64"},
        {"a": "double[pyarrow]", "c": "Int64", "shop": "category", "late": "int8"},
    ]
    parts = [frame[200 * i : 200 * i + 200].astype(dtypes) for i, dtypes in enumerate(types)]
    parts[1]["a"] = [decimal.Decimal(f"{value:.4f}") for value in parts[1].a]
    directory = tmp_path_factory.mktemp("untidy")
    write_files(directory, [frame[:0], *parts])
    write_files(directory / "_temporary", parts)
    (directory / "_SUCCESS").touch()
    (directory / "part-2.parquet").rename(directory / "part-2")
    return directory


@every_method
def test_heterogeneous_directory_gives_the_same_result(name, heterogeneous_directory):
    assert_same(METHODS[name](di.read_parquet(heterogeneous_directory)), name)


@pytest.mark.parametrize("name", ["SelectiveLasso", "LinearDiscriminant", "mean_test-by", "GLM-binomial"])
def test_cluster_of_processes_gives_the_same_result(name, heterogeneous_directory, client):
    assert_same(METHODS[name](di.read_parquet(heterogeneous_directory)), name)


def test_thousand_tiny_files_give_the_same_result(tmp_path):
    frame = make_rows(1000)
    write_files(tmp_path, [frame[i : i + 1] for i in range(1000)])
    method = METHODS["SelectiveLasso"]
    assert_frame_equal(
        method(di.read_parquet(tmp_path), noise="constant").summary(), method(frame, noise="constant").summary()
    )


@every_multivariate
def test_offsets_and_units_change_no_selection_or_p_value(name):
    frame = make_rows().assign(
        a=lambda d: d.a + 1e9, b=lambda d: d.b * 1e-8, c=lambda d: d.c * 1e8, y=lambda d: d.y * 1e-6
    )
    result = METHODS[name](split_sorted(frame, "a"))
    expected = fit_clean_rows(name)
    actual, table = (
        each.summary().drop(["intercept", "Intercept", "(intercept)"], errors="ignore") for each in (result, expected)
    )
    assert list(actual.index) == list(table.index)
    if "p_value" in table:
        assert_allclose(actual.p_value, table.p_value, rtol=1e-3, atol=1e-9)
    if name in ESTIMATORS:
        units = np.array([{"b": 1e8, "c": 1e-8}.get(term, 1) for term in result.coef_names_]) * (
            1e-6 if METHODS[name].target == "y" else 1
        )
        assert_allclose(result.coef_ / units, expected.coef_, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("name", MULTIVARIATE)
def test_constant_and_repeated_columns_are_excluded_by_name(name):
    extra = {"fixed": -0.0018, "zero": 0.0, "nil": 0, "copy": lambda d: d.b, "north": lambda d: d.shop == "north"}
    result = METHODS[name](split_sorted(make_rows().assign(**extra), "y"), extra)
    assert set(result.set_aside_) == set(extra)
    assert_frame_equal(result.summary().drop(list(extra), errors="ignore"), fit_clean_rows(name).summary(), rtol=1e-5)


@every_method
def test_category_that_a_filter_removed_is_no_level(name):
    removed_rows = make_rows(50, seed=1).assign(shop="attic", late=7)
    frame = split_at(pd.concat([removed_rows, make_rows()]).astype({"shop": "category"}), [100])
    if METHODS[name].target == "late" and "GLM" not in name:
        frame = frame.astype({"late": pd.CategoricalDtype([0, 1, 7])})
    assert_same(METHODS[name](frame[frame.shop != "attic"]), name)


@pytest.mark.parametrize("name", [name for name in METHODS if not name.startswith("mean_test")])  # See tests/means.
def test_rows_with_nulls_are_left_out_and_counted(name):
    method = METHODS[name]
    incomplete = make_rows(9, seed=1).astype({"late": float})
    incomplete.loc[:4, "a"] = np.nan
    incomplete.loc[3:, method.target or "b"] = np.nan
    frame = split_at(pd.concat([incomplete, make_rows()]), [9, 300])
    with pytest.warns(di.MissingValuesWarning, match="5 in 'a'"):
        result = method(frame)
    assert_same(result, name)
    tally = result.describe().tally
    assert (tally.used, tally.left_out, tally.missing) == (600, 9, {"a": 5, method.target or "b": 6})
    with pytest.raises(di.DataError, match="'a'"):
        method(frame, nan_policy="raise")


@every_method
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda frame: frame.assign(a=np.nan), "every value of 'a' is null"),
        (lambda frame: frame.assign(a=None), "every value of 'a' is null"),
        (lambda frame: frame[:0], "no rows"),
        (lambda frame: frame.assign(a=frame.a.mask(frame.index == 5, np.inf)), "'a' holds an infinite"),
        (lambda frame: frame.assign(a=pd.Timestamp("2027-01-01")), "'a' holds dates or times"),
    ],
    ids=["nan", "none", "empty", "infinite", "timestamp"],
)
def test_unusable_rows_get_an_error_that_names_the_cause(name, corrupt, message):
    with pytest.raises(di.DataError, match=message):
        METHODS[name](corrupt(make_rows()))


@every_multivariate
def test_id_column_is_refused_by_name(name):
    frame = make_rows(100_000).assign(id=lambda d: d.index.astype(str))
    with pytest.raises(di.LimitError, match="'id'.*leave it out"):
        METHODS[name](frame, ["id"])


@every_method
def test_number_column_that_is_text_in_one_file_is_named(name, tmp_path):
    write_files(tmp_path, [make_rows(), make_rows().astype({"a": str})])
    for read in di.read_parquet, dd.read_parquet:
        with pytest.raises(di.DataError, match=r"'a' is .*string in .*part-1\.parquet"):
            METHODS[name](read(tmp_path))
    with pytest.raises(di.DataError, match="'a' should hold numbers, but holds text in partition 1"):
        METHODS[name](dd.read_parquet(tmp_path).assign(b=1.0))


# The methods that refuse more columns than rows, each with the method that its error recommends.
WIDE_REFUSALS = {
    "SelectiveSubset": "SelectiveStepwise",
    "CovarianceTest": "SelectiveLasso",
    "Knockoffs": "SelectiveLasso",
    "SimultaneousIntervals": "SelectiveLasso",
    "LinearDiscriminant": "SparseLinearDiscriminant",
    "GLM": "SelectiveLasso",
    "GLM-binomial": "SelectiveLasso",
    "QuantileRegression": "SelectiveLasso",
}


def fit_wide_table(name, rng):
    noise = pd.DataFrame(rng.normal(size=(40, 60))).add_prefix("x")
    return METHODS[name](pd.concat([make_rows(40).eval("y = y + 3 * a"), noise], axis=1), noise.columns)


@pytest.mark.parametrize("name", [name for name in [*MULTIVARIATE, "mean_test-by"] if name not in WIDE_REFUSALS])
def test_more_columns_than_rows_give_finite_results(name, rng):
    table = fit_wide_table(name, rng).summary()
    assert "a" in table.index
    assert np.isfinite(table.select_dtypes("number")).all(axis=None)


@pytest.mark.parametrize(("name", "recommended"), WIDE_REFUSALS.items())
def test_refusal_of_more_columns_than_rows_names_a_suitable_method(name, recommended, rng):
    with pytest.raises(di.DistInfError, match=recommended):
        fit_wide_table(name, rng)


@every_regressor
def test_exactly_linear_target_is_fitted(name):
    fit = METHODS[name](make_rows().eval("y = 2 * a - b"))
    assert_allclose(fit.predict(make_rows()), make_rows().eval("2 * a - b"), atol=1e-3)


@every_regressor
def test_constant_target_is_refused(name):
    with pytest.raises(di.DataError, match="'y' is constant"):
        METHODS[name](make_rows().assign(y=1.5))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_saved_rule_predicts_the_same_on_every_kind_of_input(name, tmp_path):
    fit_clean_rows(name).save(tmp_path / "rule.json")
    rule = di.load(tmp_path / "rule.json")
    new = make_rows(50, seed=2)
    assert_frame_equal(rule.summary(), fit_clean_rows(name).summary())
    options = fit_clean_rows(name).get_params()  # A saved file holds no code.
    assert rule.get_params() == {option: None if callable(value) else value for option, value in options.items()}
    lazy = rule.predict(split_at(new, [0, 20]))
    assert isinstance(lazy, dd.Series)
    assert_allclose(lazy.compute().astype(float), fit_clean_rows(name).predict(new))
    unseen = new.assign(shop="never seen")
    assert_allclose(rule.predict(unseen), fit_clean_rows(name).predict(unseen))
    assert pd.isna(rule.predict(new.assign(a=np.nan))).all()


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}

    def handle_data(self, text):
        self.text += text


@pytest.mark.parametrize("name", [*MULTIVARIATE, "mean_test-by", "estimate_mean"])
def test_special_characters_stay_text_in_tables_and_reports(name, tmp_path):
    column = '<script>a "é" b</script>'
    level = "w'; DROP <img src=x onerror=1>"
    frame = METHODS[name].select_columns(make_rows().replace({"west": level})).rename(columns={"a": column})
    result = METHODS[name].fit(frame)
    result.report(tmp_path / "report.html")
    assert column in result.summary().index
    for page in ParsedPage((tmp_path / "report.html").read_text("utf-8")), ParsedPage(result._repr_html_()):
        assert column in page.text
        assert not page.tags & {"script", "img", "link", "src", "href", "onerror"}


@pytest.mark.parametrize("name", ["SelectiveLasso", "DebiasedLasso", "SparseLinearDiscriminant"])
def test_over_a_million_features_are_refused_before_any_round(name):
    frame = pd.DataFrame({"v": list(np.zeros((3, 1_000_001), dtype=np.int8)), "y": [0, 1, 1]})
    with pytest.raises(di.LimitError, match="1,000,001 features"):
        METHODS[name].make().fit(frame, "y")
