"""Races as Markdown tables and as a chart."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from benchmarks.race import Outcome, mean_speed

Races = Mapping[str, Sequence[Outcome]]
"""By suite."""


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows)
    )


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    value = seconds * scale
    return f"{value:.{0 if value >= 99.5 else 2 if value < 9.95 else 1}f} {unit}"


def speeds(races: Races, peers: Sequence[str]) -> str:
    def row(suite: str, outcomes: Sequence[Outcome]) -> list[object]:
        worst = min(outcome.speed("einfold") for outcome in outcomes)
        others = (f"{speed:.2f}" if (speed := mean_speed(outcomes, n)) else "-" for n in peers)
        return [
            f"`{suite}`",
            len(outcomes),
            f"**{mean_speed(outcomes, 'einfold'):.2f}**",
            f"{worst:.2f}",
            *others,
        ]

    return table(
        ["Suite", "Cases", "einfold", "Its worst case", *peers], map(row, races, races.values())
    )


def losses(races: Races) -> str:
    rows = [
        [
            f"`{suite}`",
            outcome.case.id,
            f"{outcome.speed('einfold'):.2f}",
            duration(outcome.rows["einfold"].seconds),
            outcome.fastest_peer,
        ]
        for suite, outcomes in races.items()
        for outcome in outcomes
        if outcome.speed("einfold") < 0.995
    ]
    return table(["Suite", "Case", "Speed", "einfold's time", "Lost to"], rows) if rows else "None."


def first_calls(races: Races) -> str:
    """What the first call costs beyond a later one, and the most memory that a case took."""

    def row(suite: str, outcomes: Sequence[Outcome]) -> list[object]:
        cells = []
        sides = [[o.rows["einfold"] for o in outcomes], [o.rows[o.fastest_peer] for o in outcomes]]
        for rows in sides:
            extra = [max(row.first_seconds - row.seconds, 0) for row in rows]
            cells.append(f"{duration(median(extra))}, at most {duration(max(extra))}")
        cells += [f"{max(row.peak_bytes or 0 for row in rows) / 2**20:.0f} MiB" for rows in sides]
        return [f"`{suite}`", *cells]

    head = [
        "Suite",
        "First call's extra time",
        "The fastest peer's",
        "Peak memory",
        "The fastest peer's",
    ]
    return table(head, map(row, races, races.values()))


def every_case(races: Races, names: Sequence[str]) -> str:
    rows = (
        [outcome.case.id, f"{outcome.speed('einfold'):.2f}"]
        + [duration(outcome.rows[name].seconds) if name in outcome.rows else "-" for name in names]
        for outcomes in races.values()
        for outcome in outcomes
    )
    return table(["Case", "Speed", *names], rows)


def draw(races: Races, path: Path) -> None:
    """A dot for each case, and a bar at each suite's geometric mean."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 1 + 0.55 * len(races)), layout="constrained")
    for place, outcomes in enumerate(races.values()):
        values = [outcome.speed("einfold") for outcome in outcomes]
        heights = [place + 0.5 * (n / len(values) - 0.5) for n in range(len(values))]
        axes.scatter(values, heights, s=14, c=["#1f6feb" if v >= 1 else "#cf222e" for v in values])
        mean = mean_speed(outcomes, "einfold")
        axes.vlines(mean, place - 0.35, place + 0.35, "black", linewidth=2)
        axes.annotate(f" {mean:.1f}×", (mean, place - 0.28), fontweight="bold")
    axes.axvline(1, color="grey", linestyle="--")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}×")
    axes.set_xlabel("einfold's speed over the fastest peer of each case")
    axes.set_yticks(range(len(races)), list(races))
    axes.set_ylim(len(races) - 0.5, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def write_sections(page: Path, sections: Mapping[str, str]) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->` in a page."""
    text = page.read_text(encoding="utf-8")
    for name, body in sections.items():
        pattern = f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
        text = re.sub(pattern, lambda found, body=body: f"{found[1]}{body}\n{found[2]}", text)
    page.write_text(text, encoding="utf-8")
