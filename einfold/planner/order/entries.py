"""Where Python calls the searches that are written in the compiled subset.

They are built together. Until the machine code has arrived, a short search is interpreted and a
long one waits for it. Ctrl-C is noticed between calls, so callers keep each under a second.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf
from random import Random
from time import perf_counter
from typing import TypeVar, TypeVarTuple

from einfold.native.functions import compiled
from einfold.native.gil import release_gil
from einfold.planner.order import rounds
from einfold.planner.order.core import absorbing_steps
from einfold.planner.order.exact import exact_seconds, exact_tree
from einfold.planner.order.graph import Graph, Tree
from einfold.planner.order.log_graph import LogGraph, log_graph_of, without_lone_labels
from einfold.planner.order.mutable_tree import MutableTree, Scored
from einfold.planner.order.pieces import Piece, refine_pieces
from einfold.planner.order.random_stream import RandomStream
from einfold.planner.order.remainder import work_of

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")
_Scored = tuple[Tree, float, float, float]
_Nodes = tuple[int, ...]

_MOST_INTERPRETED = 0.02  # Nominal seconds. A build takes a few real ones.
_INTERPRETED_FACTOR = 100
_MOST_WITH_GIL = 2e-3
_SECONDS_PER_TERM = 15e-6  # To make a few trees and score them.
_MOST_PASSES = 3  # Over a tree's pieces, until none improves.
_deadline = ContextVar("deadline", default=inf)


class NotBuiltError(Exception):
    """A search has no time to be interpreted, nor to wait for its machine code."""


@contextmanager
def waiting_at_most(seconds: float) -> Iterator[None]:
    """Searches within it raise `NotBuiltError` if they could not be done in this time."""
    token = _deadline.set(perf_counter() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def cheapest_tree(graph: LogGraph) -> Scored:
    """The best of all trees. The time triples with each term."""
    return Scored(*_run(_cheapest_tree, exact_seconds(len(graph.terms)), graph))


def starting_tree(graph: LogGraph, kind: int, random: Random) -> Tree:
    """See `rounds.starting_tree`."""
    return _run(_starting_tree, _seconds_for(graph), graph, kind, _seed(random))


def log_multiply_adds(graph: LogGraph, tree: Tree) -> float:
    return _run(_log_multiply_adds, _seconds_for(graph), graph, tree)


def absorb(graph: LogGraph, work: float, max_bits: float) -> Tree:
    """See `absorbing_steps`."""
    return _run(_absorb, _seconds_for(graph), graph, work, max_bits)


def cut_into_pieces(
    graph: LogGraph, tree: Tree, width: int
) -> tuple[tuple[float, _Nodes, _Nodes], ...]:
    """Pieces that cover a tree: each one's share of the cost, its steps and its leaves."""
    return _run(_cut_into_pieces, _seconds_for(graph), graph, tree, width)


def refine(graph: Graph, tree: Tree, width: int, seconds: float) -> Tree:
    """Solve pieces of `width` tensors exactly, for at most this many nominal seconds."""
    expected = min(seconds, _MOST_PASSES * len(tree) * exact_seconds(width))
    return _run(_refine, expected, log_graph_of(graph), tree, width, seconds)


def first_round(graph: LogGraph, vast: float, random: Random) -> Scored:
    """See `rounds.first_round`."""
    return Scored(*_run(_first_round, _seconds_for(graph), graph, vast, _seed(random)))


def later_round(graph: LogGraph, tree: Tree, number: int, seconds: float, random: Random) -> Scored:
    """See `rounds.later_round`."""
    expected = seconds + _seconds_for(graph)
    return Scored(*_run(_later_round, expected, graph, tree, number, seconds, _seed(random)))


def _seed(random: Random) -> int:
    return random.getrandbits(31)


def _seconds_for(graph: LogGraph) -> float:
    return _SECONDS_PER_TERM * len(graph.terms)


def _run(
    search: compiled[float, *_Arguments, _Result], expected: float, *arguments: *_Arguments
) -> _Result:
    """Call a search that is expected to take this many nominal seconds."""
    left = _deadline.get() - perf_counter()
    is_long = expected > min(_MOST_INTERPRETED, max(left, 0) / _INTERPRETED_FACTOR)
    if is_long and not search.wait(left):
        raise NotBuiltError
    return search(expected, *arguments)


def _share_the_interpreter(expected: float) -> None:
    if expected > _MOST_WITH_GIL:
        release_gil()


def _plain(scored: Scored) -> _Scored:
    return scored.tree, scored.widest, scored.cost, scored.time


@compiled
def _cheapest_tree(expected: float, graph: LogGraph) -> _Scored:
    _share_the_interpreter(expected)
    return _plain(MutableTree(without_lone_labels(graph), exact_tree(graph)).scored())


@compiled
def _starting_tree(expected: float, graph: LogGraph, kind: int, seed: int) -> Tree:
    _share_the_interpreter(expected)
    return rounds.starting_tree(without_lone_labels(graph), kind, RandomStream(seed))


@compiled
def _log_multiply_adds(expected: float, graph: LogGraph, tree: Tree) -> float:
    _share_the_interpreter(expected)
    return work_of(without_lone_labels(graph), tree)


@compiled
def _absorb(expected: float, graph: LogGraph, work: float, max_bits: float) -> Tree:
    _share_the_interpreter(expected)
    return absorbing_steps(without_lone_labels(graph), work, max_bits)


@compiled
def _cut_into_pieces(
    expected: float, graph: LogGraph, tree: Tree, width: int
) -> tuple[tuple[float, _Nodes, _Nodes], ...]:
    _share_the_interpreter(expected)
    whole, piece, total = MutableTree(without_lone_labels(graph), tree), Piece(), 0.0
    tops = [whole.nodes[-1]]
    found: list[tuple[float, _Nodes, _Nodes]] = []
    for top in tops:
        piece.grow(top, width)
        tops.extend([leaf for leaf in piece.leaves if leaf.is_step])
        cost = 0.0
        for step in piece.steps:
            cost += step.cost
        total += cost
        steps = tuple([step.number for step in piece.steps])
        found.append((cost, steps, tuple([leaf.number for leaf in piece.leaves])))
    return tuple([(cost / total, steps, leaves) for cost, steps, leaves in found])


@compiled
def _refine(expected: float, graph: LogGraph, tree: Tree, width: int, seconds: float) -> Tree:
    _share_the_interpreter(expected)
    refined = MutableTree(without_lone_labels(graph), tree)
    refine_pieces(refined, width, seconds)
    return refined.tree()


@compiled
def _first_round(expected: float, graph: LogGraph, vast: float, seed: int) -> _Scored:
    _share_the_interpreter(expected)
    return _plain(rounds.first_round(graph, vast, RandomStream(seed)))


@compiled
def _later_round(
    expected: float, graph: LogGraph, tree: Tree, number: int, seconds: float, seed: int
) -> _Scored:
    _share_the_interpreter(expected)
    return _plain(rounds.later_round(graph, tree, number, seconds, RandomStream(seed)))
