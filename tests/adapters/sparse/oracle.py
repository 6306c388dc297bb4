"""Random sparse operands, and their einsum term by term."""

import numpy as np
import scipy.sparse as sp

import einfold
from tests.loops import OPERATIONS

DENSE = np.arange(24.0).reshape(4, 6) * (np.arange(24).reshape(4, 6) % 5 < 2)


def numbers(rng, shape, dtype=float):
    values = rng.integers(0, 4, shape)
    is_complex = np.dtype(dtype).kind == "c"
    return (values + 1j * rng.integers(0, 3, shape) if is_complex else values).astype(dtype)


def messy(rng, shape, dtype=float, layout="coo", share=0.4, index=np.int32):
    """It has duplicate and unsorted entries, stored zeros and empty rows."""
    count = int(np.prod(shape) * share)
    indices = [rng.integers(0, max(length, 1), count).astype(index) for length in shape]
    values = numbers(rng, count, dtype)
    if layout == "coo" or len(shape) != 2:
        return sp.coo_array((values, indices), shape)
    axis = layout == "csc"
    pointers = np.searchsorted(np.sort(indices[axis]), np.arange(shape[axis] + 1)).astype(index)
    return (sp.csc_array if axis else sp.csr_array)((values, indices[not axis], pointers), shape)


def layer(rng, equation, layout, dtype=float, sizes=None, share=0.1):
    sizes = {"i": 23, "j": 17, "k": 37, "l": 3} | (sizes or {})
    first, *others = ([sizes[n] for n in term] for term in equation.split("->")[0].split(","))
    return [messy(rng, first, dtype, layout, share), *(numbers(rng, n, dtype) for n in others)]


def dense_and_present(operand, zero=0):
    if not sp.issparse(operand):
        return np.asarray(operand), np.ones(np.shape(operand), bool)
    listed = operand.tocoo()
    dense, present = np.zeros(operand.shape, operand.dtype), np.zeros(operand.shape, bool)
    np.add.at(dense, listed.coords, listed.data)
    present[listed.coords] = True
    return np.where(present, dense, zero).astype(dense.dtype), present


def expected(equation, operands, semiring="sum-product"):
    """A term with an absent entry is left out."""
    add, multiply, zero, _ = OPERATIONS[semiring]
    given, output = equation.split("->")
    labels = "".join(dict.fromkeys(output + given.replace(",", "")))
    dtype = np.result_type(*(x.dtype for x in operands))
    product, exists = None, True
    with np.errstate(all="ignore"):
        for term, operand in zip(given.split(","), operands):
            own = "".join(n for n in labels if n in term)
            key = tuple(slice(None) if n in term else None for n in labels)
            dense, present = (
                np.einsum(f"{term}->{own}", x)[key] for x in dense_and_present(operand)
            )
            dense = dense.astype(dtype)
            product, exists = (
                dense if product is None else multiply(product, dense),
                exists & present,
            )
        terms = np.where(exists, product, np.array(zero).astype(dtype))
        summed = tuple(range(len(set(output)), len(labels)))
        result = terms
        for axis in reversed(summed):
            result = add.reduce(result, axis, dtype, initial=np.array(zero).astype(dtype))
    distinct = labels[: len(set(output))]
    whole = np.full([result.shape[distinct.index(n)] for n in output], zero, dtype)
    if not output:
        return np.asarray(result)
    np.einsum(f"{output}->{distinct}", whole)[...] = result
    return whole


def random_call(rng, dtype=float):
    """An equation with diagonals and broadcast axes, and operands of which some are sparse."""
    sizes = dict(zip("ijklm", rng.choice([1, 2, 3, 5, 9, 13], 5)))
    terms = [
        "".join(rng.choice(list(sizes), rng.integers(1, 4))) for _ in range(rng.integers(1, 5))
    ]
    held = sorted(set("".join(terms)))
    output = "".join(rng.permutation(held)[: rng.integers(0, 4)])
    if rng.random() < 0.25:
        output = "".join(rng.permutation(sorted(set(terms[0]))))
    if output and rng.random() < 0.1:
        output += output[0]
    operands = []
    for at, term in enumerate(terms):
        single = rng.choice(list(term)) if rng.random() < 0.1 else None
        shape = tuple(1 if label == single else int(sizes[label]) for label in term)
        if at == 0 or rng.random() < 0.3:
            layout, index = rng.choice(["coo", "csr", "csc"]), rng.choice([np.int32, np.int64])
            operands.append(messy(rng, shape, dtype, layout, rng.choice([0, 0.3, 0.9, 0.9]), index))
        else:
            array = numbers(rng, shape, dtype)
            operands.append([array, np.asfortranarray(array), array[::-1]][rng.integers(3)])
    return f"{','.join(terms)}->{output}", operands


def is_sparse_result(equation, operands):
    given, output = equation.split("->")
    sparse = [set(term) for term, x in zip(given.split(","), operands) if sp.issparse(x)]
    return bool(output) and (set(output) in sparse or len(sparse) == len(operands))


def assert_right(equation, operands, semiring="sum-product", **options):
    for _ in range(2):  # A call that recurs may take another way.
        got = einfold.einsum(equation, *operands, semiring=semiring, **options)
        _assert_result(got, equation, operands, semiring)


def _assert_result(got, equation, operands, semiring):
    assert sp.issparse(got) == is_sparse_result(equation, operands), equation
    dense, _ = dense_and_present(got, OPERATIONS[semiring][2])
    want = expected(equation, operands, semiring)
    np.testing.assert_allclose(dense, want, 1e-5, err_msg=equation, strict=True)
