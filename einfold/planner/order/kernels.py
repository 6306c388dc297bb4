"""Simulated annealing of a tree and its slices, compiled by numba.

Sets of labels are rows of bits. All labels of one word have the same size, so the logarithm of a
tensor's size is a weighted sum of population counts. It is kept in fixed point.

numba's disk cache notices edits to this file only, so nothing here calls another of ours.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

LANES = 8
"""Rows are padded to whole vectors of this many words."""
_POINT = 20
BIT = 1 << _POINT
"""A factor of 2, in fixed point."""
LARGEST_EXPONENT = 1000
"""Costs stop growing here, so that their sums stay within a float's range."""
UNBOUNDED = 1 << 60
SWEEPS_PER_CHECK = 16
"""A check prices the whole tree and changes its slices, which takes as long as a few sweeps."""
VARIABLE, SLICED = 1, 2
"""A tensor's kind says whether it depends on an operand that is not constant, and on the slice."""

_DRAWS = 1024
_EXPONENTIALS = -np.log((np.arange(_DRAWS) + 0.5) / _DRAWS)
_FRACTION_BITS = 10
_FRACTIONS = np.exp2(np.arange(1 << _FRACTION_BITS) / (1 << _FRACTION_BITS))
_STEEPNESS = 2  # Doubling a tensor that is too large weighs like doubling its cost this often.
_LEAST_HARM = 0.02  # Among labels that repeat next to nothing, the most useful one is sliced.

_WORD = ir.IntType(64)
_VECTOR = ir.VectorType(_WORD, LANES)
_unsigned = np.uint64  # An unsigned index spares numba's check for a negative one.


class Board(NamedTuple):
    """One tree and all that annealing it needs. Tensors are numbered as in a `Tree`, but steps
    may come in any order, with the root last."""

    children: NDArray[np.int32]
    labels: NDArray[np.uint64]
    """A row for each tensor, then one of all ones. The terms' and the root's are given."""
    free: NDArray[np.uint64]
    """The labels that are not sliced now."""
    sliceable: NDArray[np.uint64]
    weights: NDArray[np.int64]
    """The size of each word's labels."""
    kinds: NDArray[np.uint8]
    repeats: NDArray[np.int64]
    """How often a step of each kind runs."""
    sizes: NDArray[np.int64]
    """Of one slice of each tensor."""
    volumes: NDArray[np.float64]
    """The elements of each tensor in all its slices."""
    costs: NDArray[np.float64]
    """The multiply-adds of each step."""
    steps: NDArray[np.int32]
    """Scratch: the steps, each before its inputs."""
    tallies: NDArray[np.float64]
    """Scratch: two numbers for each label."""
    traffic: NDArray[np.float64]
    """What a step of each kind pays to read or write one element."""


def _kernel(function: Callable[..., Any]) -> Any:
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No folder can be written, so each process compiles for itself.
        return numba.njit(**options)(function)


_Decorator = Callable[[Callable[..., Any]], Any]
_helper: _Decorator = numba.njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
_intrinsic: _Decorator = intrinsic


def _each_vector(context: Any, builder: Any, signature: Any, arguments: Any, arrays: int) -> Any:
    """Emit a loop along the rows. Yield pointers into the arrays after the first, then into the
    rows of the first that the other arguments name."""
    labels, *others = (
        context.make_array(kind)(context, builder, value)
        for kind, value in zip(signature.args[:arrays], arguments)
    )
    width = builder.extract_value(labels.shape, 1)
    rows = [builder.gep(labels.data, [builder.mul(row, width)]) for row in arguments[arrays:]]
    with cgutils.for_range_slice(builder, _WORD(0), width, _WORD(LANES)) as (word, _):
        starts = [array.data for array in others] + rows
        yield [builder.bitcast(builder.gep(at, [word]), _VECTOR.as_pointer()) for at in starts]


@_intrinsic
def _measure(
    typing: Any, labels: Any, free: Any, weights: Any, a: Any, b: Any, c: Any, top: Any
) -> Any:
    """For `top = (a c) b`: the multiply-adds of both steps, and the size of `a c`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def call(name: str, result: Any, vector: Any) -> Any:
            kind = ir.FunctionType(result, [_VECTOR])
            function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v8i64")
            return builder.call(function, [vector])

        sums = [cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in range(3)]
        for pointers in _each_vector(context, builder, signature, arguments, 3):
            free, weights, a, b, c, top = (builder.load(at, align=8) for at in pointers)
            weights = builder.and_(weights, _VECTOR([2**32 - 1] * LANES))  # A quicker multiply.
            first = builder.and_(builder.or_(a, c), free)
            inner = builder.and_(first, builder.or_(b, top))
            second = builder.or_(inner, builder.and_(b, free))
            for total, bits in zip(sums, (first, second, inner)):
                size = builder.mul(call("ctpop", _VECTOR, bits), weights)
                builder.store(builder.add(builder.load(total), size), total)
        totals = [call("vector.reduce.add", _WORD, builder.load(total)) for total in sums]
        return context.make_tuple(builder, signature.return_type, totals)

    return numba.types.UniTuple(numba.int64, 3)(labels, free, weights, *[numba.int64] * 4), emit


@_intrinsic
def _combine(typing: Any, labels: Any, a: Any, b: Any, c: Any, top: Any, inner: Any) -> Any:
    """Give `inner` the labels of `a` or `c` that `b` or `top` has."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for *pointers, target in _each_vector(context, builder, signature, arguments, 1):
            a, b, c, top = (builder.load(at, align=8) for at in pointers)
            builder.store(builder.and_(builder.or_(a, c), builder.or_(b, top)), target, align=8)

    return numba.none(labels, *[numba.int64] * 5), emit


