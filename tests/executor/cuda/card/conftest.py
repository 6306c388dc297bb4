import pytest

import einfold
from einfold.executor.cuda import first_calls


@pytest.fixture(autouse=True, params=["as new shapes", "as recurring ones"])
def treat_calls(request, monkeypatch):
    einfold.release_memory()  # An earlier test's executable would take the call.
    if request.param == "as recurring ones":
        monkeypatch.setattr(first_calls, "_BUILDING_MICROSECONDS", 0)


@pytest.fixture
def pool(cupy, monkeypatch):
    """An empty default pool, which no other test's arrays share."""
    pool = cupy.cuda.MemoryPool()
    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: pool)
    with cupy.cuda.using_allocator(pool.malloc):
        yield pool
    einfold.release_memory()
