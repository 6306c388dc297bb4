"""The inspector's estimated times over its measured ones: python -m benchmarks.estimates [suite]"""

import json
import statistics
import sys
from collections.abc import Iterator

from benchmarks.suites import load
from einfold.planner.plan import saved_order
from einfold.server.inspector.answers import describe_plan
from einfold.server.inspector.fields import decode_fields
from einfold.server.inspector.timing import time_plan
from einfold.server.settings import Settings

_SUITES = ("apps", "reported", "pairs", "networks")
_RUNS = 5
_MOST_MULTIPLY_ADDS = 1e10
_CHAIN = {"equation": "ab,bc,cd->ad", "shapes": "a=400 b=400 c=400 d=400"}
_CLIQUE = {"equation": "ab,ac,ad,bc,bd,cd->", "shapes": "a=150 b=150 c=150 d=150"}
_BLUR = {"equation": "[y+i-6][x+j-6],i,j->yx", "shapes": "y=1080 x=1920 i=13 j=13"}
_OTHERS = {
    "limits": [
        fields | {"memory_limit": limit}
        for fields in (_CHAIN, _CHAIN | {"optimize": "(0, 1), (0, 1)"}, _CLIQUE)
        for limit in ("1MiB", "300KiB", "100KiB")
    ],
    "windows": [
        _BLUR,
        _BLUR | {"optimize": "(1, 2), (0, 1)"},
        _BLUR | {"boundary": "clamp"},
        {"equation": "nc[y+i][x+j],ocij->noyx", "shapes": "8x32x34x34 64x32x3x3"},
        {"equation": "[x+k],k->x", "shapes": "1000000 31"},
    ],
    "arithmetic": [
        *(
            _CHAIN | {"dtype": x}
            for x in ("float16", "complex128", "int64", "int32", "int8", "bool")
        ),
        *(_CHAIN | {"semiring": x} for x in ("max-plus", "max-times", "log")),
    ],
}


def _fields_of(suite: str) -> Iterator[dict[str, str]]:
    for case in load(suite):
        typed = {"shapes": str(case.shapes), "optimize": str(case.path or "auto")}
        yield {"equation": case.equation, "dtype": case.dtype, **typed}


def _ratios(suite: str) -> Iterator[float]:
    for fields in _OTHERS.get(suite) or _fields_of(suite):
        spec = decode_fields(json.dumps(fields).encode(), Settings())
        answer = json.loads(describe_plan(spec))
        if answer["plan"]["executed_multiply_adds"] <= _MOST_MULTIPLY_ADDS:
            measured = time_plan(spec, saved_order(answer["plan"]), _RUNS)
            yield answer["estimate"]["seconds"] / measured["seconds"]


def main() -> None:
    print(
        "| Cases | Count | Median | Least | Greatest | Within a factor of 2 |\n" + "|---" * 6 + "|"
    )
    for suite in sys.argv[1:] or (*_SUITES, *_OTHERS):
        ratios = list(_ratios(suite))
        figures = " | ".join(f"{f(ratios):.2f}" for f in (statistics.median, min, max))
        near = sum(0.5 <= ratio <= 2 for ratio in ratios)
        print(f"| `{suite}` | {len(ratios)} | {figures} | {near} |", flush=True)


if __name__ == "__main__":
    main()
