"""Times another package on one case of `selective_speed`. It runs in that package's own environment.

python selective_peers.py lassoinf|si4pipeline DATA.npz
"""

import sys
import time

import numpy as np


def prepare_lassoinf(X, y, alphas, steps):
    from lassoinf import LassoInference
    from sklearn.linear_model import Lasso

    def run():
        n, p = X.shape
        gram = X.T @ X
        score = X.T @ y
        coef = Lasso(alphas[0], fit_intercept=False, precompute=gram, tol=1e-10).fit(X, y).coef_
        problem = coef, gram @ coef - score, gram, np.full(p, n * alphas[0]), None, None
        return len(LassoInference(*problem, Z_full=score, Sigma=gram, scalar_noise=0.0).summary_)

    return run


def prepare_si4pipeline(X, y, alphas, steps):
    import si4pipeline as si

    def run():
        data = si.initialize_dataset()
        rule = si.stepwise_feature_selection(*data, int(steps)) if steps else si.lasso(*data, alphas.tolist())
        manager = si.construct_pipelines(output=rule)
        if len(alphas) > 1:
            manager.tune(X, y, num_folds=5)
        return len(manager.inference(X, y, 1.0)[0])  # P-values only: intervals would take it longer.

    return run


if __name__ == "__main__":
    run = {"lassoinf": prepare_lassoinf, "si4pipeline": prepare_si4pipeline}[sys.argv[1]](**np.load(sys.argv[2]))
    times = []
    while sum(times) < 2:
        start = time.process_time()
        selected = run()
        times.append(time.process_time() - start)
    print(min(times), selected)
