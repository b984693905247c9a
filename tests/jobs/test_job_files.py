import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

import dask_distinf as di
from dask_distinf.jobs import Job, load_job, run_job
from dask_distinf.readers.parquet_file import ParquetFile

TEXT = """\
input: {input}
output: {output}
filters:
  - [b, ">", -1]
analyses:
  fit:
    method: selective_lasso
    target: y
    features: [a, b, shop]
    options:
      confidence_level: 0.9
"""


@pytest.fixture
def text(workspace):
    return TEXT.format(input=workspace.input, output=workspace.output)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("0.9", '"0.9"').replace("-1]", "'-1']").encode(),
        lambda text: (text + "    filters:\n    #  - [a, '>', 0]\n").encode(),
        lambda text: text.replace("0.9", "9e-1").encode(),
        lambda text: ("# nightly\n---\n" + text.replace("\n", "  \n")).encode(),
        lambda text: text.replace("0.9", "${LEVEL:-0.9}").encode(),
        lambda text: text.replace("    target: y", "    <<: {target: y}").encode(),
    ],
)
def test_encoding_and_style_variants_give_same_result(workspace, text, encode):
    workspace.job_path.write_text(text)
    expected = run_job(load_job(workspace.job_path)).sections["fit"].table
    workspace.job_path.write_bytes(encode(text))
    assert run_job(load_job(workspace.job_path)).sections["fit"].table.equals(expected)


@pytest.mark.parametrize(
    ("old", "new", "parts"),
    [
        ("features", "featurs", ["line 9", "Did you mean 'features'"]),
        ("filters", "filter", ["line 3", "Did you mean 'filters'"]),
        ("confidence_level", "confidence", ["line 11", "Did you mean 'confidence_level'"]),
        ("selective_lasso", "selective_laso", ["line 7", "Did you mean 'selective_lasso'"]),
        ("shop]", "Shop]", ["line 9", "Did you mean 'shop'"]),
        ("target: y", "target: hihg", ["line 8", "Did you mean 'high'"]),
        ("[b, ", "[bb, ", ["line 3", "Did you mean 'b'"]),
        ("    target", "\ttarget", ["line 8", "tabs"]),
        ("target: y", "target:\N{NO-BREAK SPACE}y", ["Line 8 has a no-break space"]),
        ('">"', ">=", ["line 4", "in quotes"]),
        ('">"', "!=", ["line 4", "in quotes"]),
        ("0.9", "90", ["line 11", "less than 1"]),
        ("shop]", "date]", ["line 9", "'date' holds dates"]),
        ("shop]", "y]", ["line 9", "both a feature and the target"]),
        ("    target: y\n", "", ["line 6", "needs a target"]),
        ("target: y", "target: y\n    target: a", ["line 9", "twice"]),
        ("target: y", "target: ${TARGET}", ["line 8", "--set TARGET"]),
        ("target: y", "target: y\n    fail_below: 0.1", ["line 9", "takes no fail_below"]),
        ("  fit:", "  ../fit:", ["line 6", "A name may have"]),
        ("  fit:", "  manifest:", ["line 6", "choose another"]),
        ('">"', '"=>"', ["line 3", "no operator"]),
        ("-1]", "soon]", ["line 3", "does not fit"]),
        ("[a, b, shop]", "[" * 500 + "]" * 500, ["nested"]),
        ("[a, b, shop]", "&loop [*loop, *loop]", ["nested"]),
        ("0.9", "!!python/object/apply:os.system [exit]", ["line 11"]),
        ("0.9", "!!bool maybe", ["line 11", "not a valid number or boolean"]),
        ("0.9", "!!float ''", ["line 11", "not a valid number or boolean"]),
        ("input:", "```yaml\ninput:", ["line 1", "Markdown fence"]),
        ("input:", "%YAML 1.9\n---\ninput:", ["not YAML"]),
        ("y\n    features: [a, b, shop]", "shop\n    features: [a]", ["line 8", "'shop' holds text", "binomial"]),
        ("target: y", "target: date", ["line 8", "'date' holds dates"]),
    ],
)
def test_invalid_job_gets_one_line_error_with_line_number(workspace, run_cli, text, old, new, parts):
    workspace.job_path.write_text(text.replace(old, new), "utf-8")
    result = run_cli("run", workspace.job_path)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert [part for part in parts if part not in result.stderr] == []
    assert not workspace.output.exists()


