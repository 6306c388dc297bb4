"""Shapes, sizes and paths as people type them, for the command line and the inspector.

Each reader takes all of its text, or raises an error that quotes the part that it could not read.
The text may come from a request, so every pattern here takes time in proportion to its length.
"""

import re
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from math import prod
from typing import NamedTuple, TypeVar

from einfold.errors import ArgumentError, EquationError, OptionError, PathError, ShapeError
from einfold.options import shown
from einfold.planner.bind import Shape, counts_of, require_split_rank
from einfold.planner.brackets import Affine, BracketError, read_bracket
from einfold.planner.groups import by_axis
from einfold.planner.parse import Equation, parse, spell
from einfold.planner.windows import index_bounds

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_LENGTH = re.compile(r"0|[1-9](?:_?[0-9]){0,17}")  # It fits 64 bits, and is not the end of 1,000.
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(?:,[0-9]{3})+")
# What comes before a value: `i=`, `[row] =` or, as in a dict, `"i":`.
_KEY = re.compile(r"""(\[[^][]*\]|'[^']*'|"[^"]*"|(?<![^\s,;])[^\s,;=:()[\]'"]++) ?[=:]""")
_BEFORE_SHAPES = re.compile(r"(?<=[0-9])(?:[,;]?\s|;|,(?=[([]))(?=[([1-9]|torch)")
_TIMES = re.compile(r"(?<=[0-9]) ?[xX×*] ?(?=[0-9])")
_BRACKET = re.compile(r"([][()])")
_SEPARATORS = " \n,;"
_CLOSING = {"(": ")", "[": "]"}
_FIXED_STRATEGIES = {"true": True, "false": False, "left-to-right": False}


class Typed(NamedTuple):
    """What a text says of an equation's operands."""

    shapes: list[Shape]
    sizes: dict[str, int]


def read_equation(text: str) -> Equation:
    if "→" in text and "->" not in text:
        raise EquationError("'→' would be a label; write the arrow as '->'")
    return parse(text)


def read_shapes(text: str) -> Typed:
    """Shapes such as `9x8`, `9,8` and `(9, 8)`, and sizes such as `i=9`, in any mixture."""
    before, pairs = _split_at_keys(text)
    shapes, sizes = _shapes(before), []
    for label, following in pairs:
        # Only a shape ends a value, so that `10 * 100` and `1 000` stay whole, and are refused.
        value, *rest = _BEFORE_SHAPES.split(following.strip(_SEPARATORS), maxsplit=1)
        sizes.append((label, _size(label, value)))
        shapes += _shapes("".join(rest))
    return Typed(shapes, _once_each(sizes))


def read_sizes(text: str) -> dict[str, int]:
    """Sizes by label, and nothing else."""
    return _once_each((label, _size(label, value)) for label, value in _pairs(text))


def read_entries(text: str, equation: Equation) -> list[int | None]:
    """For each operand, how many entries it stores if it is sparse. The text names an operand by
    its number, as in `#0=5000`, or all that have some labels, as in `ij=5000`."""
    terms = [spell(term) for term in equation.terms]
    counts = []
    for key, value in _pairs(text):
        names = key, f"[{key}]"  # `_pairs` takes the brackets off a lone long label.
        found = [at for at, term in enumerate(terms) if term in names or key == f"#{at}"]
        if not found:
            raise ShapeError(f"there is no operand {shown(key)}; name one as in #0=5000")
        counts += [(f"#{at}", _size(key, value)) for at in found]
    return list(map(_once_each(counts).get, (f"#{at}" for at in range(len(terms)))))


def joined_sizes(*sizes: Mapping[str, int]) -> dict[str, int]:
    """Sizes from several places, which must agree."""
    return _once_each(pair for each in sizes for pair in each.items())


def read_boundary(text: str) -> str | dict[str, str]:
    """One boundary for all windows, or one for each label, as in `x=zero,y=clamp`."""
    return _once_each(_pairs(text)) if "=" in text else text


def read_optimize(text: str) -> bool | str | list[Shape]:
    """The option `optimize`: a strategy's name, or a path such as `(1, 2), (0, 1)`."""
    text = text.strip()
    if not re.match(r"[([0-9]", text):
        return _FIXED_STRATEGIES.get("-".join(text.lower().split()), text)
    entries = re.sub(r"""['"]einsum_path['"],?""", "", text)
    if not (wrong := re.search(r"[^][()0-9\s,;]+", entries)):
        with suppress(ShapeError):
            return _shapes(" ".join(entries.split()))
    cause = f"{shown(wrong[0])} is not a position" if wrong else f"{shown(text)} is not a path"
    raise PathError(f"{cause}; write a path as pairs of positions, such as (1, 2), (0, 1)")


def shapes_by_label(equation: Equation, sizes: Mapping[str, int]) -> Typed:
    """The shapes that sizes by label make, and those of the sizes that the shapes do not fix."""
    names = {_sorted(name) for name in chain(*equation.terms, equation.output)}
    names.update(*[name.names for name in names if isinstance(name, Affine)])
    named = _once_each((_name_of(key, names), size) for key, size in sizes.items())
    shapes: list[Shape] = []
    fixed: set[Hashable] = set()
    for position, term in enumerate(equation.terms):
        axes = by_axis(term, counts_of(equation, position, len(term)))
        require_split_rank(max(map(len, axes), default=0), f"an axis of operand {position}")
        shapes.append(tuple(prod(_length(name, named) for name in axis) for axis in axes))
        fixed.update(axis[0] for axis in axes if len(axis) == 1)
        fixed.update(name.sorted() for name in term if isinstance(name, Affine))
    fixed -= {name.sorted() for name in equation.output if isinstance(name, Affine)}
    return Typed(shapes, {str(name): size for name, size in named.items() if name not in fixed})


