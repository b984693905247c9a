"""Analyses that several tests of jobs run."""

FEATURES = ["a", "b", "c", "shop"]
ONE_PASS = {"method": "selective_lasso", "target": "y", "features": FEATURES, "options": {"noise": "constant"}}
TWO_PASS = {"method": "selective_lasso", "target": "y", "features": FEATURES}
CLASSIFIER = {"method": "linear_discriminant", "target": "high", "features": ["a", "b", "d", "shop"]}
DRIFT = {
    "method": "mean_test",
    "features": ["a", "b", "shop"],
    "compare": {"column": "date", "baseline": {"end": "2026-01-03"}, "current": {"start": "2026-01-04"}},
    "fail_below": 0.001,
}
