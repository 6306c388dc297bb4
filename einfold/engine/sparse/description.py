"""The public plan of a call with sparse operands."""

from collections.abc import Container, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from einfold.engine.call import Call
from einfold.engine.sparse.steps import PAIR_BYTES, GatherStep, dense_template
from einfold.executor.backend import ArrayForm, Backend, dense_form
from einfold.options import Options
from einfold.planner.arithmetic import size_of
from einfold.planner.bind import Labels, Network
from einfold.planner.dtypes import working_dtype
from einfold.planner.parse import spell
from einfold.planner.plan import Plan, describe
from einfold.planner.sparse.costs import DENSE, GATHER
from einfold.planner.sparse.steps import SparseStep, is_read_in_place, tree_of

INDEX_BYTES = 8


def working_bytes(network: Network, steps: Sequence[SparseStep]) -> int:
    """About the most that the intermediates take at once."""
    alive, peak = dict[int, int](), 0
    for number, step in enumerate(steps[:-1], len(network.operands)):
        alive[number] = _result_bytes(network, step)
        peak = max(peak, sum(alive.values()))
        for tensor in step.inputs:
            alive.pop(tensor, None)
    return peak


def describe_sparse(
    network: Network,
    counts: Sequence[int | None],
    runners: Sequence[tuple[SparseStep, Any]],
    widened: Container[int],
    options: Options,
    backend: Backend,
) -> Plan:
    """Its kernels are those for dense operands in C order."""
    steps, entries = [step for step, _ in runners], list(counts)
    plan = describe(network, tree_of(steps, len(counts)), [], 0, backend.name)
    for operand, count in zip(plan._context["operands"], counts):
        operand["entries"] = count
    plan._context["output"]["shape"] = list(network.merged_shape)
    described: list[dict[str, Any]] = []
    scratch = 0
    for step, runner in runners:
        first, *others = step.terms
        rest = tuple(dict.fromkeys(label for term in others for label in term))
        groups = {
            "batch": [n for n in step.labels if n in first and n in rest],
            "rows": [n for n in step.labels if n not in rest],
            "columns": [n for n in step.labels if n not in first],
            "summed": [n for n in dict.fromkeys((*first, *rest)) if n not in step.labels],
        }
        held = [entries[tensor] or 0 for tensor in step.inputs]
        scratch = max(scratch, _scratch_bytes(network, step, runner, held))
        inputs = ",".join(spell(_names(network, term)) for term in step.terms)
        work = step.term_count * (len(others) if step.kind == GATHER else bool(others))
        if step.kind == DENSE:
            kernel = _dense_kernel(network, step, options, backend)
        else:
            kernel = _sparse_kernel(network, step, runner, held[0])
        described.append(
            {
                "inputs": list(step.inputs),
                "result": len(entries),
                "equation": f"{inputs}->{spell(_names(network, step.labels))}",
                **{group: _names(network, labels) for group, labels in groups.items()},
                "kernel": kernel,
                "multiply_adds": work,
                "executed_multiply_adds": work,
                "runs": 1,
                "result_bytes": _result_bytes(network, step),
                "offset": None,
                "repeated": False,
                "window_terms": 0,
                "taps": 0,
                "sparse": step.kind != DENSE,
                "entries": step.entries,
            }
        )
        entries.append(step.entries)
    work = sum(step["multiply_adds"] for step in described)
    peak = working_bytes(network, steps) + scratch + _conversion_bytes(network, counts, widened)
    return replace(plan, steps=described, multiply_adds=work, peak_bytes=peak)


def _dense_kernel(network: Network, step: SparseStep, options: Options, backend: Backend) -> str:
    forms = _forms(network, step.terms)
    call = Call(forms, (True,) * len(forms), backend.device)
    plan = dense_template(step.terms, step.labels, options).executable_for(call).describe()
    return "; ".join(each["kernel"] for each in plan.steps)


def _sparse_kernel(network: Network, step: SparseStep, runner: GatherStep, count: int) -> str:
    if step.kind != GATHER:
        return f"sparse {step.kind} of about {step.term_count:,} pairs"
    layouts = _layouts(network, step, runner, count)
    notes = [f"sparse {GATHER if step.inputs[1:] else 'sum'} over {count:,} entries"]
    roles = [*(f"#{tensor}" for tensor in step.inputs[1:]), "result"]
    notes += [f"{role} transposed" for role, layout in zip(roles, layouts) if layout]
    return ", ".join(notes + ["result sparse"] * (step.entries is not None))


def _layouts(
    network: Network, step: SparseStep, runner: GatherStep, count: int
) -> list[Labels | None]:
    return runner.lower(count, _forms(network, step.terms[1:]))[0]


def _scratch_bytes(network: Network, step: SparseStep, runner: Any, counts: list[int]) -> int:
    """About what a step takes beside its inputs, which have so many entries, and its result."""
    if step.kind == DENSE:
        return 0
    if step.kind != GATHER:
        return (sum(counts) + (step.entries or 0)) * PAIR_BYTES
    layouts = _layouts(network, step, runner, counts[0])
    copied = sum(size_of(layout, network.sizes) for layout in layouts if layout)
    is_sorted = step.entries is not None and set(step.labels) != set(step.terms[0])
    if is_sorted and not set(step.labels) <= set(step.terms[0]):
        copied += size_of(step.labels, network.sizes)  # It is computed as a dense tensor.
    in_order = max(counts[0], step.entries or 0) if is_sorted else 0
    return copied * working_dtype(network.dtype).itemsize + in_order * PAIR_BYTES


def _conversion_bytes(
    network: Network, counts: Sequence[int | None], widened: Container[int]
) -> int:
    """The copies of operands in another dtype, or with their duplicate entries added up."""
    dtype, total = working_dtype(network.dtype), 0
    for at, (operand, count) in enumerate(zip(network.operands, counts)):
        if count is not None and not is_read_in_place(network, at):
            total += count * PAIR_BYTES
        elif (operand.dtype != dtype and at not in widened) or at in network.conjugated:
            total += (prod(operand.shape) if count is None else count) * dtype.itemsize
    return total


def _result_bytes(network: Network, step: SparseStep) -> int:
    itemsize = working_dtype(network.dtype).itemsize
    if step.entries is None:
        return size_of(step.labels, network.sizes) * itemsize
    return step.entries * (itemsize + INDEX_BYTES * len(step.labels))


def _forms(network: Network, terms: Sequence[Labels]) -> tuple[ArrayForm, ...]:
    dtype = working_dtype(network.dtype)
    return tuple(dense_form(tuple(network.sizes[n] for n in term), dtype) for term in terms)


def _names(network: Network, labels: Sequence[int]) -> list[str]:
    return [str(network.names[label]) for label in labels]
