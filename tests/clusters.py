"""A real Dask cluster on this machine."""

import pytest


@pytest.fixture(scope="module")
def cluster():
    """A client of two worker processes, which are started again if they die."""
    distributed = pytest.importorskip("distributed")
    dask = pytest.importorskip("dask")
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    # Dask would put its workers' thread limits in this process's environment for good, and servers
    # that later tests start would plan for one thread.
    limits = {"pre-spawn-environ": {}, "environ": {"OMP_NUM_THREADS": 1}}
    with (
        dask.config.set({f"distributed.nanny.{name}": value for name, value in limits.items()}),
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client
