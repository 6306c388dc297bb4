"""What people type, turned into shapes, files and options."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from einfold.cli.inputs import file_errors, file_of
from einfold.errors import EquationError, OptionError, PathError
from einfold.options import Options, shown
from einfold.schemas import notation

_LIKE_SHAPES = re.compile(r"[-+.\d\s,;xX×*()[\]]+")
_LIKE_A_FILE = re.compile(r"/|\.[A-Za-z]")
_STARTS = tuple("0123456789([{")  # Of a word that is meant as shapes or sizes.


def read_words(
    equation: str, words: Sequence[str], operands_in: Callable[[str], Sequence[Any]]
) -> tuple[list[Any], dict[str, int]]:
    """The operands in their order, and the sizes that are given by label. An operand is a shape, or
    what `operands_in` makes of a word that names arrays."""
    if equation.endswith("-"):
        raise EquationError("the shell took the equation's '>' for its own; put it in quotes")
    notation.read_equation(equation)
    operands: list[Any] = []
    sizes = []
    for word in _rejoined(words):
        is_file = word.startswith("@") or os.path.exists(file_of(word)) or _LIKE_A_FILE.search(word)
        is_shapes = _LIKE_SHAPES.fullmatch(word) and not re.fullmatch(r"\.+", word)
        if is_shapes or (not is_file and ("=" in word or word.startswith(_STARTS))):
            typed = notation.read_shapes(word)
            operands += typed.shapes
            sizes.append(typed.sizes)
        else:
            operands += operands_in(word)
    return operands, notation.joined_sizes(*sizes)


def options_from(flags: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
    """The flags that are `einsum`'s options, as it takes them."""
    names = (set(Options._fields) | {"dtype"}) - {"progress"}
    options = {name: flags[name] for name in names if flags.get(name) is not None}
    options["order"] = "C"  # The files that it writes are row-major.
    options["sizes"] = notation.joined_sizes(notation.read_sizes(options.get("sizes", "")), sizes)
    if "boundary" in options:
        options["boundary"] = notation.read_boundary(options["boundary"])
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
    if not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words):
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
        yield pending


def _strategy(text: str) -> Any:
    is_name = re.fullmatch(r"[-\w]+", text) and not os.path.isfile(text)
    if is_name or text.startswith(("[", "(")):
        return notation.read_optimize(text)
    with file_errors(text):
        content = Path(text).read_bytes()
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise PathError(f"{text!r} is not a plan from `einfold plan --json`: {error}") from None
