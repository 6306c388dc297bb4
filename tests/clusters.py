"""A real Dask cluster on this machine."""

import pytest


@pytest.fixture(scope="module")
def cluster():
    """A client of two worker processes, which are started again if they die."""
    distributed = pytest.importorskip("distributed")
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client
