from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dask_distinf as di
from dask_distinf.matrices import column_scaling, tails
from support.layouts import split_evenly, split_sorted
from support.means_data import make_vector_dataset


def find_largest(sums, count):
    return tuple(sorted(np.argsort(-sums)[:count]))


def search_by_brute_force(X, method, centered):
    """Return, by brute force, the choices that `method` makes for a 3 x 2 block. The last is the block."""
    if method == "scan":
        blocks = [(i, j) for i in combinations(range(len(X)), 3) for j in combinations(range(X.shape[1]), 2)]
        return [max(blocks, key=lambda block: sum(X[i, j] for i in block[0] for j in block[1]))]
    rows = find_largest(X.sum(axis=1), 3)
    if method == "sum":
        return [(rows, find_largest((X[list(rows)] if centered else X).sum(axis=0), 2))]
    path = []
    while len(path) < 2 or path[-1] != path[-2]:
        path.append((rows, find_largest(X[list(rows)].sum(axis=0), 2)))
        rows = find_largest(X[:, list(path[-1][1])].sum(axis=1), 3)
    return path


@pytest.mark.parametrize("method", ["greedy", "scan", "sum"])
@pytest.mark.parametrize("sigma", [1.0, None])
def test_p_values_equal_those_from_rerunning_the_search_along_the_line(rng, method, sigma):
    for _ in range(2 if method == "scan" else 12):
        X = rng.normal(size=(8, 4) if method == "scan" else (25, 6))
        result = di.submatrix_test(split_evenly(pd.DataFrame(X), 2), (3, 2), method=method, sigma=sigma)
        X = X if sigma else stats.zscore(X, ddof=1)
        choices = search_by_brute_force(X, method, not sigma)
        line = np.zeros_like(X)
        assert (result.rows, tuple(map(int, result.columns))) == choices[-1]
        line[np.ix_(*choices[-1])] = 1
        contrast = line if sigma else line - line.mean(axis=0)
        line = contrast if sigma else contrast @ np.corrcoef(X.T)
        std = np.sqrt(np.sum(contrast * line))
        z = (X * contrast).sum() / std
        line = line / std
        ends = []
        for outside in (-20.0, 20.0):
            inside = 0.0
            for _ in range(32):
                middle = (inside + outside) / 2
                inside, outside = (
                    (middle, outside)
                    if search_by_brute_force(X + middle * line, method, not sigma) == choices
                    else (inside, middle)
                )
            ends.append(z + inside)
        assert result.pvalue == pytest.approx(stats.truncnorm.sf(z, *ends), rel=1e-4)


@pytest.mark.parametrize("options", [{"method": "scan"}, {"method": "sum"}, {"starts": 3}])
def test_p_values_are_uniform_on_noise(rng, options):
    results = [di.submatrix_test(rng.normal(size=(40, 6)), (4, 2), sigma=1, **options) for _ in range(200)]
    assert stats.kstest([result.pvalue for result in results], "uniform").pvalue > 0.01
    assert 0.91 < np.mean([result.ci_lower < 0 < result.ci_upper for result in results]) < 0.99
    assert np.mean([result.statistic > 1.645 for result in results]) > 0.5  # The naive test mostly rejects.


@pytest.mark.parametrize("method", ["greedy", "scan", "sum"])
def test_result_is_invariant_to_layout_and_units(rng, method, tmp_path):
    frame = pd.DataFrame(rng.normal(size=(200, 6)), columns=list("abcdef")).assign(id=[f"r{i}" for i in range(200)])
    frame.loc[[3, 50, 170], ["b", "e"]] += 8
    rescaled = split_sorted(frame.assign(b=frame.b * 1e8, c=frame.c + 1e9, flat=2.5), "e")
    di.submatrix_test(rescaled, (3, 2), method=method, row_key="id").save(tmp_path / "block.json")
    result = di.load(tmp_path / "block.json")
    expected = di.submatrix_test(frame, (3, 2), method=method, row_key="id")
    assert (set(result.rows), result.columns) == ({"r3", "r50", "r170"}, ("b", "e"))
    pd.testing.assert_frame_equal(result.summary(), expected.summary(), rtol=1e-4)
    assert result.pvalue < 1e-4


def test_positions_count_the_rows_that_were_dropped(rng):
    frame = pd.DataFrame(rng.normal(size=(60, 3)))
    frame.iloc[45] += 9
    frame.iloc[[2, 44], 1] = np.nan
    with pytest.warns(di.MissingValuesWarning):
        assert di.submatrix_test(split_evenly(frame, 3), (1, 3), sigma=1).rows == (45,)


