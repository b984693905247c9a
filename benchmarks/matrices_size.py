"""Size, coverage and power of the rank and submatrix tests at level 0.05, by seeded simulation.

python -m benchmarks.matrices_size
"""

import numpy as np

import dask_distinf as di


def simulate_ranks(rng, draw_count=600):
    print("rank_test: fraction of estimates above the true rank, and below it")
    for n, p, rank, strength, is_unequal, sigma in [
        (50, 10, 0, 0, False, 1.0),
        (50, 10, 1, 2, False, 1.0),
        (50, 10, 1, 2, False, "equal"),
        (50, 10, 1, 2, True, "columns"),
        (2000, 10, 0, 0, True, "columns"),
        (2000, 10, 2, 1, True, "columns"),
        (2000, 10, 2, 1, True, "equal"),
    ]:
        ranks = []
        for _ in range(100 if is_unequal and sigma == "equal" else draw_count):
            noise = rng.normal(size=(n, p)) * (rng.uniform(0.5, 2, p) if is_unequal else 1)
            signal = strength * rng.normal(size=(n, rank)) @ rng.normal(size=(rank, p))
            ranks.append(di.rank_test(signal + noise, sigma=sigma).rank)
        above = np.mean(np.greater(ranks, rank))
        below = np.mean(np.less(ranks, rank))
        print(
            f"  {n} x {p}, rank {rank}, unequal noise: {is_unequal}, sigma={sigma}: {above:.3f} {below:.3f}", flush=True
        )


def simulate_blocks(rng, draw_count=600):
    print("submatrix_test, 5 x 3 in 100 x 10: size, naive size; coverage and power with the block raised by 2.5")
    for options in [{"method": "scan"}, {"method": "greedy"}, {"starts": 4}, {"method": "sum"}]:
        for sigma in (1.0, None):
            null = [
                di.submatrix_test(rng.normal(size=(100, 10)), (5, 3), sigma=sigma, **options) for _ in range(draw_count)
            ]
            mean = np.pad(np.full((5, 3), 2.5), [(0, 95), (0, 7)])
            raised = []
            for _ in range(draw_count // 2):
                X = mean + rng.normal(size=mean.shape)
                result = di.submatrix_test(X, (5, 3), sigma=sigma, **options)
                rows = list(result.rows)
                columns = [int(name[1:]) for name in result.columns]
                cells = (mean if sigma else mean / X.std(axis=0, ddof=1))[:, columns]
                truth = cells[rows].mean() - (0 if sigma else np.delete(cells, rows, axis=0).mean())
                raised.append((result.ci_lower < truth < result.ci_upper, result.pvalue < 0.05))
            sizes = np.mean([(result.pvalue < 0.05, result.statistic > 1.645) for result in null], axis=0)
            print(f"  {options}, sigma={sigma}:", sizes.round(3), np.mean(raised, axis=0).round(3), flush=True)


def run_block_test(X):
    """Return whether the test rejects, and whether it is refused."""
    try:
        return di.submatrix_test(X, (5, 3)).pvalue < 0.05, False
    except di.DataError:
        return False, True


def simulate_departures(rng, draw_count=600):
    print("The defaults on 500 x 10 noise: rank above 0; a 5 x 3 block detected; the search refused")
    distributions = {
        "Gaussian": lambda: rng.normal(size=(500, 10)),
        "uniform": lambda: rng.random((500, 10)),
        "t on 20 degrees of freedom": lambda: rng.standard_t(20, (500, 10)),
        "t on 10 degrees of freedom": lambda: rng.standard_t(10, (500, 10)),
        "correlation 0.5": lambda: rng.normal(size=(500, 10)) + rng.normal(size=(500, 1)),
        "t on 5 degrees of freedom": lambda: rng.standard_t(5, (500, 10)),
        "lognormal": lambda: rng.lognormal(size=(500, 10)),
    }
    for name, draw in distributions.items():
        tables = (draw() for _ in range(draw_count))
        alarms = [(di.rank_test(X, max_rank=1).rank, *run_block_test(X)) for X in tables]
        print(f"  {name}:", np.mean(alarms, axis=0).round(3), flush=True)


if __name__ == "__main__":
    simulate_ranks(np.random.default_rng(0))
    simulate_blocks(np.random.default_rng(0))
    simulate_departures(np.random.default_rng(0))
