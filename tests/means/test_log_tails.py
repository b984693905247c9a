import numpy as np
import pytest
from scipy import integrate, stats

from dask_distinf.numerics.tails import log_chi2_sf, log_f_sf, log_t_two_sided


@pytest.mark.parametrize(
    ("log_sf", "distribution", "x", "df"),
    [
        (log_chi2_sf, stats.chi2, 9, (4,)),
        (log_chi2_sf, stats.chi2, 3000, (7,)),
        (log_chi2_sf, stats.chi2, 9000, (4000,)),
        (log_f_sf, stats.f, 400, (9, 1e6)),
        (log_f_sf, stats.f, 8, (500, 3000)),
        (lambda x, df: log_t_two_sided(np.array([-x]), np.array([df]))[0] - np.log(2), stats.t, 100.0, (2000.0,)),
    ],
)
def test_log_tail_equals_integral_of_density(log_sf, distribution, x, df):
    log_density = distribution.logpdf(x, *df)
    ratio, _ = integrate.quad(lambda step: np.exp(distribution.logpdf(x + step, *df) - log_density), 0, np.inf)
    assert log_sf(x, *df) == pytest.approx(log_density + np.log(ratio), abs=1e-5)
