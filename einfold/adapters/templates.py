"""What adapters ask of a template about operands that the engine will not get."""

from collections.abc import Sequence
from string import ascii_letters
from typing import Any

from einfold.engine.arguments import template_of
from einfold.engine.call import Call
from einfold.engine.compiled import Compiled
from einfold.engine.factors import Factors, dtype_for
from einfold.engine.operands import read_form
from einfold.engine.ordering import Ordered
from einfold.engine.template import Template
from einfold.executor.backend import dense_form
from einfold.planner.bind import Network, bind
from einfold.planner.order.paths import path_from_tree
from einfold.planner.plan import SavedOrder

_FIRST_SPARE_LETTER = 0x100


def order_for(template: Template, operands: Sequence[Any]) -> Ordered:
    """Check any library's arrays against the template, and find their order."""
    forms = tuple(dense_form(*read_form(x)) for x in operands)
    commutes = all(form.dtype.kind != "O" for form in forms)
    return template.order(Call(forms, (True,) * len(forms), None, None, commutes))


def network_for(template: Template, operands: Sequence[Any]) -> Network:
    """Check any library's arrays, one for each term, against the equation."""
    forms = list(map(read_form, operands))
    shapes, dtypes = [form.shape for form in forms], [form.dtype for form in forms]
    return bind(template.equation, shapes, dtypes, template.dtype, template.options)


def promoted_by(factors: Factors, template: Template, operands: Sequence[Any]) -> Template:
    """The template whose product has the dtype of `alpha * product`, for a library to scale."""
    plain = network_for(template, operands).dtype
    dtype = dtype_for(factors, plain, template.dtype is not None, template.options)
    return template if dtype == plain else template_of(template.equation, dtype, template.options)


def unfolded(compiled: Compiled) -> Template:
    """The same contraction in the same order, but with its constants among its operands."""
    options = compiled.options
    if not isinstance(options.optimize, SavedOrder):
        options = options._replace(optimize=path_from_tree(compiled.ordered.tree))
    return template_of(compiled.equation, compiled.dtype, options)


def with_constants(compiled: Compiled, operands: Sequence[Any]) -> list[Any]:
    """The operands of `unfolded`."""
    every = list(operands)
    for position, constant in sorted(compiled.ordered.originals.items()):
        every.insert(position, constant)
    return every


def is_numpys(network: Network) -> bool:
    """Whether `numpy.einsum`, and so any library's, can express the network."""
    is_sum_product = network.semiring.name == "sum-product"
    return network.is_plain and is_sum_product and not network.writes_diagonal


def spell_for_numpy(network: Network) -> str:
    """The equation in single letters, with no ellipsis."""
    terms = (*(operand.axes for operand in network.operands), network.output)
    *inputs, output = ("".join(map(letter_for, term)) for term in terms)
    return f"{','.join(inputs)}->{output}"


def letter_for(label: int) -> str:
    """Those after the 52nd are not ASCII."""
    spare = label - len(ascii_letters)
    return ascii_letters[label] if spare < 0 else chr(_FIRST_SPARE_LETTER + spare)
