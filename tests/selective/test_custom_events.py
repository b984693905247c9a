import numpy as np
import pytest
from pandas.testing import assert_frame_equal
from scipy import stats

import dask_distinf as di
from support.layouts import split_sorted
from tests.selective.cases import make_regression


def test_each_event_form_gives_truncated_normal():
    z = [5.0, 4.0]
    cov = 4 * np.eye(2)
    first = [1, 0]
    one_side = 2 * stats.truncnorm.sf(2.5, 2, np.inf)
    assert di.selective_test(z, cov, first, A=[[-1, 1]], b=[0]).pvalue == pytest.approx(one_side)
    assert di.selective_test(z, cov, first, rule=np.argmax).pvalue == pytest.approx(one_side)
    by_size = di.selective_test(z, cov, first, quadratic=[(np.diag([-1, 1]), [0, 0], 0)], confidence_level=0.9)
    by_rule = di.selective_test(z, cov, first, rule=lambda z: np.abs(z).argmax(), confidence_level=0.9)
    assert by_size.pvalue == pytest.approx(one_side / 2)
    assert by_size.confidence_interval == pytest.approx(by_rule.confidence_interval)
    at_end = di.selective_test(z, cov, first, rule=lambda z: np.abs(z).argmax(), null=by_size.confidence_interval[0])
    assert at_end.pvalue == pytest.approx(0.1)


def test_larger_group_has_uniform_chi_p_value(rng):
    cov = np.kron(np.eye(2), [[1, 0.5], [0.5, 2]])
    p_values = []
    for z in rng.multivariate_normal(np.zeros(4), cov, 400):
        form = np.diag([-1.0, -1, 1, 1]) * np.sign(z[:2] @ z[:2] - z[2:] @ z[2:])
        p_values.append(
            di.selective_test(z, cov, np.eye(4)[form.diagonal() < 0], quadratic=[(form, np.zeros(4), 0)]).pvalue
        )
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"A": [[1, -1]], "b": [0]}, "do not meet"),
        ({"A": [[1, -1, 0]], "b": [0]}, r"shape \(any, 2\)"),
        ({"A": [[-1, 1]]}, "given together"),
        ({"A": [[-1, np.nan]], "b": [0]}, "finite"),
        ({"contrast": [[1, 0], [2, 0]]}, "positive definite"),
        ({"contrast": np.eye(2), "alternative": "less"}, "no sides"),
    ],
)
def test_invalid_event_is_refused(options, reason):
    with pytest.raises(di.DistInfError, match=reason):
        di.selective_test([5, 4], np.eye(2), **{"contrast": [1, 0]} | options)


def test_custom_rule_equals_built_in_rule(rng, tmp_path):
    frame = split_sorted(make_regression(rng, 200, 5, [0.4, -0.3], is_heteroskedastic=True), "y")
    custom = di.SelectiveCustom(rule=lambda z, gram: z.index[np.argsort(-np.abs(z.to_numpy()))[:2]]).fit(frame, "y")
    assert_frame_equal(custom.summary(), di.SelectiveScreening(k=2).fit(frame, "y").summary(), rtol=1e-5)
    custom.save(tmp_path / "fit.json")
    assert_frame_equal(di.load(tmp_path / "fit.json").summary(), custom.summary())


def test_constraints_equal_built_in_rule(rng, tmp_path):
    frame = make_regression(rng, 200, 3, [0.4]) * [1, 5, 0.1, 1]
    competitors = np.eye(3)[1:]
    A = np.concatenate([competitors, -competitors]) - np.eye(3)[0]
    custom = di.SelectiveCustom(features=["x0"], A=A, b=np.zeros(4)).fit(frame, "y")
    assert_frame_equal(custom.summary(), di.SelectiveScreening(k=1, condition="signs").fit(frame, "y").summary())
    custom.save(tmp_path / "fit.json")
    np.testing.assert_array_equal(di.load(tmp_path / "fit.json").A, A)
