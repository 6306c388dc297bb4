"""Train with einfold in the place of `torch.einsum`: single layers, and whole models.

python -m benchmarks.training [layers] [models] [--device cuda] [--dtype bfloat16] [--only TEXT]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import CDLL
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import einfold
from benchmarks.measure import memory_field, reset_peak_memory
from benchmarks.report import duration, table
from benchmarks.suites import Case, load
from benchmarks.training_models import MODELS, batches

_EINSUMS = {"torch": torch.einsum, "einfold": einfold.einsum}
_ROUNDS, _SECONDS_PER_ROUND, _LEAST_CALLS = 3, 0.1, 2
_PAUSE = 0.03  # Seconds, in which the last contender's threads stop spinning.
_MOST_ERROR = {torch.float32: 1e-4, torch.bfloat16: 3e-2}

Call = Callable[[], Any]


def seconds_of(call: Call, device: str) -> float:
    wait = getattr(torch, device).synchronize
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def race(calls: Mapping[Any, Call], device: str) -> dict[Any, float]:
    """Each contender's seconds: the median of a round of calls, in its best round."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            time.sleep(_PAUSE)
            times = [seconds_of(call, device)]
            while len(times) < _LEAST_CALLS or sum(times) < _SECONDS_PER_ROUND:
                times.append(seconds_of(call, device))
            best[name] = min(best[name], statistics.median(times))
    return best


def layer_steps(case: Case, device: str, dtype: Any, compiles: bool) -> dict[Any, Call]:
    """By library and mode, a layer's forward and backward pass, with its gradients checked."""
    torch.manual_seed(0)
    torch.compiler.reset()
    equation, new = case.equation, partial(torch.randn, dtype=dtype, device=device)
    operands = [new(shape, requires_grad=True) for shape in case.shapes]
    exact = [x.detach().double().requires_grad_() for x in operands]
    result = torch.einsum(equation, *exact)
    cotangent = new(result.shape)
    want = torch.autograd.grad(result, exact, cotangent.double())

    def step(layer: Any) -> Any:
        return torch.autograd.grad(layer(*operands), operands, cotangent)

    steps = {}
    for name, einsum in _EINSUMS.items():
        steps[name, "eager"] = partial(step, layer := partial(einsum, equation))
        if compiles:
            steps[name, "compiled"] = partial(step, torch.compile(layer, fullgraph=True))
    for name, each in steps.items():
        for got, right in zip(each(), want):
            assert (got - right).norm() <= _MOST_ERROR[dtype] * right.norm(), f"{name} is wrong"
    return steps


def layer_row(name: str, steps: Mapping[Any, Call], device: str) -> tuple[list[str], float]:
    """The speed is the better of PyTorch's times over the better of einfold's."""
    seconds = race(steps, device)
    theirs, ours = (min(t for key, t in seconds.items() if key[0] == side) for side in _EINSUMS)
    return [name, f"{theirs / ours:.2f}", *map(duration, seconds.values())], theirs / ours


def small_call(device: str) -> str:
    a = torch.randn(64, 64, device=device)

    def hundred(einsum: Any) -> None:
        for _ in range(100):
            einsum("ij,jk->ik", a, a)

    seconds = race({name: partial(hundred, f) for name, f in _EINSUMS.items()}, device)
    times = ", ".join(f"{name} {duration(each / 100)}" for name, each in seconds.items())
    return f"A 64×64 product without gradients: {times}."


