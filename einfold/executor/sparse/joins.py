"""Products of sparse tensors. A result has an entry wherever it has a term."""

import sys
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from einfold.errors import OutOfMemoryError
from einfold.executor.interruption import look
from einfold.executor.sparse.entries import (
    Entries,
    coalesced,
    concatenated,
    on_labels,
    regrouped,
    sort_keys,
)
from einfold.executor.sparse.terms import announce
from einfold.lazy import loading
from einfold.planner.bind import Labels
from einfold.planner.semiring import SUM_PRODUCT, Semiring

_PAIRS_AT_ONCE = 2**18  # Each takes some 100 bytes until it is added up.
_MOST_ROWS_PER_ENTRY, _SPARE_ROWS = 8, 2**16  # A compressed matrix takes memory for every row.


class Arithmetic(NamedTuple):
    semiring: Semiring
    most_pairs: int | None
    """A join that finds more pairs of entries raises `OutOfMemoryError`."""
    has_kernels: bool
    """Whether it may use the CPU's."""


def join(
    inputs: Sequence[Entries], terms: Sequence[Labels], labels: Labels, how: Arithmetic
) -> Entries:
    """The einsum of two. SciPy leaves out an entry whose value is 0."""
    shared = tuple(label for label in terms[0] if label in terms[1])
    rows, columns = (tuple(n for n in term if n in labels and n not in shared) for term in terms)
    left = _with_only(inputs[0], terms[0], (*rows, *shared), how.semiring)
    right = _with_only(inputs[1], terms[1], (*shared, *columns), how.semiring)
    is_usual = how.semiring == SUM_PRODUCT and _scipy_for(left)
    is_matrix_product = is_usual and set(shared).isdisjoint(labels)
    if is_usual and shared and not rows and not columns and _can_compress([left, right], [1, 1]):
        # SciPy would make NaN of an absent entry times an infinity.
        if np.isfinite(left.values).all() and np.isfinite(right.values).all():
            matrix = _in_scipy(_as_rows(left, 1)).multiply(_in_scipy(_as_rows(right, 1)))
            product = _from_rows(_from_scipy(matrix), left.shape, 1)
            return _with_only(product, shared, labels, how.semiring)
    elif is_matrix_product and _can_compress([left, right], [len(rows), len(shared)]):
        shape = (*left.shape[: len(rows)], *right.shape[len(shared) :])
        left, right = _as_rows(left, len(rows)), _as_rows(right, len(shared))
        _require_room(_terms_of(left, right), how)
        product = _from_rows(_from_scipy(_in_scipy(left) @ _in_scipy(right)), shape, len(rows))
        return on_labels(product, rows + columns, labels)
    every = (*rows, *shared, *columns)
    return _by_pairs(left, right, len(shared), [every.index(n) for n in labels], how)


def sample(
    inputs: Sequence[Entries],
    terms: Sequence[Labels],
    labels: Labels,
    how: Arithmetic,
) -> Entries:
    """The first input times the matrix product of the other two, which has the same labels."""
    rows, columns = (tuple(n for n in terms[0] if n in term) for term in terms[1:])
    shared = tuple(label for label in terms[1] if label not in rows)
    orders = (*rows, *columns), (*rows, *shared), (*shared, *columns)
    tensors, counts = (
        list(map(on_labels, inputs, terms, orders)),
        [len(rows), len(rows), len(shared)],
    )
    if not (how.has_kernels and _can_compress(tensors, counts)):
        product = join(inputs[1:], terms[1:], terms[0], how)
        return join([inputs[0], product], [terms[0]] * 2, labels, how)
    with loading():
        from einfold.executor.sparse.cpu import sampled_product

    wanted, left, right = map(_as_rows, tensors, counts)
    announce(count := _terms_of(left, right))
    sums, has_term = sampled_product(wanted, left, right, count, how.semiring)
    found = wanted.take(has_term)
    with np.errstate(all="ignore"):
        values = getattr(np, how.semiring.multiply)(found.values, sums[has_term])
    result = _from_rows(found._replace(values=values), tensors[0].shape, len(rows))
    return on_labels(result, orders[0], labels)


def _with_only(entries: Entries, term: Labels, labels: Labels, semiring: Semiring) -> Entries:
    entries = on_labels(entries, term, labels)
    return entries if len(labels) == len(term) else coalesced(entries, semiring)


