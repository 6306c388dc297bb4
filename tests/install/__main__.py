"""Install the last commit into clean environments, and use it there. It takes a few minutes.

wheel   from a wheel that is built here
git     from a git URL of this repository
oldest  the wheel, with the oldest release of each dependency that pyproject.toml allows
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WAYS = ("wheel", "git", "oldest")


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.install",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("ways", nargs="*", help="by default, all three")
    ways = parser.parse_args().ways or WAYS
    if not set(ways) <= set(WAYS):
        parser.error(f"the ways are {', '.join(WAYS)}")
    with tempfile.TemporaryDirectory() as scratch:
        clone = Path(scratch, "clone")
        run("git", "-c", "advice.detachedHead=false", "clone", "-q", ROOT, clone)
        wheel = build_wheel(clone)
        requirements = {
            "wheel": [wheel],
            "git": [f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=clone)}"],
            "oldest": [f"{wheel}[dask]", *oldest_releases(clone)],
        }
        for way in ways:
            home = Path(scratch, way)
            run(sys.executable, "-m", "venv", home)
            python = home / "bin/python"
            run(python, "-m", "pip", "install", "-q", *requirements[way])
            run(
                python,
                "-I",
                clone / "tests/install/use.py",
                cwd=home,
                EINFOLD_CACHE_DIR=f"{home}/cache",
            )
            print(f"{way}: the library, the command line and the server work")


def build_wheel(clone):
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", clone.parent, clone)
    (wheel,) = clone.parent.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    tracked = set(run("git", "ls-files", "einfold", cwd=clone).splitlines())
    assert shipped == tracked, f"the wheel and the package differ in {shipped ^ tracked}"
    return wheel


def oldest_releases(clone):
    project = tomllib.loads((clone / "pyproject.toml").read_text("utf-8"))["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["dask"]]
    return [requirement.replace(">=", "==") for requirement in declared]


def run(*command, cwd=None, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "EINFOLD"))}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | settings, stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return done.stdout.strip()


main()
