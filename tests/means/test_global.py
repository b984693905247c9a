from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import dask_distinf as di
from support.layouts import split_at, split_evenly, split_sorted, write_files
from support.means_data import make_vector_dataset


@pytest.fixture
def frame(rng):
    return pd.DataFrame(rng.exponential(size=(20, 30)) - 0.9).add_prefix("x")


def compute_square_trace_by_brute_force(X):
    """The mean of ((a - b)'(c - d))^2 / 4 over all different rows a, b, c, d."""
    a, b, c, d = np.array(list(permutations(range(len(X)), 4))).T
    G = X @ X.T
    return np.mean((G[a, c] - G[a, d] - G[b, c] + G[b, d]) ** 2) / 4


def compute_off_diagonal_gram(X):
    return X @ X.T - np.diag(np.sum(X * X, axis=1))


@pytest.mark.parametrize("method", ["chen_qin", "spatial_sign"])
def test_one_sample_u_statistics_equal_their_definitions(frame, method):
    X = frame.to_numpy() - 0.05
    n = len(frame)
    X = X / np.linalg.norm(X, axis=1, keepdims=True) if method == "spatial_sign" else X
    z = compute_off_diagonal_gram(X).sum() / np.sqrt(2 * n * (n - 1) * compute_square_trace_by_brute_force(X))
    result = di.mean_test(split_sorted(frame, "x0"), 0.05, method=method)
    assert (result.statistic, result.pvalue) == pytest.approx((z, norm.sf(z)))


def test_two_sample_chen_qin_equals_its_definition_far_from_the_origin(frame):
    A = frame[:8].to_numpy()
    B = frame[8:].to_numpy()
    total = compute_off_diagonal_gram(A).sum() / 56 + compute_off_diagonal_gram(B).sum() / 132 - 2 * (A @ B.T).mean()
    variance = (
        compute_square_trace_by_brute_force(A) / 28
        + compute_square_trace_by_brute_force(B) / 66
        + np.sum(np.cov(A.T) * np.cov(B.T)) / 24
    )
    rows = split_sorted((frame + 1e7).assign(g=frame.index >= 8), "g")
    assert di.mean_test(rows, by="g", method="chen_qin").statistic == pytest.approx(total / np.sqrt(variance), 1e-6)


@pytest.mark.parametrize("by", [None, "g"])
def test_pooled_statistics_equal_their_formulas(frame, by):
    X = frame.to_numpy()
    p = 30
    difference = np.sqrt(20) * X.mean(axis=0)
    S = np.cov(X.T)
    df = 19
    if by:
        difference = np.sqrt(8 * 12 / 20) * (X[8:].mean(axis=0) - X[:8].mean(axis=0))
        df = 18
        S = (7 * np.cov(X[:8].T) + 11 * np.cov(X[8:].T)) / 18
        frame = frame.assign(g=frame.index >= 8)
    square = df**2 / ((df + 2) * (df - 1)) * (np.trace(S @ S) - np.trace(S) ** 2 / df)
    r2 = np.sum(S**2 / np.outer(S.diagonal(), S.diagonal()))
    expected = {
        "bai_saranadasa": (difference @ difference - np.trace(S)) / np.sqrt(2 * (df + 1) / df * square),
        "srivastava_du": (difference**2 @ (1 / S.diagonal()) - df * p / (df - 2))
        / np.sqrt(2 * (r2 - p * p / df) * (1 + r2 / p**1.5)),
    }
    for method, z in expected.items():
        for rows in (split_sorted(frame, "x0"), di.moments(frame, by)):
            assert di.mean_test(rows, by=by, method=method).statistic == pytest.approx(z)


def test_divide_and_conquer_statistics_equal_their_formulas(rng):
    p = 3
    X = rng.normal(size=(200, p))
    cuts = [2, 30, 30, 120]
    parts = [part for part in np.split(X, cuts) if len(part)]
    sizes = np.array([len(part) for part in parts[1:]])
    squares = np.array([len(x) * x.mean(0) @ np.linalg.solve(np.cov(x.T), x.mean(0)) for x in parts[1:]])
    centered = squares * (sizes - p - 2) / (sizes - 1) - p
    variances = 2 * p * (sizes - 2) / (sizes - p - 4)
    rows = split_at(pd.DataFrame(X), cuts)
    result = di.mean_test(rows, method="dc_hotelling")
    assert result.statistic == pytest.approx(sizes / variances @ centered / np.sqrt(sizes**2 @ (1 / variances)))
    grams = [compute_off_diagonal_gram(x / np.linalg.norm(x, axis=1, keepdims=True)) for x in parts]
    result = di.mean_test(rows, method="dc_spatial_sign", check_layout=False)
    assert result.statistic == pytest.approx(sum(map(np.sum, grams)) / np.sqrt(2 * sum(np.sum(G**2) for G in grams)))
    assert result.communication.rounds == 1
    assert result.communication.most_up == 40


