"""How the backend behaves in other people's programs."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import einfold
from einfold.executor.host import instruction_set
from einfold.planner.cpu.machine import AVX2, AVX512

PRELUDE = "import os, sys, numpy as np, einfold\na = np.ones((300, 300), np.int64)\n"
PRODUCT = "assert (einfold.einsum('ij,jk', a, a) == 300).all()\n"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run(script, **settings):
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(
        command, env=environment | settings, capture_output=True, text=True, timeout=60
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


def test_kernels_are_built_once_for_all_shapes_and_again_if_damaged(tmp_path):
    report = "print('einfold.executor.cpu.kernels.build' in sys.modules)"
    other_shapes = "einfold.einsum('ij,ij->j', a, a); einfold.einsum('ij,kj', a[:7], a.T)\n"
    assert run(PRODUCT + report, EINFOLD_CACHE_DIR=str(tmp_path)) == "True"
    assert run(other_shapes + report, EINFOLD_CACHE_DIR=str(tmp_path)) == "False"
    for path in tmp_path.rglob("*.o"):
        path.write_bytes(path.read_bytes()[:500])
    assert run(PRODUCT + report, EINFOLD_CACHE_DIR=str(tmp_path)) == "True"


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
    script = PRODUCT + "print(einfold.executor.host.instruction_set().name)"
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
        before = len(os.listdir("/proc/self/task"))
        a = np.ones((1000, 1000), np.int64)
        einfold.einsum("ij,jk", a, a)
        print(len(os.listdir("/proc/self/task")) - before + 1)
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


def test_repeated_calls_leak_no_references():
    a = np.ones((200, 200))
    contraction = einfold.compile("ij,jk", a, a)
    watched = a, a.dtype, None, np.ndarray

    def counts_after(calls):
        for _ in range(calls):
            contraction(a, a)
            contraction(a.T, a)
        return list(map(sys.getrefcount, watched))

    before = counts_after(2)
    assert np.abs(np.subtract(counts_after(200), before)).max() < 50
