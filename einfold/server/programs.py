"""A program without its data: what it may be, what it costs, and running it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from einfold.cache import MIB, cached
from einfold.errors import ArgumentError, DeviceError, LimitError, ShapeError
from einfold.executor.backend import Array
from einfold.executor.backends import get_fuser
from einfold.executor.devices import Device, current, move
from einfold.options import ByLabel
from einfold.planner.form import Form
from einfold.program.compiled import machine_of
from einfold.program.costs import tally
from einfold.program.fusion.runs import Setting
from einfold.program.graph import Graph
from einfold.program.prepared import Prepared, prepare
from einfold.program.primitives.contracting import Contracting
from einfold.program.primitives.sparse import SparseEinsum
from einfold.program.pytree import PyTree
from einfold.program.recording import read_defaults, require_form
from einfold.program.stored import Recording, from_document
from einfold.program.tracer import form_of
from einfold.schemas.footprint import footprint
from einfold.schemas.forms import HostArray, HostTensor, TensorForm
from einfold.schemas.sparse import SparseForm
from einfold.server.settings import Settings
from einfold.server.spec import device_for, on_host

_EXHAUSTIVE = ("optimal", "branch-all")  # opt_einsum's searches that take factorial time.
_LONG_STEPS = 256
_MOST_TEXT_KEPT = 2**17  # Characters: what a short program takes, unless it has large constants.
# Fusing takes a third of a millisecond a step, for which a request holds the interpreter's lock.
_MOST_FUSED_STEPS = 1000

Loaded: TypeAlias = Callable[..., Sequence[Array]]
"""From a graph's inputs to its outputs."""


class ProgramSpec(NamedTuple):
    """A program without its data. It is hashable, so that it keys the cache of costs."""

    graph: Graph
    results: PyTree
    forms: tuple[TensorForm, ...]
    """The forms of the operands, and then of the constants."""
    options: ByLabel
    """The options for all its einsums, with a backend that is not `"auto"`."""

    def limited_to(self, nbytes: int) -> "ProgramSpec":
        return self._replace(options=ByLabel({**self.options, "memory_limit": nbytes}))


class Fusion(NamedTuple):
    """How a planned graph's steps are joined. A job saves it, so it has only JSON's types."""

    is_fused: bool = False
    most_bytes: int | None = None

    def prepared(self, graph: Graph) -> Prepared:
        setting = Setting(get_fuser(None), (), self.most_bytes) if self.is_fused else None
        return Prepared(graph, setting)

    def load(self, graph: Graph, device: Device) -> Loaded:
        """`device` must be the current one."""
        return self.prepared(graph).load(machine_of(device), ())


class ProgramCost(NamedTuple):
    """What admission needs of a planned program."""

    graph: Graph
    fusion: Fusion
    work: tuple[int, ...]
    """Each step's multiply-adds."""
    multiply_adds: int
    peak_bytes: int
    """The working memory, beyond the operands and the outputs."""
    outputs: tuple[Form, ...]


def read_program(
    document: Mapping[str, Any], count: int, given: Mapping[str, Any], settings: Settings
) -> tuple[ProgramSpec, Sequence[HostArray]]:
    """A checked program and its constants. `count` is the number of the request's operands."""
    length = len(steps) if isinstance(steps := document.get("steps"), list) else 0
    settings.require("max_program_steps", length, "the program has {} steps")
    text = json.dumps(document) if length <= _LONG_STEPS else ""
    is_short = 0 < len(text) <= _MOST_TEXT_KEPT
    graph, constants, _, results = _checked(text) if is_short else from_document(document)
    settings.require("max_operands", len(graph.inputs), "the program has {} inputs")
    settings.require("max_operands", len(graph.outputs), "the program has {} outputs")
    if count != (expected := len(graph.inputs) - len(constants)):
        raise ShapeError(f"the program takes {expected} operand(s), but {count} were given")
    options = read_defaults(given)
    if options.get("backend", "auto") == "auto":
        options = ByLabel({**options, "backend": settings.backend})
    require_allowed(options, 0, settings)
    labels = 0
    for primitive, operands, _ in graph.steps:
        settings.require("max_operands", len(operands), "a step has {} operands")
        if isinstance(primitive, Contracting | SparseEinsum):
            labels += len(primitive.subscripts.axes)
            require_allowed({**options, **primitive.options}, len(operands), settings)
    settings.require("max_equation_length", labels, "the equations' lengths add up to {}")
    return ProgramSpec(graph, results, (), options), constants


@cached(4 * MIB, lambda stored, text: len(text) + footprint(stored))
def _checked(text: str) -> Recording:
    """The program in `text`. It is cached, since checking takes longer than a small run does."""
    return from_document(json.loads(text))


def require_allowed(options: Mapping[str, Any], count: int, settings: Settings) -> None:
    """Raise unless the server may plan and run a contraction of `count` operands in this way."""
    strategy, seconds = options.get("optimize"), options.get("time_limit")
    most = settings.max_search_seconds
    if seconds is not None and seconds > most:
        raise LimitError(
            f"time_limit={seconds:g} is past max_search_seconds={most:g}; "
            "search on your own machine, and send the plan",
            "max_search_seconds",
        )
    if isinstance(strategy, str) and strategy.lower() in _EXHAUSTIVE:
        subject = f"optimize={strategy!r} would try every order of {{}} operands"
        settings.require("max_exhaustive_operands", count, subject, "; use 'auto'")
    if options["backend"] == "cuda" and settings.backend != "cuda":
        raise DeviceError(f"backend 'cuda' is off: this server has --backend {settings.backend}")


def program_cost(spec: ProgramSpec) -> ProgramCost:
    for position, (given, form) in enumerate(zip(spec.forms, spec.graph.inputs)):
        if isinstance(given, SparseForm):
            raise ArgumentError(f"input {position} is sparse, but a program's must be dense")
        require_form(form_of(given), form, position)
    is_fused = spec.options["backend"] == "cpu" and len(spec.graph.steps) <= _MOST_FUSED_STEPS
    prepared = prepare(spec.graph, (), get_fuser(None) if is_fused else None, spec.options)
    graph, fusion = prepared.planned, Fusion(is_fused, spec.options.get("memory_limit"))
    if fusion.most_bytes:  # It may have met the limit without being told of it.
        prepared = fusion.prepared(graph)
    work, _ = tally(graph)
    outputs = tuple(graph.results)
    return ProgramCost(graph, fusion, tuple(work), sum(work), prepared.peak_bytes, outputs)


def run_program(
    loader: Callable[[ProgramCost, Device], Loaded],
    cost: ProgramCost,
    backend: str,
    operands: Sequence[Array],
) -> list[HostTensor]:
    """The operands may be on the host or the device."""
    device = device_for(backend)
    with current(device):
        outputs = list(loader(cost, device)(*(move(operand, device) for operand in operands)))
        return [on_host(outputs.pop(0)) for _ in cost.outputs]
