"""False alarms and power of the layout check: python -m benchmarks.means_layout [draw count]"""

import sys

import numpy as np
import pandas as pd

from support.layout_data import PARTITION_SIZES, draw_columns, is_refused


def main(draw_count):
    rng = np.random.default_rng(0)
    table = {}
    for name, sizes in PARTITION_SIZES.items():
        alarm_count = sum(is_refused(draw_columns(rng, sum(sizes)), sizes) for _ in range(draw_count))
        table[name] = {f"false alarms in {draw_count:,}": alarm_count}
        for j, distribution in enumerate(["Gaussian", "lognormal"]):
            draws = (draw_columns(rng, sum(sizes)) for _ in range(200))
            refusals = [is_refused(X[X[:, j].argsort()], sizes) for X in draws]
            table[name][f"refused, sorted by {distribution}"] = np.mean(refusals)
    print(pd.DataFrame(table).T.to_string())


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4000)
