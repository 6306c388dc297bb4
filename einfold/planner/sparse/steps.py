"""From a network with sparse operands to its steps."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from einfold.errors import ArgumentError
from einfold.options import Options
from einfold.planner.bind import Labels, Network
from einfold.planner.dtypes import working_dtype
from einfold.planner.order.goal import Goal
from einfold.planner.order.graph import Tree
from einfold.planner.order.search import choose_order
from einfold.planner.semiring import SUM_PRODUCT
from einfold.planner.sparse.costs import GATHER, OPERAND, SAMPLE, Way, members
from einfold.planner.sparse.order import MOST_EXACT, Search

_MOST_GREEDY = 200  # Operands. Its time grows with the cube of their number.


class SparseStep(NamedTuple):
    kind: str
    """`DENSE`, `GATHER`, `JOIN` or `SAMPLE`."""
    inputs: tuple[int, ...]
    """The operands are tensors 0 to n - 1, and the steps' results follow on."""
    terms: tuple[Labels, ...]
    """The label of each axis of each input."""
    labels: Labels
    """Those of the result."""
    entries: int | None
    """About how many the result stores, if it is sparse."""
    term_count: int


def _sampled_operand(network: Network, counts: Sequence[int | None]) -> int | None:
    """The position of the first sparse operand that has exactly the output's labels."""
    for at, operand in enumerate(network.operands):
        if counts[at] is not None and set(operand.axes) == set(network.output):
            return at
    return None


def is_result_sparse(network: Network, counts: Sequence[int | None]) -> bool:
    has_pattern = None not in counts or _sampled_operand(network, counts) is not None
    return has_pattern and bool(network.output)


def keeps_duplicates(network: Network, at: int) -> bool:
    """Whether an operand's duplicate entries can count as separate terms. They stand for their sum,
    as ordinary numbers of the operand's own dtype."""
    own, working = network.operands[at].dtype, working_dtype(network.dtype)
    adds_alike = own == working or (own.kind in "fc" and working.kind in "fc")
    return adds_alike and network.semiring == SUM_PRODUCT


def is_read_in_place(network: Network, at: int) -> bool:
    """Whether the steps take a sparse operand's indices as they are."""
    operand = network.operands[at]
    is_whole = operand.axes == operand.labels and not network.equation.groups
    return is_whole and keeps_duplicates(network, at)


def require_plain_network(network: Network) -> None:
    if not network.is_plain:
        raise ArgumentError(
            "an equation with a sparse operand can have no window, and no label in its output "
            "that no operand has; do that in a call of its own"
        )


def plan_steps(
    network: Network,
    counts: Sequence[int | None],
    options: Options,
    is_sparse: bool,
    is_all_sparse: bool,
) -> list[SparseStep]:
    """`counts` has each sparse operand's number of entries, and None for a dense one. The result
    `is_sparse` or not. If the plan `is_all_sparse`, so is every intermediate that a sparse operand
    goes into."""
    require_plain_network(network)
    sampled = _sampled_operand(network, counts)
    stays_sparse = [sampled] if is_sparse and sampled is not None else []
    if is_all_sparse or (is_sparse and None not in counts):
        stays_sparse = [at for at, count in enumerate(counts) if count is not None]
    limits = options.max_size, (options.memory_limit or 0) // working_dtype(network.dtype).itemsize
    goal = Goal(options.minimize, time_limit=options.time_limit, seed=options.seed)
    limited = goal._replace(max_size=min(filter(None, limits), default=None))
    search = Search(network, counts, stays_sparse, is_sparse, limited)
    is_free = options.optimize in ("auto", "anneal", "greedy", "optimal")
    if is_free and len(counts) <= MOST_EXACT:
        return _in_order(network, counts, search.exact())
    ways = [search.along(choose_order(network, options.optimize, goal).tree)]
    if is_free and len(counts) <= _MOST_GREEDY:
        ways.append(search.greedy())
    return _in_order(network, counts, min(ways, key=attrgetter("cost")))


def beside_absent_entries(steps: Sequence[SparseStep], counts: Sequence[int | None]) -> set[int]:
    """The operands that multiply a dense intermediate, in which zeros may stand for the absent
    entries of others."""
    sources, found = [{at} for at in range(len(counts))], set[int]()
    for step in steps[:-1]:
        sources.append(set().union(*(sources[tensor] for tensor in step.inputs)))
        if step.entries is None and any(counts[at] is not None for at in sources[-1]):
            found |= set(range(len(counts))) - sources[-1]
    return found


def widened_operands(network: Network, steps: Sequence[SparseStep]) -> set[int]:
    """The dense float32 operands that a CPU's gather in float64 widens as it loads them. Fields are
    often stored so, and a copy would take longer than regridding them does."""
    if network.dtype.name != "float64" or network.semiring != SUM_PRODUCT:
        return set()
    factors = {tensor for step in steps if step.kind == GATHER for tensor in step.inputs[1:]}
    return {at for at, x in enumerate(network.operands) if at in factors and x.dtype == "float32"}


def tree_of(steps: Sequence[SparseStep], count: int) -> Tree:
    """The steps as pairs. A gather takes its factors in turn, and a sample its product first."""
    nodes, pairs = list(range(count)), list[tuple[int, int]]()
    for step in steps:
        node, *others = (
            nodes[tensor] for tensor in step.inputs[:: -1 if step.kind == SAMPLE else 1]
        )
        for other in others:
            pairs.append((node, other))
            node = count + len(pairs) - 1
        nodes.append(node)
    return tuple(pairs)


def _in_order(network: Network, counts: Sequence[int | None], last: Way) -> list[SparseStep]:
    """An intermediate has the labels of sparse operands first, so that each row that a gather
    picks from it is contiguous."""
    operands = network.operands
    indexed = {n for each, count in zip(operands, counts) if count is not None for n in each.labels}
    backwards, waiting = [], [last]
    while waiting:
        backwards.append(waiting.pop())
        waiting += backwards[-1].inputs
    steps: list[SparseStep] = []
    tensors: dict[int, tuple[int, Labels]] = {}  # By a way's identity.
    for way in reversed(backwards):
        if way.kind == OPERAND:
            tensors[id(way)] = way.operand, operands[way.operand].labels
            continue
        labels = tuple(sorted(members(way.labels), key=lambda label: label not in indexed))
        labels = network.kept if way is last else labels
        inputs, terms = zip(*(tensors[id(each)] for each in way.inputs))
        tensors[id(way)] = len(operands) + len(steps), labels
        steps.append(SparseStep(way.kind, inputs, terms, labels, way.entries, way.terms))
    return steps
