"""One suite's race: who was right on each case, and how fast beside the fastest peer."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from benchmarks.contenders import path_for
from benchmarks.measure import Contender, Row
from benchmarks.suites import Case

# A shared machine's speed swings by half within seconds, so contenders take turns, and each keeps
# its best round. Peers that are this many times slower than the fastest get only one.
_ROUNDS, _CLOSE = 4, 2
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
    dtypes = {case.dtype for case in cases}
    contenders = {name: Contender(name, dtypes, device, patience) for name in ("einfold", *peers)}
    try:
        for contender in contenders.values():
            contender.await_set_up()
        return [outcome for case in cases if (outcome := _race_on(case, contenders))]
    finally:
        for contender in contenders.values():
            contender.close()


def _race_on(case: Case, contenders: Mapping[str, Contender]) -> Outcome | None:
    for_peers = case._replace(path=path_for(case))
    rows = {
        name: row
        for name, each in contenders.items()
        if (row := each.start(case if name == "einfold" else for_peers))
    }
    answers = [row for name, row in rows.items() if name != "einfold"]
    if not answers:
        return None
    shared = max(answers, key=lambda row: sum(_agree(row, other) for other in answers))
    rows = {name: row for name, row in rows.items() if _agree(row, shared)}
    if "einfold" not in rows:
        raise SystemExit(f"einfold failed or was wrong on {case.id}")
    fastest = rows[Outcome(case, rows).fastest_peer].seconds
    close = [
        name for name, row in rows.items() if name == "einfold" or row.seconds < _CLOSE * fastest
    ]
    for name in close * (_ROUNDS - 1):
        rows[name] = rows[name]._replace(seconds=min(rows[name].seconds, contenders[name].again()))
    return Outcome(case, rows)


def mean_speed(outcomes: Iterable[Outcome], name: str) -> float:
    """The geometric mean over the cases that a contender got right, or 0 if there are none."""
    speeds = [outcome.speed(name) for outcome in outcomes if name in outcome.rows]
    return geometric_mean(speeds) if speeds else 0


def _agree(a: Row, b: Row) -> bool:
    return bool(np.allclose(a.samples, b.samples, rtol=_TOLERANCE, atol=0))
