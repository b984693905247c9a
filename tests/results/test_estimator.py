"""What all estimators share: their options, and learning in increments."""

import inspect
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import is_classifier, is_regressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_html_repr

import dask_distinf as di
from dask_distinf.base.estimator import Estimator
from support.methods import make_rows


def test_grid_search_tunes_an_estimator_inside_a_pipeline():
    frame = make_rows()
    pipeline = make_pipeline(StandardScaler(), di.SelectiveLasso())
    search = GridSearchCV(pipeline, {"selectivelasso__alpha": [5.0, 0.01]}, cv=2, error_score="raise")
    search.fit(frame[["a", "b"]], frame.y)
    assert repr(search.best_estimator_[-1]) == "SelectiveLasso(alpha=0.01)"
    assert "SelectiveLasso" in estimator_html_repr(search)


def test_scikit_learn_tells_regressors_from_classifiers():
    estimators = di.SelectiveLasso(), di.IsotonicRegression(), di.LinearDiscriminant()
    assert [(is_regressor(each), is_classifier(each)) for each in estimators] == [(1, 0), (1, 0), (0, 1)]


def test_misspelled_option_is_refused_when_it_is_set():
    with pytest.raises(di.ParameterError, match="Did you mean 'alpha'"):
        di.SelectiveLasso().set_params(alfa=1)


@pytest.mark.parametrize(
    ("make", "target"), [(lambda: di.SelectiveLasso(noise="constant"), "y"), (lambda: di.LinearDiscriminant(), "late")]
)
def test_target_of_each_batch_may_have_any_name_or_none(make, target):
    frame = make_rows()
    X = frame[["a", "b"]]
    y = frame[target].mask(frame.index == 500)
    fit = make()
    with pytest.warns(di.MissingValuesWarning):
        expected = make().fit(X, y)
    fit.partial_fit(X[:1], y[:1]).partial_fit(X[1:300], y[1:300].to_numpy())
    with pytest.warns(di.MissingValuesWarning):
        fit.partial_fit(X[300:], pd.Series(y[300:], name="label"))
    assert (fit.target_, fit.tally_) == (target, expected.tally_)
    assert_allclose(fit.coef_, expected.coef_)


def test_missing_attribute_says_why_it_is_missing():
    fit = di.SelectiveLasso().fit(np.array(make_rows()[["a", "b"]]), make_rows().y)
    with pytest.raises(AttributeError, match="fitted on an array"):
        _ = fit.feature_names_in_


PUBLIC_CALLABLES = [
    value
    for value in (getattr(di, name) for name in di.__all__)
    if inspect.isfunction(value) or (isinstance(value, type) and issubclass(value, Estimator))
]


@pytest.mark.parametrize("public", PUBLIC_CALLABLES, ids=lambda public: public.__name__)
def test_docstring_describes_every_parameter(public):
    entries = re.findall(r"^([\w, ]+?)(?: : .*)?$", inspect.getdoc(public), flags=re.MULTILINE)
    described = {name for entry in entries for name in entry.split(", ")}
    assert set(inspect.signature(public).parameters) - described == set()
