"""Race the installed peers, check their answers, and print the tables or write them to the docs."""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import gpu, manners, report
from benchmarks.contenders import installed_peers
from benchmarks.race import race
from benchmarks.suites import SUITES, load

_DOCS = Path(__file__).parent.parent / "docs"
_PAGES = {"cpu": "performance.md", "gpu": "gpu.md"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help="names or .jsonl files; by default, all")
    parser.add_argument("--device", choices=list(SUITES), default="cpu")
    parser.add_argument("--peers", nargs="+", help="by default, all that are installed")
    parser.add_argument("--dtype", help="in place of each case's own")
    parser.add_argument("--patience", type=float, default=45, help="seconds allowed for a case")
    parser.add_argument("--cases", action="store_true", help="also print every case's times")
    parser.add_argument("--write", action="store_true", help="update the docs' tables and chart")
    arguments = parser.parse_args()
    device = arguments.device
    peers = arguments.peers or installed_peers(device)
    for setting in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # They would hold the peers back.
        os.environ.pop(setting, None)

    if device == "gpu":  # Kernels are compiled for each case, which its first call should show.
        kernels = TemporaryDirectory()
        os.environ["EINFOLD_CACHE_DIR"] = kernels.name

    races = {}
    for suite in arguments.suites or SUITES[device]:
        dtype = arguments.dtype or ("float32" if (device, suite) == ("gpu", "pairs") else None)
        cases = [case._replace(dtype=dtype or case.dtype) for case in load(suite)]
        races[suite] = race(cases, peers, device, arguments.patience)
    sections = {
        "speeds": report.speeds(races, peers),
        "losses": report.losses(races),
        "first calls": report.first_calls(races),
    }
    if device == "cpu" and not arguments.suites:
        sections["planned memory"] = manners.planned_memory()
        sections["start-up"] = manners.start_up()
        sections["small calls"] = manners.small_calls()
        sections["dtypes"] = manners.dtypes()
    if device == "gpu" and not arguments.suites:
        sections |= gpu.sections(races)
    if arguments.cases:
        sections["every case"] = report.every_case(races, ["einfold", *peers])
    print("\n\n".join(f"## {name}\n\n{body}" for name, body in sections.items()))
    if arguments.write:
        report.write_sections(_DOCS / _PAGES[device], sections)
        report.draw(races, _DOCS / f"{device}-speed.png")


if __name__ == "__main__":
    main()
