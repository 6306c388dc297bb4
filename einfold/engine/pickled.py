"""A compiled contraction as it is pickled. This is a stored format, so it holds only Python's and
NumPy's own types. Machine code is left out: whoever opens it lowers the same order again."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from einfold.engine.arguments import read_equation
from einfold.engine.call import Call
from einfold.engine.compiled import Compiled
from einfold.errors import ArgumentError, PathError
from einfold.executor.backend import Array, ArrayForm
from einfold.executor.backends import get_backend, making_constants
from einfold.executor.devices import device_of, move, slowest_first
from einfold.options import DEFAULTS, Options
from einfold.planner.brackets import Affine
from einfold.planner.order.goal import Order
from einfold.planner.order.paths import path_from_tree, tree_from_path
from einfold.planner.order.search import read_options_and_strategy
from einfold.planner.parse import Equation
from einfold.planner.plan import SavedOrder

FORMAT_VERSION = 1


def write_state(compiled: Compiled) -> dict[str, Any]:
    ordered, first = compiled.ordered, compiled.first
    path = path_from_tree(ordered.tree)
    return {
        "version": FORMAT_VERSION,
        "equation": write_equation(compiled.equation),
        "dtype": compiled.dtype,
        "options": write_options(compiled.options, path),
        "operands": list(map(_write_form, first.forms)),
        "aligned": first.aligned,
        "device": first.home,
        "commutes": first.commutes,
        "constants": {
            at: _write_constant(array, form)
            for (at, array), form in zip(ordered.originals.items(), ordered.constant_forms)
        },
        "path": path,
        "sliced": ordered.sliced,  # Labels are counted in order of first appearance.
    }


def require_version(state: Mapping[str, Any]) -> None:
    if state["version"] != FORMAT_VERSION:
        raise PathError(
            f"the pickled Contraction has format version {state['version']!r}, "
            f"and this einfold reads version {FORMAT_VERSION}"
        )


def read_state(state: Mapping[str, Any]) -> Compiled:
    require_version(state)
    equation, constants = read_equation(state["equation"]), state["constants"]
    forms = tuple(map(_read_form, state["operands"]))
    compiled = Compiled(
        equation,
        state["dtype"],
        read_options_and_strategy(state["options"]),
        Call(forms, state["aligned"], state["device"], commutes=state["commutes"]),
        {at: _read_constant(constant) for at, constant in constants.items()},
        found=Order(tree_from_path(state["path"], len(equation.terms)), state["sliced"]),
    )
    given = tuple(map(_read_form, constants.values()))
    compiled.ordered = compiled.ordered._replace(constant_forms=given)
    return compiled


def write_equation(equation: Equation) -> Any:
    """As `read_equation` takes it. Only text has windows and groups, and only lists any label."""
    terms = (*equation.terms, equation.output)
    has_windows = any(isinstance(name, Affine) for term in terms for name in term)
    return str(equation) if has_windows or equation.groups else terms


def write_options(options: Options, path: Any) -> dict[str, Any]:
    """Those that are not the default, as a caller would give them."""
    if options.executor is not None or callable(options.progress):
        what = "a function as progress" if options.executor is None else "a cluster as executor"
        raise ArgumentError(
            f"a Contraction with {what} cannot be pickled, since that belongs to this process; "
            "compile one without it, with optimize=contraction.plan"
        )
    if isinstance(options.optimize, SavedOrder):
        options = options._replace(optimize=options.optimize.to_dict())
    elif callable(options.optimize):
        options = options._replace(optimize=path)
    return {
        name: dict(value) if isinstance(value, dict) else value
        for name, value, default in zip(Options._fields, options, DEFAULTS)
        if value != default
    }


def _write_form(form: ArrayForm) -> dict[str, Any]:
    return {"shape": form.shape, "strides": form.strides, "dtype": form.dtype}


def _read_form(data: Mapping[str, Any]) -> ArrayForm:
    return ArrayForm(data["shape"], data["strides"], data["dtype"])


def _write_constant(copy: Array, given: ArrayForm) -> dict[str, Any]:
    """NumPy's pickles may lose a layout or a byte order, and both decide the order of a sum. The
    form in which the constant was `given` decides the result's layout."""
    axes = slowest_first(copy.strides)
    elements = move(copy, None).transpose(axes)
    return {**_write_form(given), "elements": elements, "axes": axes, "device": device_of(copy)}


def _read_constant(data: Mapping[str, Any]) -> Array:
    if (device := data["device"]) is not None:
        get_backend("cuda", device)  # It loads CuPy, or says why it cannot.
    elements = data["elements"].astype(data["dtype"], copy=False)
    with making_constants(device):
        return move(elements.transpose(np.argsort(data["axes"])), device)
