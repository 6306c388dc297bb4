"""The public view of a plan: its figures, its saved form and its printed form."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from math import prod
from operator import index
from typing import Any, NamedTuple

from einfold.errors import PathError
from einfold.lazy import lazy
from einfold.planner.arithmetic import divide_up, size_of
from einfold.planner.bind import Labels, Network, Shape
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Step
from einfold.planner.order.graph import Tree
from einfold.planner.order.paths import Path, path_from_tree
from einfold.planner.pairing import Pairing
from einfold.planner.parse import spell
from einfold.planner.passes.slices.boxes import read_windows, sizes_within
from einfold.planner.passes.slices.overheads import CPU
from einfold.planner.passes.slices.split import Widths, runs_by_level
from einfold.planner.render import count_chunks, executed_by, render

FORMAT_VERSION = 1
_MULTIPLY_ADDS_PER_TAP = 5 * 10**7  # A tap may be lowered afresh, which takes half a millisecond.


@dataclass(frozen=True, repr=False)
class Plan:
    """How a contraction runs, and what it costs. Print it to see the steps."""

    path: list[tuple[int, ...]]
    """The order of the steps, in opt_einsum's format."""
    steps: list[dict[str, Any]]
    """Each step's inputs, groups of labels, kernel and cost. A diagnostic, free to change."""
    multiply_adds: int
    """The product of the sizes of each pairwise step's labels, summed over steps and slices."""
    peak_bytes: int
    """Working memory beyond the operands and the result. A diagnostic, free to change."""
    sliced_labels: list[str]
    """The labels that a slice fixes at one index each, in the order of their nested loops."""
    slice_count: int
    """The product of their sizes."""
    _context: dict[str, Any] = field(default_factory=dict)

    @property
    def executed_multiply_adds(self) -> int:
        """Those that a run really does. A step runs once for a whole chunk of slices, and not again
        while only labels move that it does not depend on, so this is at most `multiply_adds`."""
        return sum(map(executed_by, self.steps))

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON-ready data, which `optimize=` takes back."""
        return deepcopy(self._as_data())

    def _as_data(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            **self._context,
            "path": [list(entry) for entry in self.path],
            "steps": self.steps,
            "multiply_adds": self.multiply_adds,
            "executed_multiply_adds": self.executed_multiply_adds,
            "peak_bytes": self.peak_bytes,
            "sliced_labels": self.sliced_labels,
            "slice_count": self.slice_count,
        }

    def __str__(self) -> str:
        return render(self._as_data())

    def __repr__(self) -> str:
        slices = f", {self.slice_count} slices" if self.sliced_labels else ""
        return (
            f"<einfold.Plan: {len(self.steps)} steps{slices}, {self.multiply_adds} multiply-adds>"
        )


class DeferredPlan(Plan):
    """The plan of a large network without slices. Its steps can have millions of labels in all, so
    they are lowered and described only when something is read that depends on them."""

    def __init__(self, tree: Tree, multiply_adds: int, complete: Callable[[], Plan]) -> None:
        known = {"path": list(path_from_tree(tree)), "multiply_adds": multiply_adds}
        vars(self).update(known, sliced_labels=[], slice_count=1, _complete=complete)

    @property
    def executed_multiply_adds(self) -> int:
        return self.multiply_adds

    def __getattr__(self, name: str) -> Any:
        if name not in ("steps", "peak_bytes", "_context"):
            raise AttributeError(name)
        return getattr(self._whole, name)

    def __eq__(self, other: object) -> bool:
        return self._whole == getattr(other, "_whole", other)

    def __reduce__(self) -> tuple[Any, ...]:
        return plan_from_dict, (self._as_data(),)

    @lazy
    def _whole(self) -> Plan:
        whole: Plan = self._complete()
        return whole


def effort_of(plan: Plan) -> int:
    """Its executed multiply-adds, plus as many as could be done in the time that the rest takes:
    sums over the windows of one operand, and starting chunks of slices, or taps."""
    if 0 in plan._context["sizes"]:
        return 0  # The sum is empty, and no step runs.
    chunks = count_chunks(plan._as_data()) if plan.sliced_labels else 0
    effort = plan.executed_multiply_adds + chunks * CPU.per_chunk
    for step in plan.steps:
        runs = step["runs"] * step["repeated"]
        effort += step["window_terms"] + runs * CPU.per_step
        effort += step["taps"] * max(runs, 1) * _MULTIPLY_ADDS_PER_TAP
    return effort


def plan_from_dict(data: Mapping[str, Any]) -> Plan:
    """The inverse of `Plan.to_dict`."""
    path = list(saved_order(data).path)
    figures = ("steps", "multiply_adds", "peak_bytes", "sliced_labels", "slice_count")
    others = "version", "path", "executed_multiply_adds"
    context = {k: v for k, v in data.items() if k not in (*figures, *others)}
    return Plan(path, *(data[name] for name in figures), _context=context)  # type: ignore[misc]


class SavedOrder(NamedTuple):
    """What is reused of a plan: its path and slices, and the network that they were found for."""

    path: Path
    operands: tuple[tuple[Labels, Shape], ...]
    output: Labels
    slices: tuple[tuple[int, int], ...] = ()
    """Each sliced label, and how many of its indices a chunk covers."""

    def to_dict(self) -> dict[str, Any]:
        """The least that `saved_order` reads back. A label's number is its name."""
        sliced = dict(self.slices)
        return {
            "version": FORMAT_VERSION,
            "path": self.path,
            "operands": [{"axes": axes, "shape": shape} for axes, shape in self.operands],
            "output": {"axes": self.output},
            "labels": list(range(max(sliced, default=-1) + 1)),
            "sliced_labels": list(sliced),
            "slice_widths": list(sliced.values()),
        }

    def require_fit(self, network: Network) -> None:
        """Raise unless `network` is the same, whatever its labels' names and its dtypes."""
        given = tuple((operand.axes, operand.shape) for operand in network.operands)
        if len(given) != len(self.operands):
            cause = f"it has {len(self.operands)} operands, not {len(given)}"
        elif given != self.operands:
            at = next(at for at, operand in enumerate(given) if operand != self.operands[at])
            saved_shape, shape = self.operands[at][1], given[at][1]
            differs = (
                "other labels" if saved_shape == shape else f"shape {saved_shape}, not {shape}"
            )
            cause = f"its operand {at} has {differs}"
        elif network.output != self.output:
            cause = "its output has other labels"
        elif any(label >= len(network.sizes) for label, _ in self.slices):
            cause = "it slices a label that this one lacks"
        else:
            return
        raise PathError(f"the plan is for another network: {cause}")


