"""One suite's race: who was right on each case, and how fast beside the fastest peer."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from benchmarks.measure import Row, measure
from benchmarks.suites import Case

_TOLERANCE = 1e-3  # Enough for any order of summing in float32, and far below any real mistake.


class Outcome(NamedTuple):
    case: Case
    rows: dict[str, Row]
    """By contender, for those whose answer most peers share."""

    @property
    def fastest_peer(self) -> str:
        return min(
            (name for name in self.rows if name != "einfold"), key=lambda n: self.rows[n].seconds
        )

    def speed(self, name: str) -> float:
        """The fastest peer's time over this contender's."""
        return self.rows[self.fastest_peer].seconds / self.rows[name].seconds


def race(
    cases: Sequence[Case], peers: Sequence[str], device: str, patience: float
) -> list[Outcome]:
    """The outcomes of the cases that some peer finished. Raises if einfold gets one wrong."""
    table = {name: measure(name, cases, device, patience) for name in ("einfold", *peers)}
    outcomes = []
    for case in cases:
        rows = {name: rows[case.id] for name, rows in table.items() if case.id in rows}
        answers = [row for name, row in rows.items() if name != "einfold"]
        if answers:
            shared = max(answers, key=lambda row: sum(_agree(row, other) for other in answers))
            outcomes.append(
                Outcome(case, {n: row for n, row in rows.items() if _agree(row, shared)})
            )
            if "einfold" not in outcomes[-1].rows:
                raise SystemExit(f"einfold failed or was wrong on {case.id}")
    return outcomes


def mean_speed(outcomes: Iterable[Outcome], name: str) -> float:
    """The geometric mean over the cases that a contender got right, or 0 if there are none."""
    speeds = [outcome.speed(name) for outcome in outcomes if name in outcome.rows]
    return geometric_mean(speeds) if speeds else 0


def _agree(a: Row, b: Row) -> bool:
    return bool(np.allclose(a.samples, b.samples, rtol=_TOLERANCE, atol=0))
