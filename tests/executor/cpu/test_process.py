"""How the backend behaves in other people's programs."""

import ast
import os
import re
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import einfold
from einfold.executor.host import instruction_set
from einfold.native.store import ObjectFile
from einfold.planner.cpu.machine import AVX2, AVX512

PRELUDE = "import os, sys, numpy as np, einfold\na = np.ones((300, 300), np.int64)\n"
PRODUCT = "assert (einfold.einsum('ij,jk', a, a) == 300).all()\n"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run(script, **settings):
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(
        command, env=environment | settings, capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_small_call_loads_no_heavy_module():
    script = """
        einfold.einsum("ij,jk,kl", *[np.ones((4, 4))] * 3)
        heavy = "llvmlite numba cupy fastapi pydantic httpx ml_dtypes opt_einsum dask".split()
        print([name for name in heavy if name in sys.modules])
    """
    assert run(script) == "['llvmlite']"


LOGGED = """
import logging, threading
events = []
class Collect(logging.Handler):
    def emit(self, record):
        events.append(record.event)
logging.getLogger("einfold").addHandler(Collect())
logging.getLogger("einfold").setLevel(logging.DEBUG)
"""
AWAIT_BUILDS = """
for thread in threading.enumerate():
    if thread is not threading.current_thread():
        thread.join()
"""


def test_a_new_machine_gives_the_same_bits_before_and_after_its_builds(tmp_path):
    calls = """
        rng = np.random.default_rng(0)
        x, y = rng.standard_normal((2, 90, 70), np.float32)
        def results():
            einfold.release_memory()
            made = [einfold.einsum(each, x, y) for each in ("ij,kj->ik", "ij,ij->j", "ij,ik->")]
            return [(each.strides, each.tobytes()) for each in map(np.asarray, made)]
        first = results()
    """
    start, cache = LOGGED + textwrap.dedent(calls), {"EINFOLD_CACHE_DIR": str(tmp_path)}
    compiles = "print('compiled' in events)\n"
    later = "events.clear(); assert results() == first; einfold.einsum('ij,ij->ij', x, y[::-1])\n"
    # The planner takes long to build, so this plays a process that is at it, and then delivers.
    planner = ObjectFile("einfold.native.compiler.build", ("einfold.executor.cpu.planning",))
    planner.wait()
    begin = f"""
        import fcntl, shutil
        from einfold.native.store import ObjectFile
        planner = {planner!r}
        fcntl.flock(lock := planner._lock(), fcntl.LOCK_EX)
    """
    deliver = f"shutil.copy({str(planner._path())!r}, planner._path()); lock.close()\n"
    searches = "planner._replace(arguments=('einfold.planner.order.entries',)).wait_for_builder()\n"
    script = textwrap.dedent(begin) + start + compiles + deliver + AWAIT_BUILDS + searches
    assert run(script + later + compiles, **cache) == "True\nFalse"
    assert len(list(tmp_path.rglob("*.o"))) == 4  # With the runtime and the kernels.
    assert run(start + compiles, **cache) == "False"
    (runtime,) = tmp_path.rglob("runtime-*.o")
    runtime.write_bytes(runtime.read_bytes()[:500])
    assert run(start + compiles, **cache) == "True"


def test_it_works_with_nowhere_to_write():
    assert (
        run(PRODUCT + "print('done')", EINFOLD_CACHE_DIR=str(Path(os.devnull) / "cache")) == "done"
    )


@pytest.mark.skipif(instruction_set() not in (AVX2, AVX512), reason="needs AVX2")
@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"NUMBA_CPU_NAME": "generic"}, "generic"),
        ({"NUMBA_CPU_NAME": "haswell"}, "avx2"),
        ({"NUMBA_CPU_FEATURES": "+avx2,+fma,-avx512f"}, "avx2"),
    ],
)
def test_numbas_cpu_settings_choose_the_build(settings, name):
    script = "a = a.astype('f4')\n"  # Other tests build these kernels anyway.
    script += PRODUCT + "print(einfold.executor.host.instruction_set().name)"
    assert run(script, **settings) == name


@on_linux
@pytest.mark.parametrize(
    ("setup", "settings", "limit"),
    [
        ("", {}, None),
        ("", {"OMP_NUM_THREADS": "1"}, 1),
        ("", {"EINFOLD_NUM_THREADS": "2", "OMP_NUM_THREADS": "1"}, 2),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}, 1),
    ],
)
def test_threads_follow_the_affinity_and_the_settings(setup, settings, limit):
    script = f"""
        {setup}
        import threading
        def native_threads():
            return len(os.listdir("/proc/self/task")) - threading.active_count()
        before = native_threads()
        a = np.ones((1000, 1000), np.float32)
        einfold.einsum("ij,jk", a, a)
        print(native_threads() - before + 1)
    """
    cores = einfold.executor.host.worker_count() if limit != 1 else 1
    assert int(run(script, **settings)) == min(cores, limit or cores)


