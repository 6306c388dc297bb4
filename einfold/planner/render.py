"""A plan as text."""

from collections.abc import Mapping
from math import log10, prod
from typing import Any

from einfold.planner.arithmetic import divide_up
from einfold.planner.parse import spell

_WIDEST_CELL = 48
_GROUPS = ("batch", "rows", "columns", "summed")
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def render(plan: Mapping[str, Any]) -> str:
    """A summary and a table of steps, from `Plan.to_dict()`."""
    output, total = plan["output"], plan["multiply_adds"]
    semiring = plan["semiring"]
    arithmetic = output["dtype"] + f", {semiring}," * (semiring != "sum-product")
    lines = [
        f"{_clip(plan['equation'])}  {arithmetic} on {plan['backend']}",
        f"{format_count(total)} multiply-adds, {format_bytes(plan['peak_bytes'])} working memory",
    ]
    if is_sliced := bool(plan["sliced_labels"]):
        lines.append(_slices(plan))
    if (executed := plan["executed_multiply_adds"]) != total:
        lines.append(f"{format_count(executed)} multiply-adds are executed, as chunks share work")
    for number, operand in enumerate(plan["operands"]):
        if (entries := operand.get("entries")) is not None:
            elements = format_count(prod(operand["shape"]))
            lines.append(f"operand {number} is sparse, with {entries:,} entries of {elements}")
        lines += [
            f"operand {number} {wording} {spell(operand[key])}"
            for key, wording in (
                ("diagonal", "is read on its diagonal"),
                ("broadcast", "broadcasts"),
            )
            if operand[key]
        ]
    lines += [
        f"window [{_clip(window['index'])}] {'writes' if window['is_written'] else 'reads'} "
        f"an axis of {window['length']}, with boundary {window['boundary']}"
        for window in plan["windows"]
    ]
    if plan["normalizes"]:
        lines.append("the result is divided by the weight of the terms that are in bounds")
    groups = [group for group in _GROUPS if any(step[group] for step in plan["steps"])]
    runs = ["runs"] * is_sliced
    work = "executed" if executed != total else "multiply-adds"
    table = [["step", "equation", *groups, *runs, work, "share", "result", "kernel"]]
    table += [
        [
            f"#{step['result']} = {' * '.join(f'#{tensor}' for tensor in step['inputs'])}",
            _clip(step["equation"]),
            *(_clip(spell(step[group])) or "-" for group in groups),
            *(_runs(step) for _ in runs),
            format_count(executed_by(step)),
            f"{executed_by(step) / (executed or 1):.0%}",
            format_bytes(step["result_bytes"]),
            step["kernel"],
        ]
        for step in plan["steps"]
    ]
    if plan["steps"]:
        widths = [max(map(len, column)) for column in zip(*table)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join(lines)


def executed_by(step: Mapping[str, Any]) -> int:
    """The multiply-adds that a step really does. An older server's plan gives only their bound."""
    return int(step.get("executed_multiply_adds", step["multiply_adds"]))


def _runs(step: Mapping[str, Any]) -> str:
    if not step["repeated"]:
        return "once"
    return f"{format_count(step['runs'])} times" if "runs" in step else "each chunk"


def count_chunks(plan: Mapping[str, Any]) -> int:
    """How many times the innermost loop's steps run."""
    sizes = dict(zip(plan["labels"], plan["sizes"]))
    widths = zip(plan["sliced_labels"], plan["slice_widths"])
    return prod([divide_up(sizes[label], width) for label, width in widths])


def _slices(plan: Mapping[str, Any]) -> str:
    widths, chunks = dict(zip(plan["sliced_labels"], plan["slice_widths"])), count_chunks(plan)
    wide = [f"{width:,} of {spell([label])}" for label, width in widths.items() if width > 1]
    return (
        f"{format_count(plan['slice_count'])} slices of {spell(list(widths))}, in "
        f"{format_count(chunks)} chunks{' that take ' * bool(wide)}{' and '.join(wide)}"
    )


def format_count(count: int) -> str:
    """A count of any magnitude, to three figures once it is long."""
    if count < 10**7:
        return f"{count:,}"
    exponent = int(log10(count))
    return f"{count / 10**exponent:.2f}e{exponent}"


def format_bytes(nbytes: int) -> str:
    """A size in binary units."""
    power = max(nbytes.bit_length() - 1, 0) // 10
    if power == 0 or power >= len(_UNITS):
        return f"{format_count(nbytes)} B"
    return f"{nbytes / 1024**power:.1f} {_UNITS[power]}"


def _clip(text: str) -> str:
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 1]}…"
