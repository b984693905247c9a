import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

import dask_distinf as di
from dask_distinf.summaries.design import choose_design


def get_exclusions(frame, **options):
    return choose_design(di.moments(frame), frame.columns, **options).set_aside


@given(powers=st.lists(st.integers(-8, 8), min_size=7, max_size=7), order=st.permutations(range(7)))
def test_exclusions_do_not_depend_on_units_or_column_order(powers, order):
    a, b, c = np.random.default_rng(0).normal(size=(3, 200))
    frame = pd.DataFrame({"a": a, "fixed": -0.0018, "b": b, "copy": 3 - a, "sum": a + b, "zero": 0.0, "c": c})
    assert get_exclusions((frame * 10.0 ** np.array(powers)).iloc[:, order]) == {
        "fixed": "constant",
        "copy": "duplicate of a",
        "sum": "combination of other columns",
        "zero": "constant",
    }


def test_nearly_collinear_column_is_retained(rng):
    start = 1.7e9 + rng.uniform(0, 3e7, 1000)
    assert get_exclusions(pd.DataFrame({"start": start, "end": start + rng.exponential(300, 1000)})) == {}


def test_wide_table_excludes_only_constants_and_duplicates(rng):
    frame = pd.DataFrame(rng.normal(size=(10, 30))).add_prefix("x").assign(fixed=1, copy=lambda d: d.x3)
    assert get_exclusions(frame) == {"fixed": "constant", "copy": "duplicate of x3"}


def test_constant_is_retained_without_intercept(rng):
    assert get_exclusions(pd.DataFrame({"one": 1, "zero": 0, "x": rng.normal(size=9)}), centered=False) == {
        "zero": "constant"
    }


def test_the_first_level_in_sorted_order_is_the_reference():
    frame = pd.DataFrame({"city": ["b", "a", "c", "a"], "n": pd.Categorical([10, 2, 2, 10]), "only": "x"})
    design = choose_design(di.moments(frame), frame.columns)
    assert [term.name for term in design.candidates] == ["city=b", "city=c", "n=10"]
    assert design.level_fractions == {"city=b": 0.25, "city=c": 0.25, "n=10": 0.5}
    assert design.set_aside["only"] == "constant"


def test_two_features_of_one_name_are_refused():
    with pytest.raises(di.DataError, match="both be called 'c=b'"):
        get_exclusions(pd.DataFrame({"c": ["a", "b", "b"], "c=b": [1, 2, 4]}))


def test_bins_are_named_as_pandas_prints_them():
    frame = pd.DataFrame({"age": pd.cut([1, 5, 7], [0, 4, 8])})
    assert list(di.moments(frame).cov().columns) == ["age=(0, 4]", "age=(4, 8]"]
