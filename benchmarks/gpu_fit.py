"""Fit the rates of the GPU's cost model: `python -m benchmarks.gpu_fit time|fit FILE`.

`time` runs, for a sample of the suites' steps, the specialised kernels that the model likes best,
some that it does not, and cuBLAS. `fit` needs SciPy and no GPU. It prints rates for planner/cuda/,
and how much slower than the best timed kernel the model's choices are.
"""

import argparse
import multiprocessing
import pickle
import random
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from types import SimpleNamespace
from unittest import mock

import numpy as np

import einfold
from benchmarks.suites import SUITES, load
from einfold.executor.backends import open_gpu
from einfold.executor.cuda.compiler import machine_code
from einfold.executor.cuda.factors import NO_FACTORS
from einfold.executor.cuda.launches import bind_specialised
from einfold.executor.cuda.specialised import step_source
from einfold.planner.cuda import cost, direct, fused, fusion, gemm, lower, tiled
from einfold.planner.cuda.general import General
from einfold.planner.cuda.loops import LEFT, RESULT, RIGHT, reach
from einfold.planner.cuda.specialise import price, priced
from einfold.planner.dtypes import read_dtype

_STEPS_PER_CASE, _CHAINS_PER_CASE = 8, 16
_LEAST_TERMS = 20_000  # Below this every kernel takes the time of a launch.
_BEST, _OTHERS = 5, 3  # Of each family of kernels, for each step.
_SLACK = 2.5
_BUFFER_BYTES = 2**32
_FAMILIES = {direct.Direct: direct, tiled.Tiled: tiled, fused.Fused: fused}


