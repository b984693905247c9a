"""What the regression estimators share of the option `weight_type`."""

from collections.abc import Mapping
from typing import Any

from dask_distinf.models.predictor import WeightType

_ASSUMPTIONS = {
    "sampling": "Each row is one observation, weighted by {weights}.",
    "frequency": "Each row stands for as many independent observations as its value of {weights}.",
}


def describe_weights(weights: str | None, weight_type: WeightType) -> list[str]:
    """Return a report's assumptions about the column `weights`."""
    return [_ASSUMPTIONS[weight_type].format(weights=weights)] if weights else []


def get_weight_conflicts(
    weights: str | None, weight_type: WeightType, *, requires_frequencies: bool = False
) -> dict[str, object]:
    """Return entries for `_get_conflicts`. Set `requires_frequencies` for an average that takes no sampling weights."""
    return {
        "weight_type= describes the column weights=, which is not given.": weight_type != "sampling" and not weights,
        "method='average' has no valid intervals with weight_type='sampling'. Use method='global', or "
        "weight_type='frequency' if the weights count repeated rows.": (
            requires_frequencies and weights and weight_type == "sampling"
        ),
    }


def infer_saved_weight_type(content: Mapping[str, Any]) -> WeightType:
    """Return the `weight_type` of a format 1 file, whose weights were always frequencies."""
    return "frequency" if content.get("weights") else "sampling"
