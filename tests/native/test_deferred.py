import os
import subprocess
import sys


def test_a_build_in_the_background_is_linked_and_followed_by_its_successor(tmp_path):
    code = """
import threading
from einfold.native.deferred import Deferred
from einfold.native.store import ObjectFile
deferred = Deferred(ObjectFile("tests.native.builder", ("first",)), print)
deferred.successor = ObjectFile("tests.native.builder", ("second",))
deferred.request()
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join()
deferred.successor.wait_for_builder()
print(deferred.successor.stored())
"""
    environment = {**os.environ, "EINFOLD_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == ["b'first'", "b'second'"]


def test_a_process_that_can_start_no_thread_links_the_build_at_a_later_request(tmp_path):
    code = """
import threading
from einfold.native.deferred import Deferred
from einfold.native.store import ObjectFile
threading.stack_size(2**60)
file = ObjectFile("tests.native.builder", ("first",))
deferred = Deferred(file, print)
print(deferred.request(), threading.active_count())
file.wait_for_builder()
print(deferred.request())
"""
    environment = {**os.environ, "EINFOLD_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == ["False", "1", "b'first'", "True"]
