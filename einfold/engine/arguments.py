"""From a caller's equation and options, in any of their spellings, to a template."""

from collections.abc import Hashable, Mapping
from sys import getsizeof
from time import perf_counter
from typing import Any

from einfold.engine.template import TEMPLATE_BYTES, Template, templates
from einfold.log import is_logged, log
from einfold.options import DEFAULTS, Options
from einfold.planner.dtypes import DType, read_dtype
from einfold.planner.order.foreign import is_cotengra_tree
from einfold.planner.order.search import read_options_and_strategy
from einfold.planner.parse import Equation, parse, parse_interleaved

_CHARACTER_BYTES = 128  # The most that a template holds for each one of its equation.
MISSING: Any = object()
"""The first argument of a call that has none."""


def split_interleaved(arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """From `operand, labels, ..., [output labels]` to what `read_equation` takes, and the operands.

    The former is the lists of labels as tuples, with None for an implicit output.
    """
    end = len(arguments) - len(arguments) % 2
    output = arguments[end:]
    lists = (*arguments[1::2], *output)
    if end and set(map(type, lists)) <= {list, tuple}:
        return (*map(tuple, lists), *(() if output else (None,))), arguments[:end:2]
    equation = parse_interleaved(arguments[1::2], output)
    return (*equation.terms, equation.output), arguments[:end:2]


def read_equation(given: Any) -> Equation:
    """`given` is text, or what `split_interleaved` gave."""
    if isinstance(given, str):
        return parse(given)
    if isinstance(given, bytes):
        return parse(given.decode(errors="backslashreplace"))
    return parse_interleaved(given[:-1], () if given[-1] is None else given[-1:])


def read_call(first: Any, others: tuple[Any, ...]) -> tuple[Equation, tuple[Any, ...]]:
    """The equation and the operands of a call in either form."""
    if not isinstance(first, str | bytes):
        first, others = split_interleaved((first, *others))
    return read_equation(first), others


def look_up_frozen(
    equation: Any, dtype: Any, order: Any, casting: Any, options: dict[str, Any]
) -> tuple[Hashable, Template | None]:
    """The key of arguments that can be hashed but for a dict of `sizes` or a list of `conjugate`,
    or else None, and the template that is kept under it. The key has their members' types, as 8.0
    is refused but equals 8."""
    frozen = dict(options)
    if type(sizes := options.get("sizes")) is dict:
        frozen["sizes"] = (*sizes.items(), *map(type, sizes.values()))
    if type(positions := options.get("conjugate")) is list:
        frozen["conjugate"] = (*positions, *map(type, positions))
    key = (dict, equation, dtype, order, casting, *frozen.items(), *map(type, options.values()))
    try:
        return key, templates.get(key)
    except TypeError:
        return None, None


def read_template(
    equation: Any, dtype: Any, order: Any, casting: Any, options: Mapping[str, Any], key: Hashable
) -> Template:
    """The template for `einsum`'s arguments. It is kept under `key`, unless that is None."""
    began = perf_counter()
    is_text, checked = type(equation) is str, DEFAULTS
    parsed = parse(equation) if is_text else read_equation(equation)
    if key is not equation:
        checked = read_options_and_strategy({**options, "order": order, "casting": casting})
    requested = None if dtype is None else read_dtype(dtype)
    # A tree of cotengra's hashes by identity, but can be sliced in place.
    may_change = is_cotengra_tree(options.get("optimize")) if options else False
    if key is None or may_change or (checked is not DEFAULTS and checked.is_watched):
        return template_of(parsed, requested, checked)
    template = Template(parsed, requested, checked)
    if is_logged():
        log("parsed", perf_counter() - began, parsed)
    if is_text and checked is DEFAULTS:
        return templates.put(key, template, TEMPLATE_BYTES + _CHARACTER_BYTES * len(equation))
    return templates.put(key, template, template.nbytes + getsizeof(equation))


def template_of(equation: Equation, dtype: DType | None, options: Options) -> Template:
    """The template for arguments that have been checked."""
    if options.is_watched:  # No cache should keep a cluster or a callback alive.
        return Template(equation, dtype, options)
    key = (equation, dtype, options)
    if (template := templates.get(key)) is None:
        template = Template(equation, dtype, options)
        template = templates.put(key, template, template.nbytes)
    return template
