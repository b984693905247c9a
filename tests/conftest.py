import os

import numpy as np
import pytest
from hypothesis import settings

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def cluster():
    from distributed import LocalCluster

    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    """Makes a cluster of two worker processes the active scheduler for one test."""
    with cluster.get_client() as client:
        yield client