NESTED_ALIASES = "".join(f"k{i + 1}: &k{i + 1} [{f'*k{i}, ' * 9}]\n" for i in range(12))
OVERSIZED_JOBS = {
    "aliases of aliases": (f"k0: &k0 x\n{NESTED_ALIASES}", "200,000 values"),
    "aliases of a long text": (f"a: &a {'x' * 20_000}$${{\nb: [{'*a,' * 1000}]", "characters"),
    "aliases of a long key": (f"a: &a {'x' * 2000}\nb: {{*a : 1}}", "A key may have"),
    "a long parameter, many times": (f"a: {'${LONG}' * 1000}", "characters"),
    "unclosed parameters": (f"a: {'${A:-' * 20_000}", "no such key"),
    "a mapping that merges itself": ("a: &a {<<: *a}", "nested"),
    "a huge number": (f"storage_options: {{a: 0x{'f' * 9000}}}", "not a valid number"),
    "a huge file": ("#" * (2**20 + 1), "may have 1,048,576"),
    "many analyses": (
        "input: a\noutput: b\nanalyses:\n a: &a {method: mean_test}\n" + "".join(f" a{i}: *a\n" for i in range(1000)),
        "at most 1000",
    ),
}


@pytest.mark.parametrize("name", OVERSIZED_JOBS)
def test_oversized_job_gets_short_error(workspace, run_cli, name, monkeypatch):
    monkeypatch.setenv("LONG", "x" * 20_000)
    text, message = OVERSIZED_JOBS[name]
    workspace.job_path.write_text(text)
    result = run_cli("check", workspace.job_path)
    assert (result.exit_code, message in result.stderr, len(result.stderr) < 500) == (2, True, True), result.stderr


@pytest.mark.parametrize(
    ("column", "baseline", "current", "overlap"),
    [
        ("date", {"end": "2026-01-03"}, {"start": "2026-01-03"}, False),
        ("date", {"end": "2026-01-03"}, {"start": "2026-01-02T12:00"}, True),
        ("date", {"end": "2026-01-02"}, {"end": "2026-01-04"}, True),
        ("a", {"start": "9", "end": "10"}, {"start": "10", "end": "10.5"}, False),
        ("a", {"start": "9", "end": "11"}, {"values": ["1", "10.5"]}, True),
        ("shop", {"values": ["north"]}, {"values": ["south", "west"]}, False),
        ("shop", {"values": ["north", "west"]}, {"values": ["south", "west"]}, True),
        ("month", {"end": "10"}, {"start": "10"}, False),
        ("month", {"end": "10"}, {"start": "9"}, True),
    ],
)
def test_check_refuses_compared_windows_that_overlap(workspace, run_cli, tmp_path, column, baseline, current, overlap):
    workspace.read_rows().assign(month=9).to_parquet(tmp_path / "hive", partition_cols=["month"])
    compare = {"column": column, "baseline": baseline, "current": current}
    job = workspace.write_job(
        {"it": {"method": "mean_test", "features": ["b"], "compare": compare}}, input=f"{tmp_path}/hive"
    )
    result = run_cli("check", job)
    assert (result.exit_code, "window overlap" in result.stderr) == (2 * overlap, overlap)


def test_check_refuses_holdout_for_several_quantiles(workspace, run_cli):
    analysis = {"method": "quantile_regression", "target": "y", "features": ["a"], "holdout": 0.2}
    results = [
        run_cli("check", workspace.write_job({"it": analysis | {"options": {"quantile": q}}}))
        for q in (0.5, [0.1, 0.9])
    ]
    assert [(result.exit_code, "one quantile" in result.stderr) for result in results] == [(0, False), (2, True)]


