"""Parse: text or interleaved label lists become terms and an output. No shapes yet."""

import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, compress
from numbers import Integral
from sys import getsizeof
from typing import Any, NamedTuple

from einfold.errors import ArgumentError, EquationError
from einfold.planner.brackets import Affine, BracketError, read_bracket

Term = tuple[Hashable, ...]
"""One name or `Affine` index per axis, with `...` standing for any number of axes."""

_TOKEN = re.compile(
    r"(?P<letter>[A-Za-z0-9]|[^\x00-\x7f])"
    r"|(?P<comma>,)"
    r"|(?P<arrow>-\s*>)"
    r"|(?P<ellipsis>\.\s*\.\s*\.)"
    r"|(?P<bracket>\[[^][]*\])"
    r"|(?P<stray>\S)",
    re.ASCII,
)
_STRAY = {
    ".": "a '.' that is not part of '...'",
    "-": "a '-' that is not part of '->'",
    ">": "a '>' that is not part of '->'",
    "[": "a '[' that is never closed",
    "]": "a ']' that was never opened",
}
_TERM_BYTES = 64
_EXCERPT = 40  # Characters shown on each side of a mistake.


class Equation(NamedTuple):
    """An equation whose output is explicit."""

    terms: tuple[Term, ...]
    output: Term

    @property
    def nbytes(self) -> int:
        """About how much memory it holds, or its text does. A name can be any length."""
        names = chain(self.output, *self.terms)
        return _TERM_BYTES * len(self.terms) + 2 * sum(map(getsizeof, names))

    def __str__(self) -> str:
        return f"{','.join(map(spell, self.terms))}->{spell(self.output)}"


def spell(names: Iterable[Hashable]) -> str:
    """Names as an equation writes them: long ones and windows in brackets."""
    return "".join(map(_spelling, names))


def _spelling(name: Hashable) -> str:
    text = "..." if name is ... else str(name)
    is_bare = (len(text) == 1 or text == "...") and not isinstance(name, Affine)
    return text if is_bare else f"[{text}]"


def point_at(equation: Equation, name: Hashable, cause: str) -> str:
    """A message that shows the last axis that has this name."""
    text, column, found = str(equation), 0, 0
    for term, gap in (*((term, 1) for term in equation.terms), ((), 1), (equation.output, 0)):
        for each in term:
            found = column if each == name else found
            column += len(_spelling(each))
        column += gap
    return f"{cause}:{_excerpt(text, found)}"


def parse(text: str) -> Equation:
    """Read the string form, such as `"ij,jk->ik"`."""
    given, arrow, wanted = text.partition("->")
    if not (given.replace(",", "") + wanted).isalnum():
        return _parse_tokens(text)
    inputs = tuple(map(tuple, given.split(",")))  # Each character is a label.
    return Equation(inputs, tuple(wanted) if arrow else _implicit_output(inputs))


def _parse_tokens(text: str) -> Equation:
    terms: list[list[Hashable]] = [[]]
    is_explicit, last_window = False, None
    for token in _TOKEN.finditer(text):
        kind, spelling, column = token.lastgroup, token.group(), token.start()
        if kind == "stray":
            raise _mistake(text, column, _STRAY.get(spelling, f"{spelling!r} is not a label"))
        if kind in ("comma", "arrow"):
            if is_explicit:
                raise _mistake(text, column, f"{spelling!r} is not allowed in the output")
            is_explicit = kind == "arrow"
            terms.append([])
        elif kind == "ellipsis":
            if ... in terms[-1]:
                raise _mistake(text, column, "a second '...' in one term")
            terms[-1].append(...)
        elif kind == "letter":
            terms[-1].append(spelling)
        else:
            try:
                terms[-1].append(read_bracket(spelling[1:-1]))
            except BracketError as error:
                raise _mistake(text, column + 1 + error.column, error.cause) from None
            last_window = column if isinstance(terms[-1][-1], Affine) else last_window
    if last_window is not None and not is_explicit:
        raise _mistake(text, last_window, "an equation with a window needs '->' and an output")
    output = tuple(terms.pop()) if is_explicit else None
    inputs = tuple(map(tuple, terms))
    return Equation(inputs, _implicit_output(inputs) if output is None else output)


def parse_interleaved(inputs: Sequence[Any], output: Sequence[Any]) -> Equation:
    """Read a list of labels for each operand, and one or none for the output."""
    if not inputs:
        raise EquationError("einsum needs an equation and at least one operand")
    terms = tuple(_read_labels(labels, f"operand {at}") for at, labels in enumerate(inputs))
    return Equation(
        terms, _read_labels(output[0], "the output") if output else _implicit_output(terms)
    )


def _read_labels(labels: Any, owner: str) -> Term:
    try:
        term = tuple(labels)
        if not set(map(type, term)) <= {int, str}:
            term = tuple(int(name) if isinstance(name, Integral) else name for name in term)
        hash(term)
    except TypeError:
        raise ArgumentError(
            f"the labels of {owner} must be a sequence of hashable values, not "
            f"{type(labels).__name__}; or else the first argument must be an equation string"
        ) from None
    if term.count(...) > 1:
        raise EquationError(f"a second '...' in the labels of {owner}")
    return term


def _implicit_output(terms: tuple[Term, ...]) -> Term:
    """The ellipsis, then the names that appear once, sorted."""
    is_alone: dict[Hashable, bool] = {}
    for name in chain(*terms):
        is_alone[name] = name not in is_alone
    ellipsis = (...,) if is_alone.pop(..., None) is not None else ()
    once: list[Any] = list(compress(is_alone, is_alone.values()))
    if not any(all(isinstance(name, kind) for name in once) for kind in (str, int)):
        raise EquationError(
            "labels that are not all strings or all integers have no order: give the output"
        )
    return (*ellipsis, *sorted(once))


def _mistake(text: str, column: int, cause: str) -> EquationError:
    return EquationError(f"{cause}, at column {column + 1}:{_excerpt(text, column)}")


def _excerpt(text: str, column: int) -> str:
    start = max(0, column - _EXCERPT)
    excerpt = "".join(c if c.isprintable() else " " for c in text[start : column + _EXCERPT])
    return f"\n  {excerpt}\n  {' ' * (column - start)}^"
