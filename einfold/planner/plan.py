"""The public view of a plan: its figures, its saved form and its printed form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from operator import index
from typing import Any, NamedTuple

from einfold.errors import PathError
from einfold.planner.bind import Labels, Network, Shape
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Step
from einfold.planner.order.graph import Tree
from einfold.planner.order.paths import Path, path_from_tree
from einfold.planner.parse import spell
from einfold.planner.render import render

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Plan:
    """How a contraction runs, and what it costs. Print it to see the steps."""

    path: list[tuple[int, ...]]
    """The order of the steps, in opt_einsum's format."""
    steps: list[dict[str, Any]]
    """Each step's inputs, groups of labels, kernel and cost. A diagnostic, free to change."""
    multiply_adds: int
    """The product of the sizes of each pairwise step's labels, summed over the steps."""
    peak_bytes: int
    """Working memory beyond the operands and the result. A diagnostic, free to change."""
    sliced_labels: list[str]
    slice_count: int
    _context: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON-ready data, which `optimize=` takes back."""
        from copy import deepcopy

        return deepcopy(self._as_data())

    def _as_data(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            **self._context,
            "path": [list(entry) for entry in self.path],
            "steps": self.steps,
            "multiply_adds": self.multiply_adds,
            "peak_bytes": self.peak_bytes,
            "sliced_labels": self.sliced_labels,
            "slice_count": self.slice_count,
        }

    def __str__(self) -> str:
        return render(self._as_data())

    def __repr__(self) -> str:
        return f"<einfold.Plan: {len(self.steps)} steps, {self.multiply_adds} multiply-adds>"


def plan_from_dict(data: Mapping[str, Any]) -> Plan:
    """The inverse of `Plan.to_dict`."""
    path = list(saved_order(data).path)
    figures = ("steps", "multiply_adds", "peak_bytes", "sliced_labels", "slice_count")
    context = {k: v for k, v in data.items() if k not in (*figures, "version", "path")}
    return Plan(path, *(data[name] for name in figures), _context=context)  # type: ignore[misc]


class SavedOrder(NamedTuple):
    """What is reused of a plan: its path, and the network that the path was found for."""

    path: Path
    operands: tuple[tuple[Labels, Shape], ...]
    output: Labels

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
        )
    except (KeyError, TypeError) as error:
        raise PathError(f"the plan is damaged: {type(error).__name__}: {error}") from None


def describe(
    network: Network, tree: Tree, steps: Sequence[Step], peak_bytes: int, backend: str
) -> Plan:
    """Put names to the steps that an executor was given."""
    sizes = network.sizes

    def names(labels: Sequence[int]) -> list[str]:
        return [str(network.names[label]) for label in labels]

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
    terms = {
        number: spell(names(operand.labels)) for number, operand in enumerate(network.operands)
    }
    described = []
    for step in steps:
        pairing = step.pairing
        terms[pairing.result] = spell(names(step.layout))
        inputs = ",".join(terms[tensor] for tensor in pairing.inputs)
        dtype = network.dtype if step is steps[-1] else working_dtype(network.dtype)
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
                "multiply_adds": pairing.terms(sizes) if len(pairing.inputs) == 2 else 0,
                "result_bytes": prod([sizes[label] for label in pairing.kept]) * dtype.itemsize,
                "offset": step.offset,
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
    }
    multiply_adds = sum(
        step.pairing.terms(sizes) for step in steps if len(step.pairing.inputs) == 2
    )
    return Plan(list(path_from_tree(tree)), described, multiply_adds, peak_bytes, [], 1, context)
