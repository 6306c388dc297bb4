"""A long contraction cut into stages, so that a job can say how far it is.

The stages follow the plan's tree and repeat no arithmetic. Each is a subtree, or a range of one
label of a single large step.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from einfold.api.einsum import einsum
from einfold.engine.arguments import read_call
from einfold.executor.backend import Array
from einfold.executor.backends import choose_backend
from einfold.executor.devices import move
from einfold.planner.bind import Labels, Network, bind
from einfold.planner.dtypes import is_half, working_dtype
from einfold.planner.order.paths import Path, path_from_tree, tree_from_path
from einfold.planner.pairing import pair_up
from einfold.schemas.forms import HostArray
from einfold.server.spec import ContractionCost, ContractionSpec, contract, on_host

_STAGES = 50
_LEAST_MULTIPLY_ADDS = 2**31  # Per stage: tens of milliseconds, which hides the cost of a call.
_HARMLESS_BYTES = 2**28  # Written and read back in a small part of a long job's time.
_LEAST_RANGE = 256  # Matrix kernels lose speed on fewer rows.


class _Subtree(NamedTuple):
    """Steps that have not run yet. With none, it is one tensor that exists."""

    labels: Labels
    multiply_adds: int
    array: Array = None
    children: tuple["_Subtree", ...] = ()


def is_worth_staging(spec: ContractionSpec, cost: ContractionCost, spare_bytes: int) -> bool:
    """Whether a job should run in stages, which keep their results whole. A plan that fuses its
    steps never stores those and would lose its speed, so it runs in one piece, as does one under a
    limit."""
    if cost.slice_count > 1 or spec.options.memory_limit or spec.options.max_size:
        return False
    return cost.intermediate_bytes <= min(max(2 * cost.peak_bytes, _HARMLESS_BYTES), spare_bytes)


def contract_in_stages(
    spec: ContractionSpec,
    path: Path,
    operands: Sequence[HostArray],
    report: Callable[[float], None],
) -> HostArray:
    """What `contract` returns, with the fraction that is done reported along the way."""
    equation, _ = read_call((arguments := spec.arguments(operands))[0], arguments[1:])
    shapes, dtypes = zip(*spec.forms)
    network = bind(equation, shapes, dtypes, spec.dtype, spec.options)
    tree = tree_from_path(path, len(operands))
    steps = [step for step in pair_up(network, tree) if len(step.inputs) == 2]
    total = sum(step.terms(network.sizes) for step in steps)
    if network.is_empty or not network.is_plain or total < 2 * _LEAST_MULTIPLY_ADDS:
        return contract(spec, path, operands)
    if network.semiring.takes_no_negatives and any(each.min() < 0 for each in operands):
        return contract(spec, path, operands)  # Its error has the operand's number; a stage's not.

    runner = _Runner(spec, network, total, report)
    pending = {number: runner.leaf(number, array) for number, array in enumerate(operands)}
    for node, (pair, step) in enumerate(zip(tree, steps), len(operands)):
        labels = network.kept if step is steps[-1] else step.kept
        pending[node] = runner.join(labels, step.terms(network.sizes), list(map(pending.pop, pair)))
    return runner.finish(pending.popitem()[1])


class _Runner:
    """Gathers a tree's steps into stages, runs them, and reports after each."""

    def __init__(
        self, spec: ContractionSpec, network: Network, total: int, report: Callable[[float], None]
    ) -> None:
        self._network = network
        self._backend = choose_backend(spec.options.backend, None, network.dtype)
        # The whole call has passed its casting rule already.
        self._options = spec.options._replace(order="K", casting="unsafe", sizes={})._asdict()
        self._options["dtype"] = working_dtype(network.dtype)
        self._total, self._done, self._report = total, 0, report
        self._stage = max(total // _STAGES, _LEAST_MULTIPLY_ADDS)

    def leaf(self, number: int, array: HostArray) -> _Subtree:
        """An operand without its axes of length 1, so that no range meets a broadcast."""
        operand, dtype = self._network.operands[number], self._network.dtype
        if is_half(dtype):  # Rounded before it is widened, as in one call.
            array = array.astype(dtype, copy=False)
        labels = tuple(label for label, n in zip(operand.axes, operand.shape) if n != 1)
        return _Subtree(labels, 0, move(array.squeeze(), self._backend.device))

    def join(self, labels: Labels, multiply_adds: int, children: list[_Subtree]) -> _Subtree:
        sizes = self._network.sizes
        widest = max(labels, key=sizes.__getitem__, default=None)
        most = 1 if widest is None else sizes[widest] // _LEAST_RANGE
        ranges = min(multiply_adds // self._stage, most)
        if widest is not None and ranges > 1:
            inputs = list(map(self._run, children))
            return self._run_in_ranges(labels, multiply_adds, inputs, widest, ranges)
        multiply_adds += sum(child.multiply_adds for child in children)
        subtree = _Subtree(labels, multiply_adds, None, tuple(children))
        return self._run(subtree) if multiply_adds >= self._stage else subtree

    def finish(self, root: _Subtree) -> HostArray:
        """Put back the axes of length 1, write any diagonal, and round."""
        network = self._network
        labels = tuple(dict.fromkeys(network.output))
        array = self._run(root).array.reshape([network.sizes[label] for label in labels])
        options = self._options | {"dtype": network.dtype, "order": "C", "optimize": False}
        return on_host(einsum(array, labels, network.output, **options))

    def _run(self, root: _Subtree) -> _Subtree:
        if not root.children:
            return root
        nodes = [root]
        for node in nodes:  # It grows as it is read, so parents come before children.
            nodes += node.children
        leaves = [node for node in nodes if not node.children]
        steps = [node for node in reversed(nodes) if node.children]
        numbers = {id(node): number for number, node in enumerate(leaves + steps)}
        tree = tuple((numbers[id(n.children[0])], numbers[id(n.children[1])]) for n in steps)
        arguments = [each for leaf in leaves for each in (leaf.array, leaf.labels)]
        options = self._options | {"optimize": path_from_tree(tree)}
        array = self._backend.arrays.asarray(einsum(*arguments, root.labels, **options))
        self._advance(root.multiply_adds)
        return _Subtree(root.labels, 0, array)

    def _run_in_ranges(
        self, labels: Labels, multiply_adds: int, inputs: list[_Subtree], cut: int, ranges: int
    ) -> _Subtree:
        sizes, options = self._network.sizes, self._options | {"optimize": False}
        result = self._backend.arrays.empty([sizes[label] for label in labels], options["dtype"])

        def part(array: Array, axes: Labels, span: slice) -> Any:
            return array[(*(span if label == cut else slice(None) for label in axes), ...)]

        for start, stop in pairwise(sizes[cut] * at // ranges for at in range(ranges + 1)):
            span = slice(start, stop)
            arguments = [x for n in inputs for x in (part(n.array, n.labels, span), n.labels)]
            einsum(*arguments, labels, out=part(result, labels, span), **options)
            self._advance(multiply_adds // sizes[cut] * (stop - start))
        return _Subtree(labels, 0, result)

    def _advance(self, multiply_adds: int) -> None:
        if self._backend.device is not None:  # A launch returns before the work is done.
            self._backend.arrays.cuda.Device(self._backend.device).synchronize()
        self._done += multiply_adds
        self._report(self._done / self._total)