@pytest.mark.parametrize(
    ("analysis", "message"),
    [
        ({"method": "isotonic_regression", "target": "y", "features": ["shop"]}, "holds text"),
        ({"method": "rank_test", "features": ["a", "b", "shop"]}, "holds text"),
        ({"method": "submatrix_test", "options": {"shape": [2, 3]}}, "wider than the 2 features"),
        ({"method": "divide_and_conquer", "features": ["shop"], "options": {"estimator": "median"}}, "holds text"),
        ({"method": "debiased_lasso", "target": "y", "options": {"coefficients": ["aa"]}}, "no feature 'aa'"),
        ({"method": "estimate_mean", "options": {"budget_bits": 1}}, "budget_bits=1"),
        ({"method": "glm", "target": "y", "features": ["a", "empty"]}, "Every value of 'empty' is null"),
        ({"method": "glm", "target": "y", "group_by": "shop", "options": {"cluster": "shop"}}, "constant within"),
        ({"method": "linear_discriminant", "target": "high", "group_by": "high"}, "constant within"),
    ],
)
def test_check_refuses_options_and_types_that_run_refuses(workspace, run_cli, analysis, message):
    workspace.write_all_days(lambda rows: rows.assign(empty=None))
    job_path = workspace.write_job({"fit": {"features": ["a", "b"]} | analysis})
    results = [run_cli(command, job_path) for command in ("check", "run")]
    assert [(result.exit_code, message in result.stderr) for result in results] == [(2, True), (2, True)]


def test_parameters_override_environment_and_stay_text(workspace, run_cli, text, monkeypatch):
    workspace.job_path.write_text(text.replace("target: y", "target: ${TARGET}"))
    monkeypatch.setenv("TARGET", "c")
    assert load_job(workspace.job_path).analyses["fit"].target == "c"
    assert load_job(workspace.job_path, {"TARGET": "a: [b"}).analyses["fit"].target == "a: [b"
    assert "no parameter 'TRAGET'" in run_cli("check", workspace.job_path, "--set", "TRAGET=y").stderr


def test_job_constructor_validates_options(workspace):
    with pytest.raises(di.JobError, match="analyses.it.*needs the option shape"):
        Job(input=workspace.input, output=workspace.output, analyses={"it": {"method": "submatrix_test"}})


def test_storage_options_are_typed_except_secrets(workspace, text):
    workspace.job_path.write_text(
        text + "storage_options: {secret: 0123, anon: false, config_kwargs: {read_timeout: 5}}"
    )
    assert load_job(workspace.job_path).storage_options == {
        "secret": "0123",
        "anon": False,
        "config_kwargs": {"read_timeout": 5},
    }


def test_check_reads_no_rows_and_writes_nothing(workspace, run_cli, text, monkeypatch):
    workspace.job_path.write_text(text)
    monkeypatch.delattr(ParquetFile, "read_columns")
    assert (run_cli("check", workspace.job_path).exit_code, workspace.output.exists()) == (0, False)


def test_json_schema_accepts_valid_jobs_and_refuses_misspelled_option(run_cli, text):
    validator = jsonschema.Draft202012Validator(json.loads(run_cli("schema").stdout))
    demo = Path(__file__).parents[2] / "pipelines" / "flights.yaml"
    documents = [YAML(typ="safe").load(job) for job in (text, demo, text.replace("_level", ""))]
    valid = [validator.is_valid(json.loads(json.dumps(each, default=str))) for each in documents]  # Dates are text.
    assert valid == [True, True, False]


def test_run_avoids_slow_imports(workspace, text):
    workspace.job_path.write_text(text)
    slow = {"sklearn", "scipy.stats", "distributed", "dask.dataframe", "dask_ml", "sqlglot"}
    code = f"""import sys, dask_distinf.cli
dask_distinf.cli.main(["run", sys.argv[1]], standalone_mode=False)
print({slow} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code, workspace.job_path]).splitlines()[-1] == b"set()"


def test_help_avoids_slow_imports_and_dask_registers_command():
    code = "import sys, dask_distinf.cli; print({'numpy', 'dask', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert "--run-id" in subprocess.check_output([sys.executable, "-m", "dask", "distinf", "run", "--help"], text=True)
