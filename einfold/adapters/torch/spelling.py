"""A template as the two strings that the registered operations take: an equation, and options.

Exported programs hold these strings, so a later release has to read what this one writes.
"""

from ast import literal_eval
from contextlib import suppress
from itertools import chain
from typing import Any

from einfold.adapters.torch.shapes import Bound
from einfold.engine.arguments import read_template
from einfold.engine.pickled import write_options
from einfold.engine.template import Template, templates
from einfold.errors import EquationError, OptionError, TraceError
from einfold.options import shown
from einfold.planner.order.paths import path_from_tree
from einfold.planner.parse import Equation, parse


def write(template: Template, bound: Bound) -> tuple[str, str]:
    """The options are a dict of literals, or nothing if they are all the defaults."""
    equation, options = template.equation, template.options
    if options.executor is not None or callable(options.progress):
        raise TraceError("PyTorch cannot record a call that has an executor or a progress function")
    if not isinstance(options.optimize, str | bool) and type(options.optimize) is not tuple:
        options = options._replace(optimize=path_from_tree(bound.order()[0]))
    if not _can_be_spelled(equation):
        names = dict.fromkeys(name for name in chain(*equation.terms, equation.output))
        renamed = {name: f"n{at}" for at, name in enumerate(names) if name is not ...}
        *terms, output = (
            tuple(renamed.get(name, name) for name in term)
            for term in (*equation.terms, equation.output)
        )
        equation = Equation(tuple(terms), output)
        options = options._replace(sizes={renamed[name]: n for name, n in options.sizes.items()})
    given = write_options(options, None)
    if template.dtype is not None:
        given["dtype"] = template.dtype.name
    return str(equation), repr(given) if given else ""


def read(equation: str, options: str) -> Template:
    key = (read, equation, options)
    if template := templates.get(key):
        return template
    given: Any = None
    with suppress(SyntaxError, ValueError):
        given = literal_eval(options or "{}")
    if not isinstance(given, dict):
        raise OptionError(f"options must be the text of a dict of literals, not {shown(options)}")
    dtype, order = given.pop("dtype", None), given.pop("order", "K")
    # A tracer has to know the result's strides, whatever the operands' turn out to be.
    order = order if order in ("C", "F") else "K"
    return read_template(equation, dtype, order, given.pop("casting", "safe"), given, key)


def _can_be_spelled(equation: Equation) -> bool:
    """The interleaved form takes labels that the text form has no spelling for."""
    try:
        return parse(str(equation)) == equation
    except EquationError:
        return False
