from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import ttest_ind

import dask_distinf as di
from support.calibration import assert_error_rate
from support.glm_data import FAMILIES, build_design_matrix, build_statsmodels, draw_table
from support.layouts import split_evenly, split_sorted


def compute_bell_mccaffrey(X, y, clusters):
    """Return the CR2 standard errors and their degrees of freedom, from the dense hat matrix."""
    influence = np.linalg.pinv(X)
    annihilator = np.eye(len(X)) - X @ influence
    maps = []
    for cluster in np.unique(clusters):
        rows = clusters == cluster
        eigenvalues, eigenvectors = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
        maps.append(influence[:, rows] @ (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T @ annihilator[rows])
    products = np.einsum("gki,hki->kgh", maps, maps)
    df = np.trace(products, axis1=1, axis2=2) ** 2 / (products**2).sum(axis=(1, 2))
    return np.linalg.norm(np.array(maps) @ y, axis=0), df


@pytest.mark.parametrize("cluster_size", [1, 6])
def test_errors_and_df_are_close_to_exact_bell_mccaffrey(rng, cluster_size):
    clusters = np.arange(60).repeat(cluster_size)
    frame = pd.DataFrame({"x": rng.normal(size=60)[clusters], "z": rng.normal(size=len(clusters))})
    frame = frame.assign(rare=clusters < 4, id=clusters)
    frame["y"] = rng.uniform(-1, 1, 60)[clusters] + rng.uniform(-0.3, 0.3, len(clusters))
    X = build_design_matrix(frame.astype(float), ["x", "z", "rare"]).to_numpy()
    std_errors, df = compute_bell_mccaffrey(X, frame.y.to_numpy(), clusters)
    fit = di.GLM(cluster="id").fit(split_sorted(frame, "y"), "y")
    assert (0.97 * std_errors < fit.std_errors_).all()
    np.testing.assert_allclose(fit.std_errors_[:3], std_errors[:3], rtol=0.1)
    assert (fit.df_ <= 1.05 * df).all()
    assert fit.df_[3] == pytest.approx(df[3], rel=0.15)


def test_two_equal_groups_get_df_of_welch_test():
    frame = pd.DataFrame({"arm": np.repeat([0, 1], 10), "y": np.tile([-1.0, 1.0], 10) + np.repeat([0, 1], 10)})
    assert di.GLM().fit(frame, "y").df_[1] == pytest.approx(ttest_ind(frame.y[:10], frame.y[10:], equal_var=False).df)


@pytest.mark.parametrize("family", FAMILIES)
def test_large_sample_errors_are_close_to_hc1(rng, family):
    frame = draw_table(rng, 20_000, family)
    expected = build_statsmodels(frame, family, ["a", "b", "g"]).fit(cov_type="HC1", disp=0)
    np.testing.assert_allclose(di.GLM(family=family).fit(frame, "y").std_errors_, expected.bse, rtol=3e-3)


@pytest.mark.parametrize("width", [3, 20])
def test_skipping_negligible_rows_changes_intervals_by_under_one_thousandth(rng, monkeypatch, width):
    frame = pd.DataFrame(rng.normal(size=(60_000, width))).add_prefix("x")
    frame["x1"] = (np.arange(60_000) < 4).astype(float)
    frame["x2"] = np.exp(2 * frame.x2)
    if width == 3:
        frame["shop"] = np.where(np.arange(60_000) % 9000, rng.choice(list("abc"), 60_000), "rare")
    frame["y"] = rng.standard_t(4, 60_000) * (1 + np.abs(frame.x0))
    actual = di.GLM().fit(split_evenly(frame, 3), "y").summary()
    monkeypatch.setattr("dask_distinf.models.covariance.rows.NEGLIGIBLE_LEVERAGE", 0.0)
    expected = di.GLM().fit(frame, "y").summary()
    np.testing.assert_allclose(actual.ci_upper - actual.ci_lower, expected.ci_upper - expected.ci_lower, rtol=1e-3)


@pytest.mark.parametrize("level_size", [2, 3, 5])
def test_rare_levels_with_high_variance_are_covered(rng, level_size):
    levels = np.r_[np.full(3000, "common"), np.char.add("rare", np.arange(100).astype(str)).repeat(level_size)]
    frame = pd.DataFrame({"shop": levels})
    rejections = [
        di.GLM().fit(frame, rng.normal(size=len(frame)) * np.where(levels == "common", 1, 5)).summary().p_value[1:]
        < 0.05
        for _ in range(10)
    ]
    assert_error_rate(rejections, min_rate=0.02)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_single_row_levels_keep_their_size_where_hc1_fails(rng, family):
    frame = pd.DataFrame({"shop": [f"rare{index}" for index in range(100)] + ["common"] * 1000})
    targets = [rng.poisson(40 * rng.gamma(40, 1 / 40, len(frame))) for _ in range(10)]
    rejections = [di.GLM(family=family).fit(frame, y).summary().p_value[1:] < 0.05 for y in targets]
    assert_error_rate(rejections, min_rate=0.02)
    assert (di.GLM(family=family, noise="hc1").fit(frame, targets[0]).summary().p_value < 0.05).mean() > 0.3


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_levels_with_few_events_keep_their_size(rng, family):
    """One event where 0.1 are expected has a z-score above 2, and occurs in one level of ten."""
    frame = pd.DataFrame({"shop": [f"rare{index % 100}" for index in range(5000)] + ["common"] * 45_000})
    with pytest.warns(di.SeparationWarning):
        tables = [di.GLM(family=family).fit(frame, rng.random(len(frame)) < 0.002).summary() for _ in range(7)]
    assert_error_rate([table.p_value[1:] < 0.05 for table in tables], min_rate=0)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_rate_weighted_by_trials_keeps_its_size(rng, family):
    rejections = []
    for _ in range(100):
        trials = rng.integers(50, 500, 300)
        frame = pd.DataFrame(rng.normal(size=(300, 8))).assign(trials=trials, rate=rng.binomial(trials, 0.2) / trials)
        rejections.append(di.GLM(family=family, weights="trials").fit(frame, "rate").summary().p_value[1:] < 0.05)
    assert_error_rate(rejections, min_rate=0.04)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_cluster_level_features_keep_their_size(rng, family):
    clusters = np.arange(40).repeat(10)
    rejections = []
    for _ in range(100):
        frame = pd.DataFrame(rng.normal(size=(40, 8))[clusters]).assign(id=clusters)
        y = rng.random(400) < expit(rng.normal(size=40)[clusters])
        rejections.append(di.GLM(family=family, cluster="id").fit(frame, y).summary().p_value[1:] < 0.05)
    assert_error_rate(rejections, min_rate=0.03)


def test_unit_effects_clustered_by_unit_get_no_p_value(rng):
    units = np.arange(50).repeat(8)
    frame = pd.DataFrame({"id": units, "unit": units.astype(str), "x": rng.normal(size=400), "y": rng.normal(size=400)})
    fit = di.GLM(cluster="id").fit(split_evenly(frame, 3), "y")
    table = fit.summary()
    assert list(table.dropna().index) == ["x"]
    assert np.isinf(table.drop("x")[["ci_lower", "ci_upper"]]).all(axis=None)
    assert any("no p-value for" in finding for finding in fit.describe().findings)
    demeaned = frame[["x", "y"]] - frame.groupby("id")[["x", "y"]].transform("mean")
    expected = di.GLM(cluster="id").fit(demeaned.assign(id=units), "y").summary()
    assert table.std_error["x"] == pytest.approx(expected.std_error["x"], rel=0.05)


@pytest.mark.parametrize("row_count", [5, 20])
def test_level_inside_one_cluster_gets_no_p_value(rng, row_count):
    clusters = np.arange(50).repeat(20)
    is_rare = np.arange(1000) < row_count
    frame = pd.DataFrame({"rare": is_rare, "id": clusters, "y": 5.0 * (clusters == 0) + rng.normal(size=1000)})
    assert di.GLM(cluster="id", noise="hc1").fit(frame, "y").summary().p_value["rare"] < 1e-9
    assert np.isnan(di.GLM(cluster="id").fit(frame, "y").summary().p_value["rare"])


def test_unit_slopes_clustered_by_unit_keep_their_size(rng):
    units = np.arange(40).repeat(10)
    rejections = []
    for _ in range(20):
        x = rng.normal(size=400)
        frame = pd.DataFrame(x[:, None] * (units[:, None] == np.arange(1, 40))).assign(x=x, id=units)
        rejections.append(di.GLM(cluster="id").fit(frame, rng.normal(size=400)).summary().p_value[1:40] < 0.05)
    assert_error_rate(rejections, min_rate=0)


def test_report_names_errors_dominated_by_extreme_rows(rng):
    frame = draw_table(rng, 2000, "gaussian")
    assert not any("extreme" in finding for finding in di.GLM().fit(frame, "y").describe().findings)
    frame.loc[0, "y"] = 300
    assert any("extreme rows" in finding for finding in di.GLM().fit(frame, "y").describe().findings)


@pytest.mark.parametrize(
    ("make_estimator", "options"),
    [
        (partial(di.SelectiveLasso, alpha=0), {}),
        (partial(di.SelectiveLasso, alpha=0), {"cluster": "id"}),
        (partial(di.SelectiveLasso, alpha=0), {"cluster": "id", "noise": "hc1"}),
        (partial(di.SelectiveLasso, alpha=0), {"noise": "hc1"}),
        (di.DebiasedLasso, {}),
        (di.DebiasedLasso, {"noise": "hc1"}),
        (di.DebiasedLasso, {"cluster": "id"}),
    ],
)
def test_same_model_has_same_errors_in_every_estimator(rng, make_estimator, options):
    clusters = np.arange(12).repeat(50)
    frame = pd.DataFrame({"x": rng.normal(size=12)[clusters] + rng.normal(size=600), "z": rng.exponential(size=600)})
    frame = frame.assign(rare=np.arange(600) % 130 == 0, y=rng.normal(size=12)[clusters] + rng.standard_t(3, 600))
    frame = split_evenly(frame.assign(id=clusters) if "cluster" in options else frame, 3)
    expected = di.GLM(**options).fit(frame, "y").summary()[1:]
    table = make_estimator(**options).fit(frame, "y").summary()
    columns = ["estimate", "std_error", "p_value", "ci_lower", "ci_upper"]
    pd.testing.assert_frame_equal(table.loc[expected.index, columns], expected[columns], rtol=1e-6)


def test_clustered_debiased_lasso_drops_rows_without_a_cluster_and_needs_tall_data(rng):
    frame = pd.DataFrame(rng.normal(size=(300, 3)), columns=["a", "b", "y"]).assign(id=np.arange(300) % 30)
    frame["id"] = frame.id.where(frame.a < 1.5)
    with pytest.warns(di.MissingValuesWarning):
        table = di.DebiasedLasso(cluster="id").fit(frame, "y").summary()
    np.testing.assert_allclose(table.std_error, di.GLM(cluster="id").fit(frame.dropna(), "y").std_errors_[1:])
    wide = pd.DataFrame(rng.normal(size=(40, 30))).assign(id=np.arange(40) % 10)
    with pytest.raises(di.DataError, match="2 rows for each feature"):
        di.DebiasedLasso(cluster="id").fit(wide, rng.normal(size=40))
