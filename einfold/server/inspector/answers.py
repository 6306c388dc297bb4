"""What the page shows: how its fields were read, and a plan with its estimated time."""

import json
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from itertools import chain, count, repeat, zip_longest
from math import prod
from typing import Any

from einfold.errors import DTypeError, EinfoldError, EquationError, ShapeError
from einfold.executor.host import cache_bytes, instruction_set, worker_count
from einfold.options import DEFAULTS
from einfold.planner.bind import EllipsisAxis, Network, Shape, bind
from einfold.planner.brackets import Affine, BracketError, read_bracket
from einfold.planner.cpu.machine import machine_of
from einfold.planner.dtypes import read_dtype, working_dtype
from einfold.planner.duration import Speeds, cpu_speeds, duration_of, gpu_speeds
from einfold.planner.parse import Equation, parse, spell
from einfold.planner.plan import SavedOrder, saved_order
from einfold.planner.semiring import SEMIRINGS
from einfold.planner.sparse.steps import is_result_sparse
from einfold.planner.windows import WindowAxis
from einfold.schemas.sparse import SparseForm
from einfold.schemas.text import write_json
from einfold.server.inspector.fields import Mistake, Reading
from einfold.server.spec import ContractionSpec, plan_as_json

_FIELD_AT_FAULT = {EquationError: "equation", ShapeError: "shapes", DTypeError: "dtype"}


def describe_reading(reading: Reading, spec: ContractionSpec) -> dict[str, Any]:
    """The operands, the result and every size, or else the reason why they do not fit."""
    equation, shapes = parse(str(spec.equation)), [form.shape for form in spec.forms]
    try:
        network = bind(equation, shapes, [form.dtype for form in spec.forms], None, spec.options)
    except EinfoldError as error:
        reading = reading._replace(typed=reading.typed._replace(shapes=shapes))
        return describe_mistake(reading, Mistake(_FIELD_AT_FAULT.get(type(error)), error))
    stated = _stated_names(reading, network)
    letters = _ellipsis_letters(str(equation), list(map(str, network.names)))
    counts = [x.entries if isinstance(x, SparseForm) else None for x in spec.forms]
    is_sparse = is_result_sparse(network, counts)
    return {
        "operands": [x | {"entries": n} for x, n in zip(_operands(equation, shapes), counts)],
        "result": {
            "term": _terms(equation)[-1],
            "shape": _lengths(network.merged_shape),
            "bytes": prod(network.shape) * network.dtype.itemsize,
            "is_sparse": is_sparse,
        },
        "labels": [
            {
                "name": letters.get(str(name)) or spell([name]),
                "size": str(size),
                "kind": _kind(name),
                "is_inferred": _key(name) not in stated,
            }
            for name, size in sorted(zip(network.names, network.sizes), key=_ellipsis_first)
        ],
    }


def describe_mistake(reading: Reading, mistake: Mistake) -> dict[str, Any]:
    """The mistake, with the shapes that were read beside the terms that they would go with."""
    equation, shapes = reading.equation, reading.typed.shapes
    return {
        "operands": _operands(equation, shapes) if equation and shapes else [],
        "mistake": {"field": mistake.field, "detail": str(mistake.error)},
    }


def describe_plan(spec: ContractionSpec) -> bytes:
    """As JSON: the plan, its estimated times, and two forms in which it can be run again."""
    plan = json.loads(plan_as_json(spec))
    order, speeds = saved_order(plan), None if spec.sparse_counts else _speeds(plan)
    total = plan["executed_multiply_adds"] or 1
    answer = {
        "plan": _with_letters(plan),
        # Here they are exact, even where the counts are past the range of a float.
        "shares": [step["executed_multiply_adds"] / total for step in plan["steps"]],
        "estimate": speeds and duration_of(plan, speeds)._asdict(),
        "saved": write_json(order.to_dict()),
        "python": _python(spec, plan["equation"], order),
    }
    return write_json(answer).encode()


def _ellipsis_letters(equation: str, names: Sequence[str]) -> dict[str, str]:
    """Greek letters that the equation does not use, for the axes that a plan names `...2`, `...1`
    and so on. Those names would fill a box of the tree."""
    axes = range(sum(name.startswith("...") for name in names), 0, -1)
    letters = (chr(code) for code in count(ord("α")) if chr(code) not in equation)
    return dict(zip((str(EllipsisAxis(axis)) for axis in axes), letters))


def _ellipsis_first(item: tuple[Hashable, int]) -> int:
    return -item[0].from_right if isinstance(item[0], EllipsisAxis) else 0


def _with_letters(plan: dict[str, Any]) -> Any:
    """A name stands alone as a string, or in brackets within a step's equation."""
    text = write_json(plan)
    for name, letter in _ellipsis_letters(plan["equation"], plan["labels"]).items():
        text = text.replace(f"[{name}]", letter).replace(f'"{name}"', f'"{letter}"')
    return json.loads(text)


def _terms(equation: Equation) -> list[str]:
    return list(map(spell, (*equation.terms, equation.output), equation.groups or repeat(())))


def _operands(equation: Equation, shapes: Sequence[Shape]) -> list[dict[str, Any]]:
    pairs = zip_longest(_terms(equation)[:-1], map(_lengths, shapes))
    return [{"term": term, "shape": shape} for term, shape in pairs]


def _lengths(shape: Shape) -> list[str]:
    """As text, since JavaScript rounds a number of more than 53 bits."""
    return list(map(str, shape))


def _kind(name: Hashable) -> str:
    if isinstance(name, WindowAxis):
        return "written window" if name.length is None else "read window"
    return "ellipsis" if isinstance(name, EllipsisAxis) else "label"


def _key(name: Hashable) -> Hashable:
    if isinstance(name, WindowAxis):
        return name.affine.sorted()
    return name.sorted() if isinstance(name, Affine) else name


def _stated_names(reading: Reading, network: Network) -> Collection[Hashable]:
    """The names whose size was typed, by label or as the length of a whole axis."""
    stated: set[Hashable] = {*reading.typed.sizes}
    for key in reading.typed.sizes:
        with suppress(BracketError):
            stated.add(_key(read_bracket(key)))
    if reading.typed.shapes:
        stated.update(name for name in network.names if isinstance(name, EllipsisAxis))
        for term, groups in zip(network.equation.terms, network.equation.groups or repeat(())):
            grouped = set(chain(*(range(*group) for group in groups)))
            stated.update(_key(name) for at, name in enumerate(term) if at not in grouped)
    return stated


def _speeds(plan: dict[str, Any]) -> Speeds | None:
    """None for the NumPy backend, of which the planner has no model."""
    dtype = working_dtype(read_dtype(plan["output"]["dtype"]))
    if plan["backend"] == "cpu":
        family = instruction_set(), dtype, SEMIRINGS[plan["semiring"]]
        return cpu_speeds(machine_of(*family, cache_bytes(), worker_count()), dtype)
    return gpu_speeds(dtype) if plan["backend"] == "cuda" else None


def _python(spec: ContractionSpec, equation: str, order: SavedOrder) -> str:
    """A call that follows this plan with no search. A path alone would lose its slices."""
    options = {"optimize": order.to_dict() if order.slices else list(order.path)}
    for name in ("memory_limit", "sizes", "boundary", "semiring"):
        if (value := getattr(spec.options, name)) != getattr(DEFAULTS, name):
            options[name] = value
    keywords = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return f"einfold.einsum({equation!r}, *operands, {keywords})"