def test_a_forked_child_can_call_while_another_thread_does():
    script = """
        import threading
        product = einfold.compile("ij,jk", a, a)
        done = threading.Event()
        def keep_busy():
            while not done.is_set():
                product(a, a)
                einfold.einsum("ij,jk", a[: np.random.randint(2, 300)], a)  # Plans afresh.
        threading.Thread(target=keep_busy).start()
        statuses = []
        for _ in range(5):
            if not (child := os.fork()):
                right = (product(a, a) == 300).all() and einfold.einsum("ij,ij", a, a) == 90000
                os._exit(0 if right else 1)
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        print(statuses)
    """
    assert run(script) == "[0, 0, 0, 0, 0]"


def test_a_fork_during_another_threads_first_call_leaves_the_child_working():
    script = """
        import threading, time
        class Slow:  # It holds up the first import that the call makes.
            def find_spec(self, name, path, target=None):
                if name.startswith("llvmlite") and not importing.is_set():
                    importing.set()
                    time.sleep(0.3)
        importing = threading.Event()
        sys.meta_path.insert(0, Slow())
        threading.Thread(target=einfold.einsum, args=("ij,jk", a, a)).start()
        importing.wait()
        if not (child := os.fork()):
            __import__("signal").alarm(60)
            os._exit(0 if (einfold.einsum("ij,jk", a, a) == 300).all() else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert run(script) == "0"


def test_every_import_inside_a_function_holds_off_forks():
    def unguarded(node, in_function):
        if isinstance(node, ast.With) and ast.unparse(node.items[0]) == "loading()":
            return
        if in_function and isinstance(node, ast.Import | ast.ImportFrom):
            yield node.lineno
        for child in ast.iter_child_nodes(node):
            yield from unguarded(child, in_function or isinstance(node, ast.FunctionDef))

    # Only `torch.compile` runs the import in traceable.py, and it cannot trace a lock.
    paths = [p for p in Path(einfold.__file__).parent.rglob("*.py") if p.name != "traceable.py"]
    paths = [p for p in paths if re.search(r"(?m)^ +(from \S+ )?import ", p.read_text())]
    found = [(str(p), n) for p in paths for n in unguarded(ast.parse(p.read_text()), False)]
    assert paths
    assert not found


@pytest.mark.skipif(not find_spec("torch"), reason="PyTorch sets the mode")
def test_workers_follow_the_callers_treatment_of_subnormals():
    script = """
        import torch
        tiny, ones = np.full((1500, 1500), 1e-42, np.float32), np.ones((1500, 1500), np.float32)
        for flushes in (True, False, True, False):
            flushes = torch.set_flush_denormal(flushes) and flushes
            for _ in range(3):
                result = einfold.einsum("ij,ij->ij", tiny, ones).view(np.int32)
                assert np.count_nonzero(result) == (0 if flushes else result.size)
        print("done")
    """
    assert run(script) == "done"


@on_linux
def test_release_memory_gives_back_the_blocks_of_freed_results():
    script = """
        def resident_mib():
            pages = int(open("/proc/self/statm").read().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE") >> 20
        x = np.ones(3000)
        einfold.einsum("i,j", x[:200], x[:200])
        before = resident_mib()
        einfold.einsum("i,j", x, x)
        kept = resident_mib() - before
        einfold.release_memory()
        print(kept > 60, resident_mib() - before < kept - 60, einfold.einsum("i,j", x, x).sum())
    """
    assert run(script) == "True True 9000000.0"


def test_ctrl_c_ends_a_call_of_hours_and_leaves_the_process_usable():
    script = f"""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        endless = np.broadcast_to(np.int64(1), (1000, 10**8))
        product = einfold.compile("ik,jk", endless, endless)
        threading.Timer(0.2, os.kill, (os.getpid(), {signal.SIGINT.value})).start()
        try:
            product(endless, endless)
        except KeyboardInterrupt:
            print(einfold.einsum("ij,jk", a, a)[0, 0])
    """
    assert run(script) == "300"


def test_many_threads_get_the_same_bits_from_one_contraction():
    rng = np.random.default_rng(0)
    shapes = (60, 5000), (5000, 40), (40, 70)
    cases = [[rng.standard_normal(shape, np.float32) for shape in shapes] for _ in range(4)]
    contraction = einfold.compile("ij,jk,kl->il", *cases[0])
    alone = [contraction(*case).tobytes() for case in cases]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda case: contraction(*case).tobytes(), cases * 50)) == alone * 50


def test_threads_that_plan_allocate_and_release_at_once_keep_their_own_results():
    def work(number):
        x, ones = np.full(200, float(number)), np.ones(200)
        for call in range(1500):
            length = 200 if call % 3 else 1 + (call * number) % 200
            result = einfold.einsum("i,j->ij", x[:length], ones)
            if call % 500 == number:
                einfold.release_memory()
            if result.min() != number or result.max() != number:
                return False
        return True

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 5)))


def test_repeated_calls_leak_no_references():
    a = np.ones((200, 200))
    contraction = einfold.compile("ij,jk", a, a)
    rows = (n % 200 for n in range(10**6))
    watched = a, a.dtype, None, np.ndarray

    def counts_after(calls):
        for _ in range(calls):
            contraction(a, a)
            contraction(a.T, a)
            einfold.einsum("ij->ji", a)
            einfold.einsum("ij,kj", a[: 1 + next(rows)], a)
        return list(map(sys.getrefcount, watched))

    before = counts_after(400)  # A shape's second call leaves a plan, which holds the dtype.
    assert np.abs(np.subtract(counts_after(200), before)).max() < 50
