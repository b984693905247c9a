import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dask_distinf as di
from dask_distinf.engine.inputs import to_dataset
from dask_distinf.engine.reduction import Reduction
from dask_distinf.jobs import Job, run_job
from support.layouts import split_evenly, split_sorted, write_files


@pytest.fixture
def frame(rng):
    n = 900
    columns = {"x": rng.normal(size=n), "kind": rng.choice(["a", "b"], n), "site": rng.choice(["n", "s", "w"], n)}
    return pd.DataFrame({"key": np.arange(n), **columns, "y": rng.normal(size=n), "user": rng.integers(60, size=n)})


def summarize_partition(table):
    return [(table.partition_index, len(table), table.get_numbers("x").sum(), sorted(table.get_levels("kind").labels))]


@pytest.mark.parametrize("sort_column", [None, "x", "site"])
def test_each_site_gets_its_rows_on_any_partitioning(frame, sort_column):
    dataset, _ = to_dataset(frame if sort_column is None else split_sorted(frame, sort_column))
    sites = dataset.regroup("site")
    groups = [group for _, group in frame.groupby("site")]
    expected = [(index, len(group), pytest.approx(group.x.sum()), ["a", "b"]) for index, group in enumerate(groups)]
    assert sites.run(Reduction(["x", "kind"], summarize_partition)) == expected
    assert "site" not in sites.get_features()
    assert (dataset.communication.rounds, dataset.communication.machines) == (1, 3)


def test_machine_option_does_not_change_the_chosen_method(rng):
    frame = pd.DataFrame({"v": list(rng.normal(size=(6000, 510))), "week": rng.integers(2, size=6000)})
    actual = di.mean_test(frame.assign(site=rng.integers(4, size=6000)), by="week", machine="site")
    assert actual.method == di.mean_test(frame, by="week").method == "buckets"


def test_layout_check_names_the_outlying_site(frame):
    frame.loc[frame.site == "s", "x"] += 2
    with pytest.raises(di.LayoutError, match="machine 's'"):
        di.GLM(method="average", machine="site").fit(frame[["x", "site", "y"]], "y")


def test_row_without_a_site_is_refused(frame):
    frame.loc[3, "site"] = None
    with pytest.raises(di.DataError, match="'site' has missing"):
        to_dataset(frame)[0].regroup("site")


def test_job_batches_the_shuffles_of_all_analyses_and_groups(frame, tmp_path, any_scheduler):
    frame.loc[frame.index[-1], "kind"] = "too small"
    options = {"clustered": {"cluster": "user"}, "averaged": {"method": "one_step", "machine": "site"}, "plain": {}}
    analyses = {
        name: {"method": "glm", "target": "y", "features": ["x"], "group_by": "kind", "options": analysis_options}
        for name, analysis_options in options.items()
    }
    ordered = frame.sort_values(["kind", "site"])
    source = write_files(tmp_path / "input", [ordered[start : start + 90] for start in range(0, 900, 90)])
    run = run_job(Job(input=source, output=str(tmp_path / "output"), analyses=analyses))
    assert len(json.loads(Path(run.manifest_url).read_bytes())["passes"]) <= 5
    for name, analysis_options in options.items():
        actual = di.load(f"{run.url}/{name}.json")
        assert list(actual.failures) == ["too small"]
        columns = ["x", "y", *({"user", "site"} & set(analysis_options.values()))]
        for label in "ab":
            expected = di.GLM(**analysis_options).fit(frame.loc[frame.kind == label, columns], "y")
            pd.testing.assert_frame_equal(actual[label].summary(), expected.summary())


@pytest.mark.parametrize("partition_count", [2, 11])
def test_deal_keeps_all_rows_and_passes_the_layout_check(frame, partition_count):
    dealt = di.deal(split_sorted(frame, "x"), partition_count)
    assert di.GLM(method="average").fit(dealt[["x", "y"]], "y").communication_.machines == partition_count
    assert dealt.map_partitions(len).compute().min() > 0.6 * len(frame) / partition_count
    pd.testing.assert_frame_equal(dealt.compute().sort_values("key"), frame)


def test_deal_with_a_row_key_does_not_depend_on_the_partitioning(frame):
    expected = di.deal(frame, 3, row_key="key").compute().key.tolist()
    assert di.deal(split_sorted(frame, "x"), 3, row_key="key").compute().key.tolist() == expected


def test_regrouping_runs_on_a_cluster(frame, client):
    sites = to_dataset(di.deal(split_evenly(frame, 2), 4))[0].regroup("site")
    assert sites.run(Reduction(["x"], lambda table: [len(table)])) == frame.groupby("site").size().tolist()


def test_deal_takes_an_array_and_refuses_an_invalid_count(rng):
    assert len(di.deal(rng.normal(size=(50, 2)), 3).compute()) == 50
    with pytest.raises(di.ParameterError, match="machines"):
        di.deal(rng.normal(size=(50, 2)), 0)