class Training:
    """One library's copy of a model, trained under autocast on batches of varying length."""

    def __init__(self, name: str, library: str, device: str, dtype: Any, compiles: bool) -> None:
        scale = getattr(MODELS[name], device)
        self._device, self._dtype, self._batches = device, dtype, batches(scale, device)
        self._is_hooked, self._compiles = name == "XLNet" and library == "einfold", compiles
        torch.manual_seed(0)
        model = MODELS[name].build(_EINSUMS[library], scale.width, scale.depth).to(device)
        self._optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        self._model = torch.compile(model, fullgraph=True) if compiles else model
        self.losses: list[Any] = []
        for batch in self._batches:
            torch._dynamo.maybe_mark_dynamic(batch, 1)
        self._run(self._batches[:1])

    def epoch(self) -> float:
        """Its seconds."""
        return self._run(self._batches)

    def peak_bytes(self) -> int:
        """How far a step on the longest batch raises the memory in use."""
        self._optimizer.zero_grad()
        longest = [max(self._batches, key=torch.numel)]
        if self._device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self._run(longest)
            return torch.cuda.max_memory_allocated() - before
        einfold.release_memory()
        with _freeing_at_once():
            before = reset_peak_memory()
            self._run(longest)
            return memory_field("VmHWM") - before

    def _run(self, given: list[Any]) -> float:
        # With opt_einsum's search `torch.einsum` would be compiled again for each length. Without
        # it the order is from left to right, which is the best for these models.
        with _hooked(self._is_hooked), torch.backends.opt_einsum.flags(not self._compiles):
            return seconds_of(partial(self._steps, given), self._device)

    def _steps(self, given: list[Any]) -> None:
        for tokens in given:
            self._optimizer.zero_grad()
            with torch.autocast(self._device, torch.bfloat16, self._dtype is torch.bfloat16):
                loss = self._model(tokens)
            loss.backward()
            self._optimizer.step()
            self.losses.append(loss.detach())


@contextmanager
def _freeing_at_once() -> Iterator[None]:
    """glibc keeps freed blocks, which moves a peak by a quarter from run to run. Afterwards its
    thresholds are those that it reaches by itself in a program with large blocks."""
    libc, trim_threshold, mmap_threshold = CDLL(None), -1, -3
    libc.mallopt(mmap_threshold, 2**15)
    libc.malloc_trim(0)
    yield
    libc.mallopt(mmap_threshold, 2**25)
    libc.mallopt(trim_threshold, 2**26)


@contextmanager
def _hooked(is_hooked: bool) -> Iterator[None]:
    if is_hooked:
        einfold.integrations.torch.install()
    yield
    if is_hooked:
        einfold.integrations.torch.uninstall()


def model_row(name: str, theirs: Training, ours: Training) -> list[str]:
    """The best of three epochs counts. Before those, each side meets every length for the first
    time, and PyTorch goes first, so that einfold's first epoch shows its planning alone."""
    (_, first), *later = ([theirs.epoch(), ours.epoch()] for _ in range(1 + _ROUNDS))
    best = [min(times) for times in zip(*later)]
    memory = ours.peak_bytes() / theirs.peak_bytes()
    want, got = (torch.stack(each.losses).float() for each in (theirs, ours))
    assert want[-1] < want[0], f"{name} does not learn"
    error = float((got - want).abs().max() / want[0])
    speed = f"{best[0] / best[1]:.2f}"
    return [name, speed, *map(duration, (*best, first)), f"{memory:.2f}", f"{error:.2%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=["layers", "models"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--only", default="", help="layers and models whose names hold this text")
    parser.add_argument("--no-compile", dest="compiles", action="store_false")
    arguments = parser.parse_args()
    device, dtype = arguments.device, getattr(torch, arguments.dtype)
    modes = ["eager", "compiled"][: 1 + arguments.compiles]

    if "layers" in arguments.parts:
        found = [
            layer_row(case.id, layer_steps(case, device, dtype, arguments.compiles), device)
            for case in load("layers")
            if arguments.only in case.id
        ]
        head = ["Layer", "Speed", *(f"{name}, {mode}" for name in _EINSUMS for mode in modes)]
        print(table(head, [row for row, _ in found]))
        print(f"Geometric mean: {statistics.geometric_mean([n for _, n in found] or [1]):.2f}.")
        print(small_call(device), end="\n\n")
    if "models" in arguments.parts:
        rows = [
            model_row(
                f"{name}, {mode}",
                *(Training(name, each, device, dtype, mode == "compiled") for each in _EINSUMS),
            )
            for name in MODELS
            for mode in modes
            if arguments.only in f"{name}, {mode}"
            and (name != "XLNet" or (mode == "eager" and find_spec("transformers")))
        ]
        head = ["Model", "Speed", "torch", "einfold", "Its first epoch", "Peak memory", "Loss"]
        print(table(head, rows))


if __name__ == "__main__":
    main()
