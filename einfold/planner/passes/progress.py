"""The pass that lets a long run without slices say how far it is.

It cuts the tree into subtrees, and a long step into bands of its result, so no arithmetic is
repeated. The tensors at the cuts are stored whole, where the device might have fused them away.
"""

from einfold.planner.passes.commands import Checkpoint, CommandList
from einfold.planner.passes.lower import lower_to_commands
from einfold.planner.passes.slices.lower import Slices, Stage
from einfold.planner.passes.target import Target

_REPORTS = 50
_LEAST_TERMS = 2**31  # Between reports: tens of milliseconds, which hides the cost of a command.
_HARMLESS_BYTES = 2**28  # These are written and read back in a small share of a long run's time.


def most_bytes(peak_bytes: int) -> int:
    """The working memory that reports may bring a plan to. One that would take more owes its speed
    to fusing its steps, so it runs whole."""
    return max(2 * peak_bytes, peak_bytes + _HARMLESS_BYTES)


def with_checkpoints(slices: Slices, target: Target, nbytes: int | None) -> Slices:
    """The slices with checkpoints, if they are one long chunk and still fit `nbytes`."""
    whole = slices.stages[-1].usual
    terms = sum(pairing.terms(whole.problem.sizes) for pairing in whole.problem.pairings)
    if slices.widths or slices.source.is_rescaled or terms < 2 * _LEAST_TERMS:
        return slices
    per_report = max(terms // _REPORTS, _LEAST_TERMS)
    cut = lower_to_commands(whole.problem, target.lower_plain, target.scales, per_report)
    code: CommandList = cut.code
    # Whoever runs the slices reports their end, once the result is delivered.
    commands = [n for n in code.commands if not isinstance(n, Checkpoint) or n.terms < terms]
    peak_bytes, most = (
        slices.peak_bytes - whole.peak_bytes + cut.peak_bytes,
        most_bytes(slices.peak_bytes),
    )
    if peak_bytes > min(most, nbytes or most) or Checkpoint not in map(type, commands):
        return slices
    cut = cut._replace(code=code._replace(commands=tuple(commands)))
    return slices._replace(
        stages=(Stage(0, {}, {(): cut}),), peak_bytes=peak_bytes, reported_terms=terms
    )