def _terms_of(left: Entries, right: Entries) -> int:
    """Those of a product of two matrices whose rows are compressed."""
    return int(np.diff(right.indices[0]).take(left.indices[1]).sum())


def _require_room(pairs: int, how: Arithmetic) -> None:
    announce(pairs)
    if how.most_pairs is not None and pairs > how.most_pairs:
        raise OutOfMemoryError(
            f"a product of two sparse tensors has {pairs:,} terms, but memory_limit has room "
            f"for {how.most_pairs:,}; give a larger one"
        )


def _can_compress(tensors: Sequence[Entries], row_axes: Sequence[int]) -> bool:
    most = _MOST_ROWS_PER_ENTRY * sum(len(each.values) for each in tensors) + _SPARE_ROWS
    return all(max(prod(x.shape[:n]), prod(x.shape[n:])) <= most for x, n in zip(tensors, row_axes))


def _as_rows(entries: Entries, row_axes: int) -> Entries:
    """A matrix with compressed rows, each of which stands for an index of the first axes."""
    shape = entries.shape
    if (len(shape), row_axes) != (2, 1):
        sides = prod(shape[:row_axes]), prod(shape[row_axes:])
        entries = regrouped(entries, (row_axes, len(shape) - row_axes), sides, (1, 1))
    if entries.compressed != 0 and _scipy_for(entries):
        # It sorts by counting. It also adds up duplicates, which only sum-product leaves in.
        return _from_scipy(_in_scipy(entries).tocsr())
    return entries.sorted_along(0)


def _from_rows(matrix: Entries, shape: tuple[int, ...], row_axes: int) -> Entries:
    counts = row_axes, len(shape) - row_axes
    return matrix if counts == (1, 1) else regrouped(matrix, (1, 1), shape, counts)


def _scipy_for(entries: Entries) -> Any:
    """SciPy's module, if that is in use and takes such values."""
    return (
        entries.arrays is np and entries.values.dtype != object and sys.modules.get("scipy.sparse")
    )


def _in_scipy(matrix: Entries) -> Any:
    scipy, axis = _scipy_for(matrix), matrix.compressed
    if axis is None:
        return scipy.coo_array((matrix.values, matrix.indices), matrix.shape)
    held = matrix.values, matrix.indices[1 - axis], matrix.indices[axis]
    return (scipy.csc_array if axis else scipy.csr_array)(held, matrix.shape)


def _from_scipy(matrix: Any) -> Entries:
    return Entries(matrix.shape, matrix.data, (matrix.indptr, matrix.indices), 0)


def _by_pairs(
    left: Entries, right: Entries, shared: int, axes: list[int], how: Arithmetic
) -> Entries:
    """Pair the entries that agree on the last `shared` axes of `left` and the first of `right`.
    `axes` picks the result's among those of `left` and then the others of `right`."""
    xp, left, right = left.arrays, left.expanded(), right.expanded()
    sides = left.on_axes(range(len(left.shape))[len(left.shape) - shared :]), right
    keys = sort_keys(concatenated([side.on_axes(range(shared)) for side in sides]))
    left_keys, right_keys = keys[: len(left.values)], keys[len(left.values) :]
    order = xp.argsort(right_keys, kind="stable")
    right_keys = right_keys[order]
    starts, ends = (xp.searchsorted(right_keys, left_keys, n) for n in ("left", "right"))
    before = xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(ends - starts)])
    shape, total = (*left.shape, *right.shape[shared:]), int(before[-1])
    _require_room(total, how)
    semiring, pieces = how.semiring, list[Entries]()
    for first in range(0, max(total, 1), _PAIRS_AT_ONCE):
        look()
        pairs = xp.arange(first, min(first + _PAIRS_AT_ONCE, total))
        own = xp.searchsorted(before, pairs, "right") - 1
        a, b = left.take(own), right.take(order[starts[own] + pairs - before[own]])
        with np.errstate(all="ignore"):
            values = getattr(xp, semiring.multiply)(a.values, b.values)
        indices = tuple(n.astype(np.int64) for n in (*a.indices, *b.indices[shared:]))
        pieces.append(coalesced(Entries(shape, values, indices).on_axes(axes), semiring))
        # Adding up whenever the list has doubled keeps it in proportion to the result.
        if len(pieces) > 1 and sum(len(x.values) for x in pieces[1:]) > len(pieces[0].values):
            pieces = [coalesced(concatenated(pieces), semiring)]
    return coalesced(concatenated(pieces), semiring) if len(pieces) > 1 else pieces[0]
