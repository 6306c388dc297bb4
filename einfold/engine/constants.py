"""Operands that are fixed at compile time, and the steps on them alone, which run once."""

from collections.abc import Mapping
from math import prod

from einfold.engine.call import form_of
from einfold.engine.conversion import plan_input, require_domain
from einfold.engine.ordering import Ordered
from einfold.engine.results import require_room
from einfold.executor.backend import Array
from einfold.executor.backends import making_constants
from einfold.executor.devices import current, device_of, move
from einfold.executor.schedules import load, target_of
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Problem, Step, Tensor
from einfold.planner.pairing import Pairing
from einfold.planner.passes.normalize import quotient_of
from einfold.planner.plan import SavedOrder


def fold(ordered: Ordered, constants: Mapping[int, Array]) -> Ordered:
    """Copy the constants, and contract every subtree that holds nothing else."""
    if not constants:
        return ordered
    with making_constants(ordered.backend.device):
        require_domain(ordered, constants)
        copies = {position: _copied(array) for position, array in constants.items()}
        network = ordered.network
        sums = quotient_of(network).sums if network.normalizes else network
        folded = _folded(ordered._replace(network=sums), copies)
    forms = tuple(map(form_of, constants.values()))
    return folded._replace(network=network, originals=copies, constant_forms=forms)


def _copied(array: Array) -> Array:
    with current(device_of(array)):
        return array.copy(order="K")


def _folded(ordered: Ordered, constants: Mapping[int, Array]) -> Ordered:
    network, backend = ordered.network, ordered.backend
    known: dict[int, tuple[Tensor, Array]] = {}
    for position, given in constants.items():
        array = move(given, backend.device).reshape(network.operands[position].shape)
        if ordered.rearranges or network.is_empty:
            return ordered._replace(constants=((Tensor(position, {}, array.dtype), array),))
        each = plan_input(network, position, form_of(array), True, backend)
        known[position] = (each.tensor, each.apply(array))

    remaining: list[Pairing] = []
    folded: list[Step] = []
    for pairing in ordered.pairings:
        count = prod([network.sizes[label] for label in pairing.kept])
        # A saved plan's slices stand for a limit that is no longer known.
        is_sliced = any(label in ordered.sliced for label in pairing.kept)
        is_unknown = is_sliced and isinstance(ordered.options.optimize, SavedOrder)
        if (
            pairing is ordered.pairings[-1]  # Each call returns an array of its own.
            or not all(n in known for n in pairing.inputs)
            or is_unknown
            or count > (ordered.max_size or count)
        ):
            remaining.append(pairing)
            continue
        tensors, arrays = zip(*(known.pop(number) for number in pairing.inputs))
        dtype = working_dtype(network.dtype)
        problem = Problem(
            network.sizes,
            tensors,
            (pairing,),
            dtype,
            None,
            ordered.options.precision,
            network.semiring,
        )
        schedule = target_of(backend).lower(problem)
        require_room(backend, network, schedule.peak_bytes + count * dtype.itemsize)
        result = backend.arrays.empty(count, dtype)
        load(schedule, backend).run(arrays, result)
        known[pairing.result] = (Tensor(pairing.result, schedule.result, dtype), result)
        folded.append(schedule.steps[0]._replace(kernel="constant: done once", offset=None))
    return ordered._replace(
        pairings=tuple(remaining), constants=tuple(known.values()), folded=tuple(folded)
    )
