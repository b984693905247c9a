"""Format 1 files give the tables and predictions that release 0.1.0 (commit 044ebf4) gave for them.

That release wrote everything under `saved/v1`, and no file there is ever rewritten:

- `*.json`, `options/` and `labels/`: saved results with default options, other options, and each label type.
- `job_output/`: the output directory of a job after one run, without its cache.
- `inputs/prediction_rows.parquet`: the rows to predict, which include nulls and unseen levels.
- `expected/`: for each kind of output, a mapping from a saved result's path to that release's output.
"""

import json
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import dask_distinf as di
from dask_distinf.cli import main
from dask_distinf.jobs import Job, run_job

FIXTURE_DIRECTORY = Path(__file__).parent / "saved" / "v1"
PREDICTION_ROWS_PATH = FIXTURE_DIRECTORY / "inputs" / "prediction_rows.parquet"
RELEASED_RUN = "job_output/runs/first"
RELATIVE_TOLERANCE = 1e-9

pytestmark = pytest.mark.filterwarnings(
    "ignore::dask_distinf.MissingValuesWarning", "ignore::dask_distinf.UnseenLevelsWarning"
)


def read_json(path):
    return json.loads(path.read_bytes())


def read_expected(output_name):
    return read_json(FIXTURE_DIRECTORY / "expected" / f"{output_name}.json")


def parametrize_expected(output_name):
    """Parametrize a test by each `fixture_name` that has this output, and its `expected` value."""
    outputs = read_expected(output_name)
    return pytest.mark.parametrize(("fixture_name", "expected"), outputs.items(), ids=list(outputs))


def load_fixture(fixture_name):
    return di.load(FIXTURE_DIRECTORY / fixture_name)


def flatten_values(values):
    """Return nested `values` as a flat list of Python scalars, with None for each null."""
    if isinstance(values, list | tuple | np.ndarray | pd.Series | pd.Index):
        return [scalar for item in values for scalar in flatten_values(item)]
    if pd.isna(values):
        return [None]
    return [values.item() if isinstance(values, np.generic) else values]


def assert_values_match(actual, expected, description=""):
    """Compare floats to `RELATIVE_TOLERANCE`, and labels and nulls exactly."""
    approximations = [
        pytest.approx(value, rel=RELATIVE_TOLERANCE, abs=0) if isinstance(value, float) else value
        for value in flatten_values(expected)
    ]
    assert flatten_values(actual) == approximations, description


def assert_table_matches(actual, expected):
    """Compare the index and every released column. A later release may add columns."""
    assert list(actual.index.names) == expected["index_names"]
    assert flatten_values(actual.index) == flatten_values(expected["index"])
    assert [name for name in actual.columns if name in expected["columns"]] == list(expected["columns"])
    for name, values in expected["columns"].items():
        assert_values_match(actual[name], values, description=name)


@pytest.fixture(scope="module")
def prediction_rows():
    nullable_dtypes = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}  # float64 rounds large integers.
    return pq.read_table(PREDICTION_ROWS_PATH).to_pandas(types_mapper=nullable_dtypes.get)


@pytest.fixture(scope="module")
def duckdb_rows():
    with duckdb.connect() as connection:
        yield connection.from_arrow(pq.read_table(PREDICTION_ROWS_PATH))


@pytest.fixture
def output_directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / "job_output", tmp_path / "output")


@pytest.fixture
def job(tmp_path, output_directory):
    """Return the job in the released manifest, with new input rows and `output_directory` as its output."""
    rng = np.random.default_rng(0)
    row_count = 300
    rows = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=["a", "b", "c", "y"])
    rows["y"] -= rows.a
    rows["late"] = (rows.y > 0).astype(int)
    rows["shop"] = rng.choice(["north", "south", "west"], row_count)
    rows["date"] = pd.to_datetime(rng.choice(["2026-01-01", "2026-01-02"], row_count)).date
    input_path = tmp_path / "input.parquet"
    rows.to_parquet(input_path)
    released_job = read_json(FIXTURE_DIRECTORY / RELEASED_RUN / "manifest.json")["job"]
    released_job["analyses"]["drift"]["options"] = {"cluster": None}  # The upgrade step for a gate of two batches.
    return Job(**(released_job | {"input": str(input_path), "output": str(output_directory)}))


