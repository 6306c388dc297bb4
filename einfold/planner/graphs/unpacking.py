"""Quantized weights that only multiply a vector are unpacked in registers, and never stored."""

from collections import Counter
from collections.abc import Iterator, Sequence

from einfold.planner.graphs.operations import UNPACKING, Access, Buffer, Home, Operation
from einfold.planner.graphs.storage import ZERO_BYTES
from einfold.planner.semiring import SUM_PRODUCT


def with_vector_products(
    operations: Sequence[Operation], buffers: list[Buffer]
) -> Iterator[Operation]:
    touches = Counter(access.buffer for each in operations for access in each.accesses)
    unpacked = {
        buffer: each
        for each in operations
        if not each.is_contraction and each.function in UNPACKING
        if touches[buffer := each.result.buffer] == 2 and buffers[buffer].home is Home.SHARED
    }
    fused = {
        at: unpacked[access.buffer]
        for at, each in enumerate(operations)
        for access in each.operands
        if access.buffer in unpacked and _is_vector_product(each, access, unpacked[access.buffer])
    }
    dropped = {each.result.buffer for each in fused.values()}
    for at, operation in enumerate(operations):
        if at in fused:
            yield from _accumulating(operation, fused[at], buffers)
        elif operation.result.buffer not in dropped:
            yield operation


def _is_vector_product(operation: Operation, weights: Access, unpacking: Operation) -> bool:
    """Whether each weight is in one term, and each of the unpacking's labels is a part of one."""
    function, written = operation.function, unpacking.result
    return (
        operation.is_contraction
        and (len(operation.operands), function.semiring, function.alpha) == (2, SUM_PRODUCT, 1)
        and len({access.dtype for access in operation.accesses}) == 1
        and all(weights.strides)
        and set(weights.strides) <= set(written.strides)
        and weights.footprint(operation.sizes) == written.footprint(unpacking.sizes)
    )


def _accumulating(
    product: Operation, unpacking: Operation, buffers: list[Buffer]
) -> Iterator[Operation]:
    weights, vector = sorted(product.operands, key=lambda x: x.buffer != unpacking.result.buffer)

    def relabelled(access: Access) -> Access:
        pairs = list(zip(weights.strides, access.strides))
        wholes = (max(x for x in pairs if x[0] <= part) for part in unpacking.result.strides)
        strides = (n * part // whole for (whole, n), part in zip(wholes, unpacking.result.strides))
        return access._replace(strides=tuple(strides))

    result = product.result
    if not product.function.adds:
        sizes = tuple(size for size, stride in zip(product.sizes, result.strides) if stride)
        buffers.append(Buffer(Home.LITERAL, ZERO_BYTES))
        zero = Access(len(buffers) - 1, 0, (0,) * len(sizes), result.dtype)
        cleared = result._replace(strides=tuple(filter(None, result.strides)))
        yield Operation("copy", sizes, (zero,), cleared, product.origin)
    operands = (*unpacking.operands, relabelled(vector))
    function = UNPACKING[unpacking.function]
    yield Operation(function, unpacking.sizes, operands, relabelled(result), product.origin)
