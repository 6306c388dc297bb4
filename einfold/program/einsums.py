"""The engine's part in a program: it orders and compiles one einsum at a time."""

from collections.abc import Sequence
from typing import Any

from einfold.engine.call import Call
from einfold.engine.compiled import Compiled
from einfold.executor.backend import dense_form
from einfold.executor.devices import Device
from einfold.planner.dtypes import DType
from einfold.planner.form import Form
from einfold.planner.order.graph import Tree
from einfold.planner.order.search import read_options_and_strategy
from einfold.planner.parse import parse
from einfold.planner.plan import Plan

Spelled = tuple[str, dict[str, Any]]
"""An einsum as a user would write it: the equation's text, and the options."""


def compile_einsum(
    einsum: Spelled,
    operands: Sequence[Form],
    device: Device = None,
    fits_device: bool = True,
    order: str = "any",
    dtype: DType | None = None,
) -> Compiled:
    equation, options = einsum
    if device is not None and options.get("backend", "auto") == "auto":
        options = {**options, "backend": "cuda"}
    first = Call(tuple(dense_form(*form) for form in operands), (True,) * len(operands), None)
    checked = read_options_and_strategy(options)._replace(order=order)
    return Compiled(parse(equation), dtype, checked, first, {}, fits_device, is_placed=False)


def tree_of(einsum: Spelled, operands: Sequence[Form]) -> Tree:
    return compile_einsum(einsum, operands, fits_device=False).ordered.tree


def plan_of(einsum: Spelled, operands: Sequence[Form]) -> Plan:
    return compile_einsum(einsum, operands, fits_device=False).plan
