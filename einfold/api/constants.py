"""Operands that are fixed at compile time, and the steps on them alone, which run once."""

from collections.abc import Mapping
from math import prod

from einfold.api.blueprint import Blueprint
from einfold.api.intake import form_of, plan_intake
from einfold.api.placement import move
from einfold.api.recipe import require_room
from einfold.executor.backend import Array
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Problem, Step, Tensor
from einfold.planner.pairing import Pairing
from einfold.planner.plan import SavedOrder


def fold(blueprint: Blueprint, constants: Mapping[int, Array]) -> Blueprint:
    """Copy the constants, and contract every subtree that holds nothing else."""
    if not constants:
        return blueprint
    network, backend = blueprint.network, blueprint.backend
    known: dict[int, tuple[Tensor, Array]] = {}
    for position, given in constants.items():
        array = move(given, backend.device).copy(order="K")
        if blueprint.rearranges or network.is_empty:
            return blueprint._replace(constants=((Tensor(position, {}, array.dtype), array),))
        intake = plan_intake(network, position, form_of(array), True, backend)
        known[position] = (intake.tensor, intake.apply(array))

    remaining: list[Pairing] = []
    folded: list[Step] = []
    for pairing in blueprint.pairings:
        count = prod([network.sizes[label] for label in pairing.kept])
        # A saved plan's slices stand for a limit that is no longer known.
        is_sliced = any(label in blueprint.sliced for label in pairing.kept)
        is_unknown = is_sliced and isinstance(blueprint.options.optimize, SavedOrder)
        if (
            pairing is blueprint.pairings[-1]  # Each call returns an array of its own.
            or not all(n in known for n in pairing.inputs)
            or is_unknown
            or count > (blueprint.max_size or count)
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
            blueprint.options.precision,
            network.semiring,
        )
        schedule = backend.lower(problem)
        require_room(backend, network, schedule.peak_bytes + count * dtype.itemsize)
        result = backend.arrays.empty(count, dtype)
        backend.load(schedule).run(arrays, result)
        known[pairing.result] = (Tensor(pairing.result, schedule.result, dtype), result)
        folded.append(schedule.steps[0]._replace(kernel="constant: done once", offset=None))
    return blueprint._replace(
        pairings=tuple(remaining), constants=tuple(known.values()), folded=tuple(folded)
    )
