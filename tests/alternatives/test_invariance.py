"""No default result depends on the column order, the names of levels or the partitioning."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import dask_distinf as di
from support.layouts import split_at

pytestmark = pytest.mark.filterwarnings("ignore::dask_distinf.errors.ExcludedFeaturesWarning")

ROW_COUNT = 120
SHOPS = ["p", "q", "r", "s"]
CASES = {
    "CovarianceTest": (di.CovarianceTest(), 0),
    "Knockoffs": (di.Knockoffs(fdr=0.4), 6),
    "PoSI": (di.SimultaneousIntervals(), 0),
    "Scheffe": (di.SimultaneousIntervals(), 12),
    "DebiasedLasso, tall": (di.DebiasedLasso(), 0),
    "DebiasedLasso, wide": (di.DebiasedLasso(), 130),
    "LinearDiscriminant": (di.LinearDiscriminant(), 0),
    "SparseLinearDiscriminant": (di.SparseLinearDiscriminant(), 130),
}


def draw_frame(seed, noise_column_count, is_balanced):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, noise_column_count))).add_prefix("noise")
    frame["a"] = rng.normal(size=ROW_COUNT)
    frame["b"] = frame.a + rng.exponential(size=ROW_COUNT)
    frame["plan"] = rng.choice(["free", "paid"], ROW_COUNT)
    frame["shop"] = SHOPS * (ROW_COUNT // 4) if is_balanced else rng.choice(SHOPS, ROW_COUNT, p=[0.4, 0.1, 0.3, 0.2])
    signal = frame.a + (frame.plan == "paid") + 2 * (frame.shop == "p") - (frame.shop == "r")
    return frame.assign(y=signal + (0.5 + frame.a.abs() / 2) * rng.normal(size=ROW_COUNT))


def get_invariant_results(fit, frame, original_names):
    """Return the predictions and the sign-free columns of the summary, by the features' original names."""
    results = {"predictions": fit.predict_proba(frame) if hasattr(fit, "classes_") else fit.predict(frame)}
    table = fit.summary().rename(index=original_names).sort_index()
    if isinstance(fit, di.LinearDiscriminant):  # It is treatment coded.
        table = table[~table.index.str.startswith("shop=")]
    columns = table.columns.intersection(["std_error", "p_value", "p_adjusted", "q_value", "knot", "importance"])
    results["table"] = table[columns]
    results["selected"] = {original_names.get(name, name) for name in getattr(fit, "selected_", [])}
    return results


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=10)
@given(
    seed=st.integers(0, 1000),
    is_balanced=st.booleans(),
    shop_names=st.permutations(SHOPS),
    plan_names=st.permutations(["free", "paid"]),
    cuts=st.lists(st.integers(0, ROW_COUNT), max_size=3).map(sorted),
)
def test_default_result_is_invariant(case, seed, is_balanced, shop_names, plan_names, cuts):
    estimator, noise_column_count = CASES[case]
    frame = draw_frame(seed, noise_column_count, is_balanced)
    if "Discriminant" in case:
        frame["y"] = np.where(frame.y > 1.5, "high", "low")
    expected = get_invariant_results(estimator.fit(frame, "y"), frame, {})

    new_shops = dict(zip(SHOPS, shop_names, strict=True))
    new_plans = dict(zip(["free", "paid"], plan_names, strict=True))
    changed = frame.assign(shop=frame.shop.map(new_shops), plan=frame.plan.map(new_plans))
    changed = changed[np.random.default_rng(seed).permutation(changed.columns)]
    fit = estimator.fit(split_at(changed.sort_values("a"), cuts), "y")
    actual = get_invariant_results(fit, changed, {f"shop={new}": f"shop={old}" for old, new in new_shops.items()})

    np.testing.assert_allclose(actual["predictions"], expected["predictions"], atol=1e-6)
    pd.testing.assert_frame_equal(actual["table"], expected["table"], rtol=1e-5, atol=1e-8)
    assert actual["selected"] == expected["selected"]