def steps_of(case, gpu):
    """The general kernels and the calls of cuBLAS that a case launches, and some of its chains."""
    kernels, chains = [], []

    def record(problem):
        schedule = lower.lower(problem, gpu)
        kernels.extend(launch.kernel for launch in schedule.code.launches)
        for run in fusion.runs(schedule.code.launches):
            nests = [schedule.code.launches[at].kernel.nest for at in run]
            chains.extend(tuple(nests[at : at + 2 + at % 3]) for at in range(len(run) - 1))
        return schedule

    backend = SimpleNamespace(
        name="cuda",
        device=None,
        capacity=2**62,
        storage_dtype=np.dtype,
        lower=record,
        converts=lambda given, dtype: False,
        scales_and_conjugates=True,
    )
    arrays = []
    for at, shape in enumerate(case.shapes):
        order = (case.memory_order and case.memory_order[at]) or range(len(shape))
        array = np.empty([shape[n] for n in order], read_dtype(case.dtype))
        arrays.append(array.transpose(np.argsort(order)))
    with mock.patch("einfold.engine.ordering.choose_backend", return_value=backend):
        einfold.plan(case.equation, *arrays, optimize=case.path or "auto", precision="half")
    general = [n for n in kernels if isinstance(n, General)]
    general = [n for n in general if n.nest.outputs * n.nest.sizes[3] >= _LEAST_TERMS]
    general = sorted(dict.fromkeys(general), key=lambda kernel: -kernel.choice.microseconds)
    half = _STEPS_PER_CASE // 2
    calls = [kernel for kernel in kernels if isinstance(kernel, gemm.Gemm)]
    steps = general[:half] + general[half :: len(general) // half + 1] + calls[:half]
    return steps + chains[:: len(chains) // _CHAINS_PER_CASE + 1]


def sample(job):
    """A step's kernels to time, with their prices, compiled to the disk. Those that the model puts
    far behind would teach it nothing."""
    step, gpu = job
    if isinstance(step, gemm.Gemm):
        return [(step, step, gemm.microseconds(step, gemm.RATES[rate_class(step)], gpu))]
    if isinstance(step, General):
        found = priced(step.nest, step.choice.splits, gpu, _SLACK)
    else:
        found = ((price(kernel, gpu), kernel) for kernel in fused.candidates(step, gpu))
    options = sorted(found, key=lambda row: row[0])
    near = [(step, kernel, time) for time, kernel in options if time < _SLACK * options[0][0]]
    chosen = []
    for family in _FAMILIES:
        ranked = [row for row in near if isinstance(row[1], family)]
        rest = ranked[_BEST:]
        chosen += ranked[:_BEST] + random.Random(0).sample(rest, min(len(rest), _OTHERS))
    for _, kernel, _ in chosen:
        machine_code(step_source(kernel), gpu.capability)
    return chosen


class Stopwatch:
    """Times kernels as a network runs them: in a graph, one after another."""

    def __init__(self):
        import cupy

        self.cupy, self.device = cupy, open_gpu(0)
        self.stream = cupy.cuda.Stream(non_blocking=True).use()
        # These read as ordinary numbers in every floating-point dtype.
        bits = cupy.random.randint(0x3C00, 0x3F00, _BUFFER_BYTES // 2, cupy.uint16)
        self.buffers = [bits, bits.copy(), bits.copy(), bits[: gemm.SCRATCH_BYTES].copy()]

    def microseconds(self, kernel, expected):
        cuda, stream = self.cupy.cuda, self.stream
        addresses = [buffer.data.ptr for buffer in self.buffers]
        if isinstance(kernel, gemm.Gemm):
            multiply = self.device.cublas.product(kernel)
            run = lambda: multiply(stream.ptr, NO_FACTORS, *addresses)  # noqa: E731
        else:
            matrices = len(kernel.steps) if isinstance(kernel, fused.Fused) else 1
            places = [(0, 0), *[(1, 0)] * matrices, (2, 0)]
            launch = bind_specialised(kernel, step_source(kernel), places, self.device)
            run = lambda: launch(stream.ptr, addresses, NO_FACTORS)  # noqa: E731
        run()
        repeats = int(min(max(400 / expected, 1), 40))
        stream.begin_capture()
        for _ in range(repeats):
            run()
        graph = stream.end_capture()
        events = [cuda.Event() for _ in range(3 if expected < 2000 else 2)]
        if expected < 2000:
            graph.launch(stream)
        events[0].record(stream)
        for event in events[1:]:
            graph.launch(stream)
            event.record(stream)
        stream.synchronize()
        return min(map(cuda.get_elapsed_time, events, events[1:])) * 1e3 / repeats


def fits_buffers(step):
    if type(step) is tuple:
        return max(max(nest.nbytes[1:]) for nest in step) < _BUFFER_BYTES / 2
    loops, types = (step.loops, step.types) if isinstance(step, gemm.Gemm) else step.nest[:2]
    spans = (reach(loops, side) * types.itemsize(side) for side in (LEFT, RIGHT, RESULT))
    return max(spans) < _BUFFER_BYTES / 2


def time_kernels(cases):
    stopwatch = Stopwatch()
    gpu = stopwatch.device.gpu
    with multiprocessing.get_context("spawn").Pool() as pool, stopwatch.device.current():
        found = pool.starmap(steps_of, [(case, gpu) for case in cases], 1)
        steps = filter(fits_buffers, dict.fromkeys(step for each in found for step in each))
        return gpu, [
            (step, kernel, stopwatch.microseconds(kernel, expected))
            for rows in pool.imap_unordered(sample, [(step, gpu) for step in steps])
            for step, kernel, expected in rows
        ]


def rate_class(kernel):
    family = _FAMILIES.get(type(kernel))
    return family.__name__ if family else gemm.rate_class(kernel.types)


def fit(gpu, rows):
    """Least squares on logarithms. Errors between one step's kernels count most: they mislead."""
    from scipy.optimize import least_squares

    families = {direct: cost.DIRECT_RATES, tiled: cost.TILED_RATES, fused: cost.FUSED_RATES}
    starts = {family.__name__: rates for family, rates in families.items()} | gemm.RATES
    predicted = {}
    for name, start in starts.items():
        own = [row for row in rows if rate_class(row[1]) == name]
        if not own:
            continue
        kernels, times = [row[1] for row in own], np.log([row[2] for row in own])
        family = _FAMILIES.get(type(kernels[0]))
        inputs = [family.work(kernel, gpu) for kernel in kernels] if family else kernels
        model = cost.microseconds if family else gemm.microseconds
        steps = np.unique([hash(row[0]) for row in own], return_inverse=True)[1]

        def predict(logs, start=start, model=model, inputs=inputs):
            rates = type(start)(*map(float, np.exp(logs)))
            return np.array([model(each, rates, gpu) for each in inputs])

        def errors(logs, start=start, times=times, steps=steps, predict=predict):
            error = np.log(predict(logs)) - times
            means = (np.bincount(steps, error) / np.bincount(steps))[steps]
            return np.concatenate([error - 0.4 * means, 0.1 * (logs - np.log(start))])

        logs = least_squares(errors, np.log(start), loss="soft_l1", f_scale=0.1, max_nfev=25).x
        spread = np.exp(np.median(abs(np.log(predict(logs)) - times))) - 1
        rates = ", ".join(f"{n}={value:.3g}" for n, value in zip(start._fields, np.exp(logs)))
        print(f"{name}: {len(own)} kernels, median error {spread:.0%}\n    {rates}")
        predicted |= dict(zip(kernels, predict(logs)))

    by_step = defaultdict(list)
    for step, kernel, measured in rows:
        by_step[step].append((predicted[kernel], measured))
    regrets = [
        min(timed, key=lambda row: row[0])[1] / min(row[1] for row in timed)
        for timed in by_step.values()
    ]
    print(f"{len(regrets)} steps: the choice takes {geometric_mean(regrets):.3f} times the best")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_fit", description=__doc__)
    parser.add_argument("action", choices=["time", "fit"])
    parser.add_argument("file", type=Path)
    parser.add_argument("suites", nargs="*", help="names or .jsonl files; by default, all")
    arguments = parser.parse_args()
    if arguments.action == "fit":
        fit(*pickle.loads(arguments.file.read_bytes()))
    else:
        cases = [case for suite in arguments.suites or SUITES["gpu"] for case in load(suite)]
        arguments.file.write_bytes(pickle.dumps(time_kernels(cases)))


if __name__ == "__main__":
    main()
