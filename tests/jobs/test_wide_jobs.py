import json

import pandas as pd

import dask_distinf as di
from dask_distinf.jobs import load_job, run_job
from support.layouts import write_files
from support.wide_data import draw_regression, make_vector_frame


def test_job_runs_wide_methods_on_vector_column(rng, tmp_path):
    df = make_vector_frame(*draw_regression(rng, 160, 2100, 3)[:2]).assign(high=lambda df: df.y > 0)
    input_directory = write_files(tmp_path / "input", [part.assign(v=list(part.v)) for part in (df[:80], df[80:])])
    cases = {
        "drivers": ("selective_lasso", di.SelectiveLasso, "y", {}),
        "chosen": ("debiased_lasso", di.DebiasedLasso, "y", {"coefficients": ["v[3]"]}),
        "naive": ("debiased_lasso", di.DebiasedLasso, "y", {"method": "naive"}),
        "rule": ("sparse_linear_discriminant", di.SparseLinearDiscriminant, "high", {}),
    }
    analyses = {
        name: {"method": method, "target": target, "features": ["v"], "options": options}
        for name, (method, _, target, options) in cases.items()
    }
    (tmp_path / "job.yaml").write_text(
        json.dumps({"input": input_directory, "output": str(tmp_path), "analyses": analyses})
    )
    run_directory = tmp_path / "runs" / run_job(load_job(tmp_path / "job.yaml")).run_id
    for name, (_, estimator, target, options) in cases.items():
        expected = estimator(**options).fit(di.read_parquet(input_directory, ["v", target]), target)
        actual = di.load(run_directory / f"{name}.json")
        pd.testing.assert_frame_equal(actual.summary(), expected.summary())
        assert actual.communication_ == expected.communication_
    assert di.load(run_directory / "rule.json").describe().title in (run_directory / "report.html").read_text()
