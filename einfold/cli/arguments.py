"""What people type, turned into shapes, files and options."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from einfold.cli.inputs import ArrayInFile, arrays_in, file_errors, file_of
from einfold.errors import ArgumentError, EquationError, OptionError, PathError, ShapeError
from einfold.options import Options, shown
from einfold.planner.bind import Shape, counts_of
from einfold.planner.groups import merge_shape
from einfold.planner.parse import parse, spell

_LIKE_SHAPES = re.compile(r"[-+.\d\s,;xX×*()[\]]+")
_LIKE_A_FILE = re.compile(r"/|\.[A-Za-z]")
_INNERMOST = re.compile(r"[([]([^()[\]]*)[)\]]")
_TIMES = re.compile(r"\s*[xX×*]\s*")
_LENGTH = re.compile(r"0|[1-9][0-9]{0,17}")  # It fits 64 bits, and is not the end of 1,000.


def read_words(
    equation: str, words: Sequence[str]
) -> tuple[list[Shape | ArrayInFile], dict[str, int]]:
    """The operands in their order, and the sizes that are given by label."""
    if equation.endswith("-"):
        raise EquationError("the shell took the equation's '>' for its own; put it in quotes")
    if "→" in equation and "->" not in equation:
        raise EquationError("'→' would be a label; write the arrow as '->'")
    operands: list[Shape | ArrayInFile] = []
    by_label = []
    for word in _rejoined(words):
        is_file = os.path.exists(file_of(word)) or _LIKE_A_FILE.search(word)
        if _LIKE_SHAPES.fullmatch(word) and not re.fullmatch(r"\.+", word):
            operands += _shapes(word)
        elif "=" in word and not is_file:
            by_label.append(word)
        elif word[:1].isdigit() and not is_file:
            raise ShapeError(_not_a_shape(word))
        else:
            operands += arrays_in(word)
    return operands, _lengths(" ".join(by_label))


def shapes_by_label(equation: str, sizes: Mapping[str, int]) -> list[Shape]:
    def length(label: Any) -> int:
        if not isinstance(label, str):
            raise ShapeError(f"no label gives the length of {spell([label])}; give each shape")
        if label not in sizes:
            raise ShapeError(f"label {label!r} has no size; give it as in {label}=9")
        return sizes[label]

    parsed = parse(equation)
    shapes = [tuple(map(length, term)) for term in parsed.terms]
    return [merge_shape(x, counts_of(parsed, at, len(x))) for at, x in enumerate(shapes)]


def options_from(flags: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
    """The flags that are `einsum`'s options, as it takes them."""
    names = (set(Options._fields) | {"dtype"}) - {"progress"}
    options = {name: flags[name] for name in names if flags.get(name) is not None}
    options["order"] = "C"  # The files that it writes are row-major.
    by_label = [options.get("sizes", ""), *(f"{label}={size}" for label, size in sizes.items())]
    options["sizes"] = _lengths(" ".join(by_label))
    if "=" in options.get("boundary", ""):
        options["boundary"] = _pairs(options["boundary"])
    if "conjugate" in options:
        options["conjugate"] = _positions(options["conjugate"])
    if "optimize" in options:
        options["optimize"] = _strategy(options["optimize"])
    if "dtype" in options:  # Whoever asks for float32 means the rounding too.
        options["casting"] = "same_kind"
    return options


def read_alpha(text: str | None) -> complex | None:
    """The number as Python would read it, since its type decides the result's dtype."""
    if text is None:
        return None
    for kind in (int, float, complex):
        with suppress(ValueError):
            return kind(text.replace(" ", ""))
    raise OptionError(f"alpha must be a number, such as 2, -0.5 or 1+2j, not {shown(text)}")


def _positions(text: str) -> list[int]:
    words = re.split(r"[\s,]+", text.strip())
    if not all(map(_LENGTH.fullmatch, words)):
        raise OptionError(f"conjugate must list positions, such as 0,2, not {shown(text)}")
    return list(map(int, words))


def _rejoined(words: Sequence[str]) -> Iterator[str]:
    """The words, with a shape that the shell split at its spaces made whole again."""
    pending = ""
    for word in words:
        pending = f"{pending} {word}" if pending else word
        is_open = sum(map(pending.count, "([")) > sum(map(pending.count, ")]"))
        if not (is_open and _LIKE_SHAPES.fullmatch(pending)):
            yield pending
            pending = ""
    if pending:
        raise ShapeError(_not_a_shape(pending))


def _shapes(word: str) -> list[Shape]:
    """The shapes in a word. Commas part shapes in `9x8,8x7` and `(9,),(8,)`, lengths in `9,8`."""
    text = _TIMES.sub("x", word.strip())
    if _INNERMOST.search(text):
        if _INNERMOST.sub("", text).strip("()[],; "):
            raise ShapeError(_not_a_shape(word))
        shapes = [inner.strip().removesuffix(",") for inner in _INNERMOST.findall(text)]
    elif "x" in text:
        shapes = re.split(r"[\s,;]+", text.strip(",;"))
    else:
        shapes = re.split(r"[\s;]+", re.sub(r"\s*,\s*", ",", text).removesuffix(","))
    lengths = [re.split(r"\s*[x,]\s*|\s+", shape.strip()) if shape else [] for shape in shapes]
    if not all(_LENGTH.fullmatch(length) for shape in lengths for length in shape):
        raise ShapeError(_not_a_shape(word))
    return [tuple(map(int, shape)) for shape in lengths]


def _not_a_shape(word: str) -> str:
    return f"{word!r} is not a shape; write one as 9x8, 9,8 or '(9, 8)', and a scalar's as '()'"


def _lengths(text: str) -> dict[str, int]:
    pairs = _pairs(text)
    for label, length in pairs.items():
        if not _LENGTH.fullmatch(length):
            raise ShapeError(f"label {label!r} is given {length!r}, which is not a length")
    return {label: int(length) for label, length in pairs.items()}


def _pairs(text: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in filter(None, re.split(r"[ \t,;]+", re.sub(r" *= *", "=", text))):
        name, equals, value = item.partition("=")
        label = name.removeprefix("[").removesuffix("]")
        if not (label and equals):
            raise ArgumentError(f"{item!r} is not a label and a value, such as i=9")
        if pairs.setdefault(label, value) != value:
            raise OptionError(f"label {label!r} is given both {pairs[label]!r} and {value!r}")
    return pairs


def _strategy(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-\w]+", text) and not os.path.isfile(text):
        return text
    if text.startswith(("[", "(")):
        return _shapes(re.sub(r"""['"]einsum_path['"],?""", "", text))
    with file_errors(text):
        content = Path(text).read_bytes()
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise PathError(f"{text!r} is not a plan from `einfold plan --json`: {error}") from None