def predict_with_cli(output_directory, analysis, destination):
    arguments = [str(output_directory), str(PREDICTION_ROWS_PATH), str(destination), "--analysis", analysis]
    result = CliRunner().invoke(main, ["predict", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return pq.read_table(destination)["prediction"].to_pylist()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_every_fixture_has_an_expected_summary():
    fixture_names = {
        path.relative_to(FIXTURE_DIRECTORY).as_posix()
        for path in FIXTURE_DIRECTORY.rglob("*.json")
        if read_json(path).get("format") == "dask-distinf"
    }
    assert fixture_names == set(read_expected("summary"))


@parametrize_expected("summary")
def test_summary_matches_release(fixture_name, expected):
    assert_table_matches(load_fixture(fixture_name).summary(), expected)


@parametrize_expected("summary")
def test_summary_matches_release_after_saving_again(fixture_name, expected, tmp_path):
    load_fixture(fixture_name).save(tmp_path / "result.json")
    assert_table_matches(di.load(tmp_path / "result.json").summary(), expected)


@parametrize_expected("group_summary")
def test_group_summary_matches_release(fixture_name, expected):
    assert_table_matches(load_fixture(fixture_name).group_summary(), expected)


@parametrize_expected("goodness_of_fit")
def test_goodness_of_fit_matches_release(fixture_name, expected):
    result = load_fixture(fixture_name).goodness_of_fit_
    for name, value in expected.items():
        assert_values_match(getattr(result, name), value, description=name)


@parametrize_expected("test_statistics")
def test_statistic_and_p_value_match_release(fixture_name, expected):
    result = load_fixture(fixture_name)
    for name, value in expected.items():
        assert_values_match(getattr(result, name), value, description=name)


@parametrize_expected("groups")
def test_group_labels_match_release(fixture_name, expected):
    result = load_fixture(fixture_name)
    assert list(result) == expected["labels"]
    assert list(result.failures) == expected["failed_labels"]


@parametrize_expected("predict")
def test_predictions_match_release(fixture_name, expected, prediction_rows):
    actual = np.asarray(load_fixture(fixture_name).predict(prediction_rows))
    assert actual.shape == np.shape(expected)
    assert_values_match(actual, expected)


@parametrize_expected("predict_proba")
def test_class_probabilities_match_release(fixture_name, expected, prediction_rows):
    actual = np.asarray(load_fixture(fixture_name).predict_proba(prediction_rows))
    assert actual.shape == np.shape(expected)
    assert_values_match(actual, expected)


@parametrize_expected("sql")
def test_duckdb_predictions_match_release(fixture_name, expected, duckdb_rows):
    expression = load_fixture(fixture_name).to_sql("duckdb")
    assert_values_match(duckdb_rows.project(expression).fetchall(), expected)


@pytest.mark.parametrize("analysis", ["drivers", "late"])
def test_predict_command_uses_released_run(analysis, output_directory, tmp_path):
    actual = predict_with_cli(output_directory, analysis, destination=tmp_path / "predictions")
    assert_values_match(actual, read_expected("predict")[f"{RELEASED_RUN}/{analysis}.json"])


@pytest.mark.parametrize(("run_id", "expected_path"), [("second", "runs/second"), ("first", "runs/first.2")])
def test_newer_run_becomes_latest_and_preserves_released_run(
    run_id, expected_path, job, output_directory, prediction_rows, tmp_path
):
    run = run_job(job, run_id=run_id, as_of="2026-03-01")

    assert run.is_latest
    assert read_json(output_directory / "latest.json")["path"] == expected_path
    assert read_files(output_directory / "runs" / "first") == read_files(FIXTURE_DIRECTORY / RELEASED_RUN)
    actual = predict_with_cli(output_directory, "drivers", destination=tmp_path / "predictions")
    assert_values_match(actual, di.load(output_directory / expected_path / "drivers.json").predict(prediction_rows))


def test_backfill_leaves_released_run_as_latest(job, output_directory):
    run = run_job(job, run_id="backfill", as_of="2026-01-15")

    assert not run.is_latest
    assert (output_directory / "runs" / "backfill" / "manifest.json").exists()
    released_latest = read_json(FIXTURE_DIRECTORY / "job_output" / "latest.json")
    assert read_json(output_directory / "latest.json").items() >= released_latest.items()
