"""The traced functions that become einsums: `einsum` itself, `@` and `sum`."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from einfold.cache import MIB, cached
from einfold.engine.axes import letters
from einfold.engine.operands import Kind, kind_of
from einfold.errors import ShapeError
from einfold.options import DEFAULTS, Options
from einfold.planner.bind import MOST_AXES, Shape, bind, conjugated_operands
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.form import Form
from einfold.planner.order.goal import Goal
from einfold.planner.order.paths import path_from_tree
from einfold.planner.order.search import choose_order
from einfold.planner.parse import Equation, parse
from einfold.program.checks import read_axes
from einfold.program.graph import GraphStep, repeat
from einfold.program.primitive import FORM_BYTES, checked_form
from einfold.program.primitives.contracting import stored_options
from einfold.program.primitives.einsum import Einsum
from einfold.program.primitives.elementwise import where
from einfold.program.primitives.shapes import broadcast_to, reshape
from einfold.program.promotion import astype
from einfold.program.subscripts import has_window, subscripts_of
from einfold.program.tracer import Tracer, as_tracer, provides

_MADE_UP = frozenset(letters(range(2 * MOST_AXES)))  # The labels of counted axes.
tensor_levels: set[int] = set()
"""The open traces that have one of PyTorch's tensors among their arguments."""


def stands_for_tensor(value: Any) -> bool:
    if type(value) is Tracer:
        return value.level in tensor_levels
    return kind_of(value) is Kind.TORCH


def einsum(
    equation: Equation,
    given: Sequence[Any],
    dtype: DType | None = None,
    options: Options = DEFAULTS,
) -> Tracer:
    """What `einfold.einsum` does when an operand is traced."""
    operands = list(map(as_tracer, given))
    forms = tuple([x.form for x in operands])
    step, wanted, shape = _bound(equation, forms, dtype, options)
    if wanted != forms:
        operands = [reshape(astype(x, n.dtype), n.shape) for x, n in zip(operands, wanted)]
    for at in conjugated_operands([x.dtype for x in forms], step.form.dtype, options):
        operands[at] = operands[at].conj()
    if options.boundary == "normalize":
        result = astype(_normalized(cast(Einsum, step.primitive), operands), step.form.dtype)
    else:
        result = repeat(step, operands)
    return reshape(result, shape) if equation.groups else result


def _normalized(einsum: Einsum, given: Sequence[Tracer]) -> Tracer:
    """Divided by the same contraction with the windowed operand all ones, or 0 where that is 0."""
    operands = [astype(x, working_dtype(x.dtype)) for x in given]
    one, terms = astype(1, operands[0].dtype), einsum.subscripts.terms
    weights = einsum(
        *(broadcast_to(one, x.shape) if has_window(term) else x for x, term in zip(operands, terms))
    )
    return where(weights == 0, 0, einsum(*operands) / where(weights == 0, 1, weights))


@cached(16 * MIB, lambda _, equation, forms, *__: equation.nbytes + 2 * FORM_BYTES * len(forms))
def _bound(
    equation: Equation, forms: tuple[Form, ...], dtype: DType | None, options: Options
) -> tuple[GraphStep, tuple[Form, ...], Shape]:
    """The step, the forms in which it takes the operands, and the shape that the caller gets."""
    shapes, dtypes = zip(*forms)
    network = bind(equation, shapes, dtypes, dtype, options)
    if not isinstance(options.optimize, str | bool):  # A plan or an optimiser is stored as a path.
        tree = choose_order(network, options.optimize, Goal(options.minimize)).tree
        options = options._replace(optimize=path_from_tree(tree))
    names = tuple(n if isinstance(n, str) and n not in _MADE_UP else "" for n in network.names)
    primitive = Einsum(
        subscripts_of(network), options.semiring, stored_options(options), None, names=names
    )
    primitive = primitive.renumbered(primitive.subscripts)
    subscripts = primitive.subscripts
    wanted = tuple(Form(subscripts.shape_of(term), network.dtype) for term in subscripts.terms)
    return GraphStep(primitive, (), checked_form(primitive, *wanted)), wanted, network.merged_shape


def matmul_equation(a: Shape, b: Shape) -> str:
    if not (a and b) or a[-1] != b[-2:][0]:
        raise ShapeError(f"shapes {a} and {b} do not fit a matrix product")
    rows, columns = "i" * (len(a) > 1), "k" * (len(b) > 1)
    return f"...{rows}j,...j{columns}->...{rows}{columns}"


@provides(np.matmul)
def _matmul(left: Any, right: Any) -> Tracer:
    a, b = as_tracer(left), as_tracer(right)
    return einsum(parse(matmul_equation(a.shape, b.shape)), (a, b))


def accumulated_dtype(dtype: DType) -> DType:
    """The dtype of NumPy's sums and products, which widen integers."""
    return np.zeros(0, dtype).sum().dtype if dtype.kind in "biu" else dtype


@provides(np.sum)
def _sum(a: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    labels = tuple(range(a.ndim))
    axes = labels if axis is None else read_axes(axis, a.ndim)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"axes {axis} are not distinct")
    result = astype(a, accumulated_dtype(a.dtype) if dtype is None else dtype)
    if axes:
        kept = tuple(label for label in labels if label not in axes)
        result = einsum(Equation((labels,), kept), [result])
    shape = [1 if label in axes else length for label, length in enumerate(a.shape)]
    return reshape(result, shape) if keepdims else result