def test_the_entire_matrix_gives_the_z_test(rng):
    X = rng.normal(size=(10, 4))
    assert di.submatrix_test(X, (10, 4), method="sum", sigma=2).pvalue == pytest.approx(
        stats.norm.sf(X.sum() / 160**0.5)
    )


def test_ties_do_not_look_significant(rng):
    results = [di.submatrix_test(rng.integers(3, size=(60, 6)), (4, 2)) for _ in range(60)]
    assert np.mean([result.pvalue < 0.05 for result in results]) < 0.1
    assert np.mean([result.ci_lower < 0 < result.ci_upper for result in results]) > 0.9


@pytest.mark.parametrize(("shape", "error"), [((3, 20), di.LimitError), ((51, 2), di.DataError)])
def test_a_scan_that_is_too_large_is_refused(rng, shape, error):
    with pytest.raises(error):
        di.submatrix_test(rng.normal(size=(50, 40)), shape, method="scan")


def test_a_scan_of_too_many_sets_is_refused_before_any_row_is_read():
    with pytest.raises(di.LimitError, match="method='greedy'"):
        di.submatrix_test(np.full((5, 40), np.inf), (3, 20), method="scan")


@pytest.mark.parametrize("method", ["greedy", "scan", "sum"])
def test_correlated_columns_do_not_look_like_a_block(rng, method):
    tables = (rng.normal(size=(200, 6)) + 2 * rng.normal(size=(200, 1)) for _ in range(200))
    results = [di.submatrix_test(X, (4, 3), method=method) for X in tables]
    assert 0.01 < np.mean([result.pvalue < 0.05 for result in results]) < 0.09


def test_the_wide_path_gives_the_same_result_from_smaller_messages(rng, monkeypatch):
    X = rng.normal(size=(90, 40)) + rng.normal(size=(90, 1))
    X[4, 7] = np.nan
    with pytest.warns(di.MissingValuesWarning):
        narrow = di.submatrix_test(make_vector_dataset(X, [0, 1, 30]), (2, 3))
    monkeypatch.setattr(column_scaling, "_MAX_NARROW_TERMS", 10)
    with pytest.warns(di.MissingValuesWarning):
        wide = di.submatrix_test(make_vector_dataset(X, [0, 1, 30]), (2, 3))
    pd.testing.assert_frame_equal(wide.summary(), narrow.summary())
    assert wide.communication.most_up < narrow.communication.most_up


def test_a_clear_block_takes_four_rounds_and_one_read(rng):
    frame = pd.DataFrame(rng.normal(size=(300, 6))).add_prefix("x")
    reads = []
    frame.iloc[[5, 200], :2] += 9
    rows = split_evenly(frame, 3).map_partitions(lambda part: reads.append(1) or part, meta=frame[:0])
    result = di.submatrix_test(rows, (2, 2))
    assert (result.rows, result.communication.rounds, len(reads)) == ((5, 200), 4, 3)


@pytest.mark.parametrize("distribution", ["lognormal", "standard_t", "chisquare"])
def test_heavy_tails_are_refused_and_not_taken_for_a_block(rng, distribution):
    for _ in range(40):
        with pytest.raises(di.DataError, match="heavier than Gaussian"):
            di.submatrix_test(getattr(rng, distribution)(4, size=(500, 6)), (5, 3))


def test_the_block_itself_is_no_heavy_tail_however_high(rng):
    frame = pd.DataFrame(rng.normal(size=(400, 5)), columns=list("abcde"))
    frame.loc[[9, 300], ["a", "d"]] += [1e9, 50]
    assert di.submatrix_test(split_evenly(frame, 3), (2, 2)).rows == (9, 300)
    with pytest.raises(di.DataError, match="tails of 'd' are heavier"):
        di.submatrix_test(split_evenly(frame.assign(d=np.exp(frame.d.clip(upper=6))), 3), (2, 2))


def test_skewness_and_kurtosis_of_the_other_rows_match_scipy(rng, monkeypatch):
    calls = []
    exceeds_bounds = tails._exceeds_gaussian_bounds
    monkeypatch.setattr(tails, "_exceeds_gaussian_bounds", lambda *shape: calls.append(shape) or exceeds_bounds(*shape))
    frame = pd.DataFrame(rng.normal(size=(300, 5)), columns=list("abcde")).assign(id=range(300))
    frame.loc[[3, 50, 170], ["b", "e"]] += 8
    result = di.submatrix_test(split_sorted(frame, "e"), (3, 2), row_key="id")
    others = frame.drop(index=list(result.rows))[list(result.columns)]
    skewness, excess, n = calls[0]
    np.testing.assert_allclose([skewness, excess], [stats.skew(others), stats.kurtosis(others)])
    assert n == 297