def _sorted(name: Hashable) -> Hashable:
    return name.sorted() if isinstance(name, Affine) else name


def _name_of(key: str, names: Container[Hashable]) -> Hashable:
    """The label or the window that a size is for."""
    with suppress(BracketError):
        if (name := key if key in names else _sorted(read_bracket(key))) in names:
            return name
    hint = f"; did you mean {key.swapcase()!r}?" * (key.swapcase() in names)
    raise OptionError(f"{shown(key)} is given a size, but is not in the equation{hint}")


def _length(name: Hashable, sizes: Mapping[Hashable, int]) -> int:
    if name is ...:
        raise ShapeError("no label gives the lengths under '...'; give each shape, as in 9x8 8x7")
    if not isinstance(name, Affine):
        if name not in sizes:
            raise ShapeError(f"label {name!r} has no size; give it as in {spell([name])}=9")
        return sizes[name]
    if name.sorted() in sizes:
        return sizes[name.sorted()]
    spans = [abs(times) * _length(label, sizes) for label, times in name.terms]
    low, high = index_bounds(name, sizes)
    # A window that starts before its axis is padded, most often so as to keep the axis's length.
    return high + 1 if low >= 0 else max(spans, default=1)


def _split_at_keys(text: str) -> tuple[str, Iterator[tuple[str, str]]]:
    """The text before the first label, and each label with the text up to the next."""
    text = re.sub(r"\s+", lambda space: "\n" if "\n" in space[0] else " ", text.strip())
    if text.startswith("{") and text.endswith("}"):
        text = text[1:-1]
    before, *parts = _KEY.split(text)
    labels = (key[1:-1].strip() if key[0] in "['\"" else key for key in parts[::2])
    return before, zip(labels, parts[1::2])


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    before, pairs = _split_at_keys(text)
    if stray := before.strip(_SEPARATORS):
        raise ArgumentError(f"{shown(stray)} is not a label and a value, such as i=9")
    return ((label, value.strip(_SEPARATORS)) for label, value in pairs)


def _size(label: str, text: str) -> int:
    digits = text.replace(",", "") if _THOUSANDS.fullmatch(text) else text
    if not _LENGTH.fullmatch(digits):
        given = f"is given {shown(text)}, which is not a length" if text else "is given no length"
        raise ShapeError(f"label {label!r} {given}; write one whole number, such as 1000")
    return int(digits)


def _once_each(pairs: Iterable[tuple[_Key, _Value]]) -> dict[_Key, _Value]:
    values: dict[_Key, _Value] = {}
    for label, value in pairs:
        if values.setdefault(label, value) != value:
            raise OptionError(f"label '{label}' is given both '{values[label]}' and '{value}'")
    return values


def _shapes(text: str) -> list[Shape]:
    """The innermost brackets hold a shape, and any others a list of shapes."""
    text = text.replace("torch.Size", "")
    shapes: list[Shape] = []
    opened: list[str] = []
    parts, previous = _BRACKET.split(text), ""
    for between, bracket in zip(parts[::2], [*parts[1::2], ""]):
        if bracket in _CLOSING:
            opened.append(bracket)
        elif (_CLOSING[opened.pop()] if opened else "") != bracket:
            raise _not_a_shape(text.strip(), "its brackets do not match")
        if _CLOSING.get(previous) == bracket and not (_TIMES.search(between) or ";" in between):
            shapes.append(_shape(between, f"{previous}{between}{bracket}"))
        else:
            shapes += _bare_shapes(between)
        previous = bracket
    return shapes


def _bare_shapes(text: str) -> Iterator[Shape]:
    """Semicolons and lines part shapes. So do spaces, except in `9 8; 8 7`. Commas part shapes in
    `9x8,8x7`, and lengths in `9,8`."""
    tight = re.sub(r" ?, ?", ",", _TIMES.sub("x", text))
    parts = [part.strip(" ,") for part in re.split(r"[;\n]", tight)]
    for part in filter(None, parts):
        is_one_shape = len(parts) > 1 and "," not in part and "x" not in part
        for word in [part] if is_one_shape else part.split():
            for shape in filter(None, word.split(",")) if "x" in word else [word]:
                yield _shape(shape, word if shape.startswith("0") else shape)


def _shape(text: str, quoted: str) -> Shape:
    if not text.strip():
        return ()
    lengths = re.split(r"\s?[x,]\s?|\s", text.strip().removesuffix(",").strip())
    if all(map(_LENGTH.fullmatch, lengths)):
        return tuple(map(int, lengths))
    if re.search(r"[0-9][, ]0[0-9]{2}", quoted):
        raise _not_a_shape(quoted, "a comma or a space parts lengths, so write 1000 for 1,000")
    raise _not_a_shape(quoted)


def _not_a_shape(text: str, cause: str = "") -> ShapeError:
    advice = "write one as 9x8, 9,8 or '(9, 8)', and a scalar's as '()'"
    return ShapeError(f"{shown(text)} is not a shape; {cause or advice}")
