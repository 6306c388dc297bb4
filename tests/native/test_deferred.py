import threading

from einfold.native.deferred import Deferred
from einfold.native.store import ObjectFile


def test_a_build_in_the_background_is_linked_and_followed_by_its_successor(tmp_path, monkeypatch):
    monkeypatch.setenv("EINFOLD_CACHE_DIR", str(tmp_path))
    linked, before = [], set(threading.enumerate())
    deferred = Deferred(ObjectFile("tests.native.builder", ("first",)), linked.append)
    deferred.successor = ObjectFile("tests.native.builder", ("second",))
    deferred.request()
    for thread in set(threading.enumerate()) - before:
        thread.join()
    deferred.successor.wait_for_builder()
    assert linked == [b"first"]
    assert deferred.successor.stored() == b"second"