def saved_order(plan: Plan | Mapping[str, Any]) -> SavedOrder:
    """Read a plan, or a dict that `Plan.to_dict` wrote."""
    data = plan._as_data() if isinstance(plan, Plan) else plan
    if data.get("version") != FORMAT_VERSION:
        raise PathError(
            f"the plan has format version {data.get('version')!r}, "
            f"and this einfold reads version {FORMAT_VERSION}"
        )

    def integers(values: Any) -> tuple[int, ...]:
        return tuple(map(index, values))

    try:
        return SavedOrder(
            tuple(map(integers, data["path"])),
            tuple((integers(each["axes"]), integers(each["shape"])) for each in data["operands"]),
            integers(data["output"]["axes"]),
            _saved_slices(data),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise PathError(f"the plan is damaged: {type(error).__name__}: {error}") from None


def _saved_slices(data: Mapping[str, Any]) -> tuple[tuple[int, int], ...]:
    names = data.get("sliced_labels")
    if not names:
        return ()
    numbers = {name: number for number, name in enumerate(data["labels"])}
    widths = list(map(index, data.get("slice_widths") or [1] * len(names)))
    if len(widths) != len(names) or min(widths) < 1:
        raise ValueError("slice_widths must have a positive width for each of sliced_labels")
    if unknown := [name for name in names if name not in numbers]:
        raise ValueError(f"it slices {reprlib.repr(unknown[0])}, which is not one of its labels")
    return tuple({numbers[name]: width for name, width in zip(names, widths)}.items())


def describe(
    network: Network,
    tree: Tree,
    steps: Sequence[Step],
    peak_bytes: int,
    backend: str,
    widths: Widths | None = None,
    levels: Mapping[int, int] = {},
) -> Plan:
    """Put names to the steps that an executor was given. `levels` say, by a step's result, how many
    of the loops over the labels in `widths` are around it."""
    sizes, widths, pairings = network.sizes, widths or {}, [step.pairing for step in steps]
    windows = read_windows(pairings)
    in_chunk = sizes_within(sizes, widths, windows)
    in_slice = sizes_within(sizes, dict.fromkeys(widths, 1), windows)
    slice_count, runs = size_of(widths, sizes), runs_by_level(sizes, widths)
    texts = [str(name) for name in network.names]
    spellings = [spell([text]) for text in texts]

    def names(labels: Sequence[int]) -> list[str]:
        return list(map(texts.__getitem__, labels))

    def spelled(labels: Sequence[int]) -> str:
        return "".join(map(spellings.__getitem__, labels))

    operands = [
        {
            "axes": list(operand.axes),
            "shape": list(operand.shape),
            "dtype": operand.dtype.name,
            "diagonal": names([n for n in operand.labels if operand.axes.count(n) > 1]),
            "broadcast": names(
                [
                    n
                    for n in dict.fromkeys(operand.axes)
                    if n not in operand.labels and sizes[n] != 1
                ]
            ),
        }
        for operand in network.operands
    ]
    terms = {number: spelled(operand.labels) for number, operand in enumerate(network.operands)}
    described: list[dict[str, Any]] = []
    for step in steps:
        pairing = step.pairing
        terms[pairing.result] = spelled(step.layout)
        inputs = ",".join(map(terms.pop, pairing.inputs))
        dtype = network.dtype if step is steps[-1] else working_dtype(network.dtype)
        level = levels.get(pairing.result, 0)
        work = pairing.terms(in_slice) * slice_count if level else pairing.terms(sizes)
        executed = _executed(pairing, sizes, in_chunk, tuple(widths)[:level]) if level else work
        is_product, is_repeated = len(pairing.inputs) == 2, bool(level)
        stored = size_of(pairing.kept, in_chunk if level else sizes)
        described.append(
            {
                "inputs": list(pairing.inputs),
                "result": pairing.result,
                "equation": f"{inputs}->{terms[pairing.result]}",
                "batch": names(pairing.batch),
                "rows": names(pairing.rows),
                "columns": names(pairing.columns),
                "summed": names(pairing.summed),
                "kernel": step.kernel,
                "multiply_adds": work * is_product,
                "executed_multiply_adds": min(executed, work) * is_product,
                "runs": runs[level],
                "result_bytes": stored * dtype.itemsize,
                "offset": step.offset,
                "repeated": is_repeated,
                "window_terms": executed if pairing.windowing and not is_product else 0,
                "taps": step.taps,
            }
        )
    context = {
        "equation": str(network.equation),
        "backend": backend,
        "labels": names(range(len(sizes))),
        "sizes": list(sizes),
        "operands": operands,
        "output": {
            "axes": list(network.output),
            "shape": list(network.shape),
            "dtype": network.dtype.name,
        },
        "slice_widths": list(widths.values()),
        "semiring": network.semiring.name,
        "windows": [
            {
                "index": str(network.names[window.axis]),
                "length": sizes[window.axis],
                "is_written": window.axis in network.output,
                "boundary": "clamp" if window.clamps else "zero",
            }
            for window in network.windows
        ],
        "normalizes": network.normalizes,
    }
    multiply_adds = sum(step["multiply_adds"] for step in described)
    path, sliced = list(path_from_tree(tree)), names(list(widths))
    return Plan(path, described, multiply_adds, peak_bytes, sliced, slice_count, context)


def _executed(step: Pairing, sizes: Sequence[int], in_chunk: Sequence[int], loops: Labels) -> int:
    """The terms that a step adds up inside these loops. It shares out those of its own labels."""
    own = {*step.batch, *step.rows, *step.columns, *step.summed}
    terms = size_of(own.difference(loops), in_chunk) * size_of(own.intersection(loops), sizes)
    return terms * prod([divide_up(sizes[n], in_chunk[n]) for n in loops if n not in own])
