from types import SimpleNamespace

import pytest

from dask_distinf.engine import memory

CGROUP_LAYOUTS = {
    "v2 container": ("0::/", {"memory.max": "1000\n", "memory.stat": "anon 300\nfile 600\n"}, 700),
    "v2 parent": (
        "0::/job/step",
        {"job/step/memory.max": "max\n", "job/memory.max": "900\n", "job/memory.stat": "anon 100\n"},
        800,
    ),
    "v1": (
        "5:cpu:/pod\n4:memory:/pod",
        {"memory/memory.limit_in_bytes": "1000\n", "memory/memory.stat": "total_rss 400\n"},
        600,
    ),
    "no limit": ("0::/", {"memory.max": "max\n"}, 5000),
    "no cgroups": (None, {}, 5000),
}


@pytest.mark.parametrize("layout", CGROUP_LAYOUTS)
def test_free_process_memory_respects_cgroups(tmp_path, monkeypatch, layout):
    membership, files, expected = CGROUP_LAYOUTS[layout]
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    assert memory.get_free_process_bytes() == expected


def test_full_worker_adds_no_free_memory():
    workers = {used: {"memory_limit": 1000, "metrics": {"memory": used}} for used in (100, 900)}
    client = SimpleNamespace(scheduler_info=lambda n_workers: {"workers": workers})
    assert memory.get_free_cluster_bytes(client) == 500
