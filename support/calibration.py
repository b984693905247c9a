"""The one check of a simulated error rate: of a test's size, or of one minus an interval's coverage."""

import numpy as np
from scipy.stats import binom

_TAIL_PROBABILITY = 0.002
_MIN_POWER = 0.95


def assert_error_rate(errors, nominal=0.05, *, min_rate=None):
    """Assert that the rate of `errors`, a boolean for each independent draw, is consistent with `nominal`.

    The check is two-sided. For a method that is conservative by design, `min_rate` is the least acceptable true rate.
    It refuses a simulation too small to detect a true rate of twice `nominal`: at 0.05 that takes about 600 draws.
    """
    errors = np.asarray(errors, dtype=bool).ravel()
    draw_count = len(errors)
    lower = binom.ppf(_TAIL_PROBABILITY, draw_count, nominal if min_rate is None else min_rate)
    upper = binom.isf(_TAIL_PROBABILITY, draw_count, nominal)
    if not binom.sf(upper, draw_count, min(2 * nominal, 1)) >= _MIN_POWER:
        raise ValueError(f"{draw_count} draws are too few to tell an error rate of {nominal} from twice that.")
    assert lower <= errors.sum() <= upper, (
        f"The error rate is {errors.mean():.4f} in {draw_count} draws; "
        f"expected {lower / draw_count:.4f} to {upper / draw_count:.4f}."
    )
