"""Seeded random contractions, and NumPy's unoptimised answers to them."""

import math
import string

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [
    *map(
        np.dtype,
        ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"],
    ),
    BFLOAT16,
]
LAYOUTS = [
    "C",
    "F",
    "permuted",
    "stepped",
    "reversed",
    "broadcast",
    "unaligned",
    "byte-swapped",
    "read-only",
]


def random_equation(rng, operands=(1, 4), lengths=(1, 2, 3, 4, 5, 7), most_terms=20_000):
    """An equation with diagonals, one-sided sums, scalars and broadcast axes, and its shapes."""
    sizes = {}
    for label in string.ascii_letters[: rng.integers(1, 9)]:
        length = int(rng.choice(lengths))
        if math.prod(sizes.values()) * length <= most_terms or not sizes:
            sizes[label] = length
    terms, shapes = [], []
    for _ in range(rng.integers(operands[0], operands[1] + 1)):
        term = list(rng.permutation(list(sizes))[: rng.integers(0, len(sizes) + 1)])
        if term and rng.random() < 0.15 and sizes[term[0]] < 10:
            term.insert(rng.integers(len(term) + 1), term[0])
        broadcast = {label for label in term if rng.random() < 0.07}
        terms.append("".join(term))
        shapes.append(tuple(1 if label in broadcast else sizes[label] for label in term))
    used = sorted(set("".join(terms)))
    output = "".join(rng.permutation(used)[: rng.integers(0, len(used) + 1)])
    return f"{','.join(terms)}->{output}", shapes


def random_array(rng, shape, dtype="f8", layout="C"):
    """Small whole numbers, so that every order of summing gives exactly the same answer."""
    dtype = np.dtype(dtype)
    values = rng.integers(0 if dtype.kind in "ub" else -2, 3, shape)
    if dtype.kind == "b":
        values = np.asarray(rng.random(shape) < 0.3)
    if dtype.kind == "c":
        values = values + 1j * rng.integers(-2, 3, shape)
    return lay_out(rng, np.array(values).astype(dtype), layout)


def lay_out(rng, array, layout):
    if layout == "F":
        return array.copy(order="F")
    if layout == "permuted":
        order = rng.permutation(array.ndim)
        return array.transpose(order).copy().transpose(np.argsort(order))
    if layout == "stepped" and array.ndim:
        axis = rng.integers(array.ndim)
        return array.repeat(2, axis)[(*[slice(None)] * axis, slice(None, None, 2))]
    if layout == "reversed" and array.ndim:
        return np.flip(array, rng.integers(array.ndim))
    if layout == "broadcast" and array.size and array.ndim:
        return np.broadcast_to(array.take([0], rng.integers(array.ndim)), array.shape)
    if layout == "unaligned" and array.dtype.kind != "O":
        shifted = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
        shifted[...] = array
        return shifted
    if layout == "byte-swapped" and array.dtype.kind in "iufc" and array.dtype != BFLOAT16:
        return array.astype(array.dtype.newbyteorder())
    if layout == "read-only":
        array.flags.writeable = False
    return array


def expected(equation, *operands):
    """NumPy's answer, with half precision summed in float32 as einfold documents."""
    dtype = np.result_type(*operands)
    wide = np.float32 if dtype in (np.float16, BFLOAT16) else dtype
    with np.errstate(over="ignore"):
        result = np.einsum(equation, *(operand.astype(wide) for operand in operands))
        return np.asarray(result).astype(dtype)


def assert_same(got, want, note=""):
    got = np.asarray(got)
    assert (got.shape, got.dtype.name) == (want.shape, want.dtype.name), note
    assert np.array_equal(got, want), note