@pytest.mark.parametrize("method", ["dc_hotelling", "dc_spatial_sign"])
def test_divide_and_conquer_refuses_sorted_rows_until_repartitioned(rng, method):
    rows = split_sorted(pd.DataFrame(rng.normal(size=(600, 3)), columns=list("abc")), "b")
    with pytest.raises(di.LayoutError, match="column 'b'"):
        di.mean_test(rows, method=method)
    assert di.mean_test(rows, method=method, check_layout=False).pvalue < 1e-10
    assert di.mean_test(di.deal(rows, 4), method=method).pvalue > 0.01


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize("parts", [[0, 1, 4, 60, 300], 55])
def test_bracket_converges_to_hotelling_on_any_layout(rng, by, parts):
    X = rng.standard_t(5, size=(600, 12)) @ rng.normal(size=(12, 12)) + 0.1
    X = X[X[:, 0].argsort()]
    groups = {"g": rng.random(600) < 0.3} if by else {}
    exact = di.mean_test(make_vector_dataset(X, **groups), by=by, method="hotelling")
    tight = di.mean_test(make_vector_dataset(X, parts, **groups), by=by, method="bracketed")
    early = di.mean_test(make_vector_dataset(X, parts, **groups), by=by, method="bracketed", early_stop=True)
    assert tight.statistic == pytest.approx(exact.statistic, rel=1e-5)
    assert early.pvalue >= exact.pvalue
    assert (early.pvalue < 0.05) == (exact.pvalue < 0.05)
    assert early.communication.rounds <= tight.communication.rounds


@pytest.mark.parametrize("method", ["bracketed", "buckets", "chen_qin", "srivastava_du"])
def test_redundant_columns_are_excluded_and_changed_constant_rejects(rng, method):
    frame = pd.DataFrame(rng.normal(size=(600, 5))).add_prefix("x").assign(g=rng.random(600) < 0.5)
    clean = di.mean_test(split_evenly(frame, 3), by="g", method=method)
    result = di.mean_test(split_evenly(frame.assign(flat=-0.0018, twin=-3 * frame.x1), 3), by="g", method=method)
    assert result.pvalue == pytest.approx(clean.pvalue, rel=1e-4)
    assert list(result.set_aside) == ["flat", "twin"]
    assert di.mean_test(frame.assign(moved=0.5 * frame.g), by="g", method=method).pvalue == 0


def test_buckets_with_a_row_key_do_not_depend_on_layout_or_units(rng):
    frame = pd.DataFrame(rng.normal(size=(200, 510))).add_prefix("x")
    frame = frame.assign(key=np.arange(200), g=rng.random(200) < 0.4, kind=rng.choice(list("abc"), 200))
    moved = split_sorted(frame.assign(x0=frame.x0 * 1e8, x1=frame.x1 + 1e9), "kind")
    first, second = (di.mean_test(rows, by="g", row_key="key") for rows in (frame, moved))
    assert first.method == "buckets"
    assert "511 features" in first.notes[0]
    assert second.pvalue == pytest.approx(first.pvalue, rel=1e-5)
    pd.testing.assert_frame_equal(first.summary(), di.mean_test(frame.drop(columns="key"), by="g").summary())


@pytest.mark.parametrize("method", ["buckets", "traces"])
def test_traffic_grows_as_p_and_takes_one_round(rng, method):
    small, large = (
        di.mean_test(make_vector_dataset(rng.normal(size=(90, p)), 3), method=method).communication for p in (100, 400)
    )
    assert large.rounds == 1
    assert large.bytes_up < 4.1 * small.bytes_up


def test_a_parquet_vector_column_is_a_block_of_features(rng, tmp_path):
    X = rng.normal(size=(300, 600)).astype(np.float32)
    X[150:, 7] += 3
    frame = pd.DataFrame({"embedding": [None, *X[1:]], "week": np.repeat([1, 2], 150), "key": np.arange(300)})
    rows = di.read_parquet(write_files(tmp_path, [frame[:100], frame[100:]]))
    with pytest.warns(di.MissingValuesWarning, match="1 in 'embedding'"):
        result = di.mean_test(rows, by="week", row_key="key")
    plain = di.mean_test(pd.DataFrame(X).join(frame[["week", "key"]])[1:], by="week", row_key="key")
    assert (result.method, result.communication.rounds) == ("buckets", 1)
    assert result.statistic == pytest.approx(plain.statistic)
    assert result.pvalue < 0.001
    assert result.summary().p_adjusted.idxmin() == "embedding[7]"


@pytest.mark.parametrize(
    "method", ["chen_qin", "spatial_sign", "buckets", "traces", "bracketed", "dc_hotelling", "dc_spatial_sign"]
)
def test_every_method_runs_on_a_dask_cluster_with_text_nulls_and_sites(rng, client, tmp_path, method):
    frame = pd.DataFrame({"x": rng.normal(size=300), "kind": rng.choice(["a", "b"], 300), "site": np.arange(300) % 3})
    frame.loc[5, "x"] = np.nan
    options = {"mu0": {"x": 0, "kind=b": 0.5}, "method": method, "machine": "site"}
    with pytest.warns(di.MissingValuesWarning):
        local, distributed = (di.mean_test(rows, **options) for rows in (frame, split_at(frame, [0, 100])))
    distributed.save(tmp_path / "test.json")
    assert di.load(tmp_path / "test.json").pvalue == pytest.approx(local.pvalue)
    assert local.pvalue > 0.01
    assert (distributed.tally.used, distributed.communication.machines) == (299, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "spatial_sign", "by": "x0"},
        {"method": "hotelling", "block_rows": 5},
        {"early_stop": True},
        {"method": "traces", "row_key": "x0"},
        {"method": "buckets", "weights": "x0"},
        {"row_key": "x0", "cluster": "x1"},
        {"row_key": "x0", "weights": "x1"},
        {"method": "clustered"},
        {"method": "welch", "cluster": "x0"},
        {"weight_type": "frequency"},
        {"check_layout": False},
    ],
)
def test_options_that_would_be_ignored_are_refused(frame, options):
    with pytest.raises(di.ParameterError):
        di.mean_test(frame, **options)
