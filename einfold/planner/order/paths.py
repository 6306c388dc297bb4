"""Trees to and from opt_einsum's paths, in which each entry removes its tensors from a list
and appends their result."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from operator import index
from typing import Any

from einfold.errors import PathError
from einfold.planner.order.graph import Tree

Path = tuple[tuple[int, ...], ...]


def read_path(entries: Any) -> Path:
    """A path from any nested sequences of integers."""
    try:
        return tuple(tuple(map(index, entry)) for entry in entries)
    except TypeError:
        raise PathError("a path must be a list of tuples of positions, such as [(0, 1)]") from None


def tree_from_path(path: Sequence[Sequence[int]], count: int) -> Tree:
    """The tree of a path over `count` operands. A group of several goes left to right."""
    alive = list(range(count))
    pairs: list[tuple[int, int]] = []
    for number, entry in enumerate(path):
        if (
            not entry
            or len(set(entry)) < len(entry)
            or not 0 <= min(entry) <= max(entry) < len(alive)
        ):
            raise PathError(
                f"entry {number} of the path is {tuple(entry)}, but it must name distinct "
                f"positions among the {len(alive)} tensors left"
            )
        result, *others = [alive.pop(at) for at in sorted(entry, reverse=True)][::-1]
        for other in others:
            pairs.append((result, other))
            result = count + len(pairs) - 1
        alive.append(result)
    if len(alive) > 1:
        raise PathError(f"the path leaves {len(alive)} tensors uncontracted")
    return tuple(pairs)


def path_from_tree(tree: Tree) -> Path:
    """A tree in opt_einsum's format."""
    count = len(tree) + 1
    alive = list(range(count))
    path = []
    for result, pair in enumerate(tree, count):
        first, second = sorted(bisect_left(alive, tensor) for tensor in pair)
        del alive[second], alive[first]
        alive.append(result)
        path.append((first, second))
    return tuple(path) or ((0,),)


def one_by_one(operands: Sequence[int]) -> Tree:
    """The tree that takes all the operands in this order."""
    count = len(operands)
    return tuple([(count + n - 2 if n > 1 else operands[0], operands[n]) for n in range(1, count)])


def as_saved(tree: Tree) -> Tree:
    """A path does not say which tensor is on the left, and a saved plan should lower the same."""
    return tuple((min(pair), max(pair)) for pair in tree)


def depth_first(children: Mapping[int, Sequence[int]], root: int, count: int) -> Tree:
    """Number the steps so that each subtree is finished before the next is begun."""
    backwards: list[int] = []
    pending = [root]
    while pending:
        node = pending.pop()
        if node in children:
            backwards.append(node)
            pending.extend(children[node])
    numbers = {node: number for number, node in enumerate(reversed(backwards), count)}
    pairs = (children[node] for node in numbers)
    return tuple((numbers.get(left, left), numbers.get(right, right)) for left, right in pairs)
