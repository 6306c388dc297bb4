"""Adding up what a value's uses pass back to it."""

from collections import defaultdict
from collections.abc import Hashable

from einfold.planner.form import Form
from einfold.program.primitive import ZERO, Tangent, zeros
from einfold.program.primitives.indexing import ScatterAdd
from einfold.program.primitives.joining import concatenate
from einfold.program.primitives.shapes import Broadcast
from einfold.program.primitives.slices import AddSlices, Embed
from einfold.program.tracer import Tracer


class CotangentSum:
    """A read of a few elements passes back an array that is zero elsewhere. Such parts are added
    in one step, or `n` reads of one array would take time quadratic in `n`."""

    def __init__(self) -> None:
        self._dense: Tangent = ZERO
        self._slices: list[Tracer] = []
        self._scatters: defaultdict[Hashable, list[Tracer]] = defaultdict(list)

    def add(self, cotangent: Tracer) -> None:
        primitive, operands = cotangent.primitive, cotangent.operands
        if isinstance(primitive, Embed):
            self._slices.append(cotangent)
        elif isinstance(primitive, ScatterAdd) and _is_zero(operands[0]):
            shape, dtype = operands[1].form
            across = shape[: primitive.axis] + shape[primitive.axis + 1 :]
            self._scatters[primitive, across, dtype].append(cotangent)
        else:
            self._dense = self._dense + cotangent

    def total(self, form: Form) -> Tracer:
        if self._dense is ZERO and len(self._slices) == 1 and not self._scatters:
            return self._slices[0]
        total: Tracer = zeros(form) if self._dense is ZERO else self._dense
        if self._slices:
            add = AddSlices(tuple(x.primitive.spans for x in self._slices))
            total = add(total, *(x.operands[0] for x in self._slices))
        for first, *others in self._scatters.values():
            _, *joined = zip(*(x.operands for x in (first, *others)))
            axis = first.primitive.axis
            total = first.primitive(
                total, *(concatenate(x, axis) if others else x[0] for x in joined)
            )
        return total


def _is_zero(x: Tracer) -> bool:
    array = x.operands[0].array if isinstance(x.primitive, Broadcast) else None
    return array is not None and not array.shape and not array
