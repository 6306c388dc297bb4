"""A program on the arrays of a library that does its own arithmetic, one step at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from einfold.adapters.arrays import as_arrays
from einfold.adapters.templates import network_for
from einfold.engine.arguments import template_of
from einfold.engine.operands import is_foreign
from einfold.engine.template import Template
from einfold.options import NO_OPTIONS, ByLabel
from einfold.planner.dtypes import DType
from einfold.planner.form import Form
from einfold.planner.order.search import read_options_and_strategy
from einfold.planner.parse import parse
from einfold.program.functions import Function, of_graph
from einfold.program.graph import Graph, GraphStep, interpret
from einfold.program.primitive import Machine
from einfold.program.primitives.einsum import Einsum
from einfold.program.primitives.elementwise import Real, StopGradient, Ufunc, Where
from einfold.program.primitives.functions import Power
from einfold.program.primitives.indexing import Gather
from einfold.program.primitives.joining import Concatenate
from einfold.program.primitives.reductions import Reduction
from einfold.program.primitives.scans import Scan
from einfold.program.primitives.shapes import Broadcast, Reshape, Transpose
from einfold.program.primitives.slices import Slice
from einfold.program.promotion import Cast

# Their evaluation neither looks at values nor writes to an array.
_PORTABLE = (Ufunc, Where, Real, Reduction, Scan, Reshape, Transpose, Slice, Concatenate)


class Library:
    """An adapter whose library does the arithmetic. The operands of its methods are NumPy's arrays
    and that library's."""

    namespace: Any = np
    """The module with the library's versions of NumPy's functions."""

    def contract(self, template: Template, operands: Sequence[Any]) -> Any:
        raise NotImplementedError

    def einsum(self, template: Template, operands: Sequence[Any]) -> Any:
        """`contract` for any call. The library conjugates the operands itself."""
        if template.options.conjugate:
            conjugated = network_for(template, operands).conjugated
            conj = self.namespace.conj
            operands = [conj(x) if at in conjugated else x for at, x in enumerate(operands)]
            options = template.options._replace(conjugate=())
            template = template_of(template.equation, template.dtype, options)
        method = self._contract_split if template.equation.groups else self.contract
        return method(template, operands)

    def _contract_split(self, template: Template, operands: Sequence[Any]) -> Any:
        """`contract` for an equation with split axes, which the library splits and merges."""
        equation, network = template.equation, network_for(template, operands)
        split = [
            self.reshape(x, operand.shape) if groups else x
            for x, operand, groups in zip(operands, network.operands, equation.groups)
        ]
        plain = template_of(equation._replace(groups=()), template.dtype, template.options)
        result = self.contract(plain, split)
        if not equation.groups[-1]:
            return result
        return self.reshape(result, network.merged_shape, template.options.order)

    def apply(self, name: str, function: Function, operands: Sequence[Any]) -> Any:
        """The one result of a function that only einfold can compute. `name` is for errors."""
        raise NotImplementedError

    def own(self, array: Any) -> Any:
        """A program's result as the caller gets it."""
        return self.namespace.asarray(array)

    def reshape(self, array: Any, shape: tuple[int, ...], order: str = "K") -> Any:
        """The elements keep C's order. `order` is the layout, for a library that has layouts."""
        return self.namespace.reshape(array, shape)

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.astype(dtype)

    def stop_gradient(self, array: Any) -> Any:
        return array

    def broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        return self.namespace.broadcast_to(array, shape)

    def gather(self, array: Any, indices: Any, axis: int) -> Any:
        """`take_along_axis`, for NumPy indices in range. None if the library cannot index so."""
        key = list(np.indices(array.shape, sparse=True))
        key[axis] = indices
        return array[tuple(key)]

    def run(self, graph: Graph, inputs: Sequence[Any], options: ByLabel) -> list[Any]:
        """The outputs of a graph."""
        forms = graph.forms

        def perform(step: GraphStep, operands: list[Any]) -> Any:
            given = tuple(forms[number] for number in step.operands)
            alone = Graph(given, (step._replace(operands=tuple(range(len(given)))),), (len(given),))
            if not any(map(is_foreign, operands)):
                return np.asarray(run_plainly(of_graph(alone), operands, options)[0])
            result = self._natively(step, given, operands, options)
            if result is None:
                result = self.apply(step.primitive.name, of_graph(alone), operands)
            return result

        return list(map(self.own, interpret(graph, inputs, perform)))

    def _natively(
        self, step: GraphStep, forms: Sequence[Form], operands: Sequence[Any], options: ByLabel
    ) -> Any:
        """The step by the library's own operations, or None if it has none for it."""
        primitive, first = step.primitive, operands[0]
        match primitive:
            case Einsum():
                equation, own = primitive.call
                checked = read_options_and_strategy({**options, **own})
                return self.contract(template_of(parse(equation), None, checked), operands)
            case StopGradient():
                return self.stop_gradient(first)
            case Broadcast():
                return self.broadcast(first, primitive.shape)
            case Cast() if not primitive.is_checked:
                is_real_part = forms[0].dtype.kind == "c" and primitive.dtype.kind not in "bc"
                return self.cast(first.real if is_real_part else first, primitive.dtype)
            case Gather() if not is_foreign(operands[1]):
                indices = primitive.in_range(np, operands[1], forms[0].shape[primitive.axis])
                return self.gather(first, indices, primitive.axis)
            case Power() if is_foreign(operands[1]) and forms[1].dtype.kind == "i":
                return None  # Its exponents have to be checked.
        if isinstance(primitive, _PORTABLE):
            return primitive.evaluate(Machine(self.namespace), *forms)(*operands)
        return None


def run_plainly(
    function: Function, operands: Sequence[Any], options: ByLabel = NO_OPTIONS
) -> list[Any]:
    """The function's results by einfold's kernels, for operands whose values can be read."""
    arrays = as_arrays(operands)
    return function.compiled_for(arrays).run(arrays, range(len(arrays)), options)
