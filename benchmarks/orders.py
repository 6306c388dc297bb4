"""Compare order searches by log2 of the multiply-adds, recounted here from each one's path."""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from subprocess import PIPE

from benchmarks import networks, report
from benchmarks.suites import Case, load

_CONTENDERS = ("greedy", "cotengra", "auto", "anneal")
_HEADS = {"greedy": "opt_einsum greedy", "auto": '`"auto"`', "anneal": '`"anneal"`'}
_SLICED = {"regular-3": 20, "square-24": 18, "circuit-53x20": 30}  # log2 of `max_size`.
_PATIENCE = 4  # Times the limit. One trial of cotengra's can take minutes.

Found = tuple[Sequence[Sequence[int]], Collection[str]]


def search(contender: str, case: Case, seconds: float, max_size: int | None) -> Found:
    """A path and its sliced labels."""
    shapes = list(map(tuple, case.shapes))
    if contender == "cotengra":
        import cotengra

        # With `slicing_reconf_opts`, one trial of a circuit takes longer than the whole limit.
        optimizer = cotengra.HyperOptimizer(
            max_time=seconds,
            max_repeats=10**6,
            parallel=True,
            reconf_opts={},
            slicing_opts={"target_size": max_size} if max_size else None,
        )
        inputs, output = case.equation.split("->")
        tree = optimizer.search(list(map(tuple, inputs.split(","))), tuple(output), case.sizes)
        return tree.get_path(), list(tree.sliced_inds)

    import einfold

    limit = seconds if contender == "anneal" else None
    options = {"optimize": contender, "time_limit": limit, "max_size": max_size}
    plan = einfold.plan(case.equation, *shapes, minimize="flops", **options)
    return plan.path, plan.sliced_labels


def recount(case: Case, found: Found) -> tuple[int, int]:
    """The multiply-adds and the largest intermediate. What no slice changes is counted once."""
    path, sliced = found
    inputs, output = case.equation.split("->")
    sizes = case.sizes
    slices = math.prod(sizes[label] for label in sliced)
    terms = list(map(set, inputs.split(",")))
    holders = Counter(label for term in (*terms, set(output)) for label in term)
    live = {label for label, count in holders.items() if count > 1}.difference(sliced)
    tensors = [(term & live, not term.isdisjoint(sliced)) for term in terms]
    total = largest = 0
    for pair in path:
        (left, left_varies), (right, right_varies) = map(tensors.pop, sorted(pair, reverse=True))
        varies = left_varies or right_varies
        total += math.prod(map(sizes.get, left | right)) * (slices if varies else 1)
        holders.subtract(left & right)
        tensors.append(({label for label in left | right if holders[label] > 1}, varies))
        if len(tensors) > 1:
            largest = max(largest, math.prod(map(sizes.get, tensors[-1][0])))
    return total, largest


def _cell(contender: str, case: Case, seconds: float, max_size: int | None) -> str:
    """Each search has a new process, so its time includes its imports."""
    request = json.dumps([contender, case, seconds, max_size])
    command = [sys.executable, "-m", "benchmarks.orders", "--child"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, process_group=0) as child:
        try:
            reply, _ = child.communicate(request, timeout=_PATIENCE * max(seconds, 10))
        except subprocess.TimeoutExpired:
            return "too slow"
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # With its pool of workers.
    found, took = json.loads(reply)
    total, largest = recount(case, found)
    if max_size and largest > max_size:
        return "too large"
    return f"{math.log2(total):.2f} ({took:.1f} s)"


def _child() -> None:
    contender, fields, seconds, max_size = json.load(sys.stdin)
    began = time.perf_counter()
    found = search(contender, Case(*fields), seconds, max_size)
    print(json.dumps([found, time.perf_counter() - began]))


def _table(
    rows: Sequence[tuple[Case, int | None]], contenders: Sequence[str], seconds: float
) -> str:
    lines = []
    for case, bits in rows:
        name = f"{case.id}, to 2^{bits}" if bits else case.id
        cells = [_cell(each, case, seconds, bits and 2**bits) for each in contenders]
        lines.append([name, len(case.shapes), *cells])
        print(*lines[-1], sep=" | ", file=sys.stderr)
    return report.table(["Network", "Tensors", *(_HEADS.get(n, n) for n in contenders)], lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.orders", description=__doc__)
    parser.add_argument("file", nargs="?", help="cases as .jsonl; by default, generated ones")
    parser.add_argument("--only", nargs="+", help="the ids of some cases")
    parser.add_argument("--contenders", nargs="+", choices=_CONTENDERS, default=_CONTENDERS)
    parser.add_argument("--seconds", type=float, default=10, help="for cotengra and for anneal")
    parser.add_argument("--bits", type=int, help="slice to this log2 of max_size; 0 for none")
    parser.add_argument("--write", action="store_true", help="update the table in the docs")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return _child()
    every = load(arguments.file) if arguments.file else networks.generate()
    cases = [case for case in every if case.id in (arguments.only or [case.id])]
    rows = [(case, arguments.bits or None) for case in cases]
    if arguments.bits is None:
        rows += [(case, _SLICED[case.id]) for case in cases if case.id in _SLICED]
    table = _table(rows, arguments.contenders, arguments.seconds)
    print(table)
    if arguments.write:
        report.write_sections(Path(__file__).parent.parent / "docs/orders.md", {"orders": table})
    return None


if __name__ == "__main__":
    main()
