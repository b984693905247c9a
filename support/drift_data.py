"""A stationary table with daily variation, and the ways in which one day of it can be broken."""

import numpy as np
import pandas as pd

BASELINE_DAYS = 28


def make_daily_table(rng, rows_per_day=2000, day_count=BASELINE_DAYS + 1):
    """Return days that differ by chance in their size, means, spreads, null rate and mix of levels."""
    sizes = (rows_per_day * np.exp(0.04 * rng.normal(size=day_count))).astype(int)
    day = np.arange(day_count).repeat(sizes)

    def draw_day_effect(std):
        return std * rng.normal(size=day_count)[day]

    def draw_noise():
        return rng.normal(size=len(day))

    countries = np.array(["de", "fr", "it", "nl", "us"])
    frame = pd.DataFrame(
        {
            "date": np.datetime64("2026-06-01") + day,
            "is_current": day >= BASELINE_DAYS,
            "amount": 100 + draw_day_effect(2) + 20 * np.exp(draw_day_effect(0.03)) * draw_noise(),
            "latency": np.exp(3 + draw_day_effect(0.05) + draw_noise()),
            "items": rng.poisson(2 * np.exp(draw_day_effect(0.05))),
            "refund": rng.random(len(day)) < 0.003,
            "country": countries[np.digitize(draw_day_effect(0.05) + draw_noise(), [-1, -0.2, 0.5, 1.5])],
        }
    )
    return frame.assign(amount=frame.amount.mask(draw_day_effect(0.05) + draw_noise() > 2))


# By name: a function that breaks the current day, and the columns that a monitor should name.
FAULTS = {
    "20% nulls": (lambda day: day.assign(latency=day.latency.mask(np.arange(len(day)) % 5 == 0)), {"latency"}),
    "stuck column": (lambda day: day.assign(amount=day.amount * 0 + 100), {"amount"}),
    "doubled spread": (lambda day: day.assign(amount=100 + 2 * (day.amount - 100)), {"amount"}),
    "changed units": (lambda day: day.assign(latency=day.latency / 1000), {"latency"}),
    "duplicated day": (lambda day: pd.concat([day, day]), {"(rows)"}),
    "half-missing day": (lambda day: day[::2], {"(rows)"}),
    "new level on 1%": (
        lambda day: day.assign(country=day.country.mask(np.arange(len(day)) % 100 == 0, "xx")),
        {"country"},
    ),
    "swapped columns": (lambda day: day.assign(amount=day.latency, latency=day.amount), {"amount", "latency"}),
}


def break_current_day(frame, fault):
    """Return `frame` with the fault of this name in its current day."""
    return pd.concat([frame[~frame.is_current], FAULTS[fault][0](frame[frame.is_current])], ignore_index=True)