@_intrinsic
def _lowest_bit(typing: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return numba.int64(numba.uint64), emit


@_helper
def _power(exponent: int) -> Any:
    """2 to a fixed-point power, to one part in a thousand."""
    whole = min(max(exponent >> _POINT, -LARGEST_EXPONENT), LARGEST_EXPONENT)
    fraction = _FRACTIONS[(exponent & BIT - 1) >> _POINT - _FRACTION_BITS]
    return np.int64((whole + 1023) << 52).view(np.float64) * fraction  # Written as an exponent.


@_helper
def _next(state: Any) -> Any:
    """Knuth's linear congruential generator. Only its high bits are used."""
    return state * _unsigned(6364136223846793005) + _unsigned(1442695040888963407)


@_helper
def _list_steps(children: Any, steps: Any) -> None:
    steps[0], listed = len(children) - 1, 1
    for at in range(len(steps)):
        for side in range(2):
            if children[steps[at], side] > len(steps):
                steps[listed] = children[steps[at], side]
                listed += 1


@_helper
def _label(board: Board) -> None:
    """Gather the labels below each step, then keep those that are needed above it."""
    children, labels, steps, ones = board.children, board.labels, board.steps, len(board.children)
    _list_steps(children, steps)
    for at in range(len(steps) - 1, 0, -1):
        _combine(labels, children[steps[at], 0], ones, children[steps[at], 1], ones, steps[at])
    for at in range(len(steps)):
        for side in range(2):
            child = children[steps[at], side]
            _combine(labels, child, children[steps[at], 1 - side], child, steps[at], child)


@_helper
def _price(board: Board) -> tuple[float, int]:
    """Work out each step's kind, size and cost. Return the total and the largest intermediate."""
    children, labels, free, weights = board.children, board.labels, board.free, board.weights
    kinds, steps, repeats, volumes = board.kinds, board.steps, board.repeats, board.volumes
    slices = 0
    for word in range(len(free)):
        bits = ~free[word]
        while bits:
            slices += weights[word]
            bits &= bits - _unsigned(1)
    repeats[SLICED] = repeats[SLICED | VARIABLE] = slices
    for term in range(len(steps) + 1):
        bits = _unsigned(0)
        for word in range(len(free) if slices else 0):
            bits |= labels[_unsigned(term), _unsigned(word)] & ~free[_unsigned(word)]
        kinds[term] = kinds[term] & VARIABLE | (SLICED if bits else 0)
        size = _measure(labels, free, weights, term, term, term, term)[2]
        volumes[term] = _power(size + repeats[kinds[term] | VARIABLE])
    _list_steps(children, steps)
    total, largest = 0.0, 0
    for at in range(len(steps) - 1, -1, -1):
        step = steps[at]
        left, right = children[step, 0], children[step, 1]
        work, _, size = _measure(labels, free, weights, left, step, right, step)
        kind = kinds[step] = kinds[left] | kinds[right]
        board.sizes[step], volumes[step] = size, _power(size + repeats[kind | VARIABLE])
        board.costs[step] = _power(work + repeats[kind])
        moved = volumes[left] + volumes[right] + volumes[step]
        total += board.costs[step] + board.traffic[kind] * moved
        if at:
            largest = max(largest, size)
    return total, largest


@_helper
def _sweep(
    board: Board, thresholds: Any, floor: float, is_blind: bool, bound: int, state: Any
) -> Any:
    """At each step, try turning `(a b) c` into `(a c) b`. Only the inner tensor changes."""
    children, labels, free, weights = board.children, board.labels, board.free, board.weights
    kinds, repeats, sizes, costs = board.kinds, board.repeats, board.sizes, board.costs
    volumes, traffic, count, one = board.volumes, board.traffic, len(board.steps) + 1, _unsigned(1)
    for number in range(count, len(children)):
        top, state = _unsigned(number), _next(state)
        side, inner_side = state >> _unsigned(63), state >> _unsigned(62) & one
        side ^= _unsigned(children[top, side] < count)
        if children[top, side] < count:
            continue
        inner, c = _unsigned(children[top, side]), _unsigned(children[top, side ^ one])
        a, b = _unsigned(children[inner, inner_side ^ one]), _unsigned(children[inner, inner_side])
        first, second, size = _measure(labels, free, weights, a, b, c, top)
        kind = kinds[a] | kinds[c]
        first_cost = _power(first + repeats[kind])
        second_cost = _power(second + repeats[kinds[top]])
        new, old = first_cost + second_cost + floor, costs[inner] + costs[top] + floor
        volume = _power(size + repeats[kind | VARIABLE])
        if not is_blind:
            new += traffic[kind] * (volumes[a] + volumes[c] + volume)
            new += traffic[kinds[top]] * (volume + volumes[b])
            old += traffic[kinds[inner]] * (volumes[a] + volumes[b] + volumes[inner])
            old += traffic[kinds[top]] * (volumes[inner] + volumes[c])
        if max(size, sizes[inner]) > bound:
            new *= _power(_STEEPNESS * (max(size, bound) - max(sizes[inner], bound)))
        if new <= old * thresholds[state >> _unsigned(50) & _unsigned(_DRAWS - 1)]:
            _combine(labels, a, b, c, top, inner)
            children[inner, inner_side], children[top, side ^ one] = c, b
            kinds[inner], sizes[inner], volumes[inner] = kind, size, volume
            costs[inner], costs[top] = first_cost, second_cost
    return state


@_helper
def _toggle(board: Board, bound: int, restores: bool, state: Any) -> bool:
    """Slice the label that shrinks most for the least repeated work, or else restore the one
    that repeats the most. Both choices are blurred. Return whether there was such a label."""
    children, labels, free, weights = board.children, board.labels, board.free, board.weights
    tallies = board.tallies
    for label in range(len(tallies)):
        tallies[label, 0] = tallies[label, 1] = 0.0
    total = 0.0
    for step in range(len(board.steps) + 1, len(children)):
        total += board.costs[step]
        excess = board.sizes[step] - bound if step < len(children) - 1 else 0
        for word in range(len(free)):
            bits = labels[children[step, 0], word] | labels[children[step, 1], word]
            bits &= board.sliceable[word] & (~free[word] if restores else free[word])
            while bits:
                bit = _lowest_bit(bits)
                tallies[64 * word + bit, 0] += board.costs[step]
                if excess > 0 and labels[step, word] >> _unsigned(bit) & _unsigned(1):
                    tallies[64 * word + bit, 1] += min(excess, weights[word])
                bits &= bits - _unsigned(1)
    best, chosen = 0.0, -1
    for label in range(len(tallies)):
        if tallies[label, 0 if restores else 1] > 0:
            state = _next(state)
            blur = (state >> _unsigned(40)) / 2.0**24
            spared = min(tallies[label, 0] / total, 1.0)
            harm = np.log2(spared + (1 - spared) * _power(weights[label >> 6])) + _LEAST_HARM
            merit = harm * blur if restores else tallies[label, 1] / harm * (1 + blur)
            if merit > best:
                best, chosen = merit, label
    if chosen >= 0:
        free[chosen >> 6] ^= _unsigned(1) << _unsigned(chosen & 63)
    return chosen >= 0


@_kernel
def anneal(
    board: Board,
    best_children: NDArray[np.int32],
    best_free: NDArray[np.uint64],
    stages: NDArray[np.float64],
    checks: int,
    bound: int,
    state: np.uint64,
    stop: NDArray[np.uint8],
) -> tuple[int, float]:
    """Anneal the board, and keep the best tree seen. Return its excess over the bound and its cost.

    A stage is an inverse temperature, a floor and whether it is blind: see `arena.Cooling`.
    """
    thresholds = _EXPONENTIALS.copy()  # By how much a move may raise its cost, drawn by lot.
    _label(board)
    least_excess, least_total = UNBOUNDED, np.inf
    for stage in range(len(stages)):
        for draw in range(_DRAWS):
            thresholds[draw] = _power(int(_EXPONENTIALS[draw] / stages[stage, 0] * BIT))
        for _ in range((checks + stage) // len(stages)):
            total, largest = _price(board)
            while largest > bound and _toggle(board, bound, np.bool_(False), state):
                state = _next(state)
                total, largest = _price(board)
            excess = max(largest - bound, 0)
            if excess < least_excess or (excess == least_excess and total < least_total):
                least_excess, least_total = excess, total
                for node in range(len(best_children)):
                    for side in range(2):
                        best_children[node, side] = board.children[node, side]
                for word in range(len(best_free)):
                    best_free[word] = board.free[word]
            if stop[0]:
                return least_excess, least_total
            # The sweeps may squeeze the tree until it does without this label.
            state = _next(state)
            if board.repeats[SLICED] and _toggle(board, bound, np.bool_(True), state):
                _price(board)
            # A bound that is out of reach is approached a bit at a time.
            target = max(bound, largest - BIT)
            floor, is_blind = stages[stage, 1] * total, stages[stage, 2] > 0 or not board.traffic[1]
            for _ in range(SWEEPS_PER_CHECK):
                state = _sweep(board, thresholds, floor, is_blind, target, state)
    return least_excess, least_total
