"""An einsum whose sum picks one term, rewritten to find that term and then gather it.

Its derivative is that of the gathers. Each step picks once, for both of its operands, so the
gradient of a whole tree marks one assignment even where several are best.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import isqrt, prod
from typing import TYPE_CHECKING

import numpy as np

from einfold.planner.bind import Labels
from einfold.planner.semiring import SEMIRINGS
from einfold.program.primitives.elementwise import StopGradient, where
from einfold.program.primitives.indexing import positions, take_along_axis
from einfold.program.primitives.reductions import Argmax
from einfold.program.primitives.shapes import broadcast_to, pad
from einfold.program.promotion import astype
from einfold.program.subscripts import Subscripts, Term, has_window, labels_of
from einfold.program.tracer import Tracer

if TYPE_CHECKING:
    from einfold.program.primitives.einsum import Einsum

_FEW_TERMS = 8  # Up to here, two searches through blocks would look at about as many.
_fixed = StopGradient()


def by_selection(einsum: "Einsum", *operands: Tracer) -> Tracer:
    """For one operand or two."""
    terms, output, sizes = einsum.subscripts
    if 0 in sizes:
        return einsum(*map(_fixed, operands))
    step, wanted = _Step(einsum), labels_of(output)
    labels = list(map(labels_of, terms))
    kept = [
        tuple(n for n in own if n in wanted or sum(n in each for each in labels) > 1)
        for own in labels
    ]
    reduced = list(map(step.best_of_one, operands, terms, kept))
    if len(operands) == 1:
        return step.written(reduced[0], kept[0])
    return step.written(*step.best_of_two(reduced[0], reduced[1], *kept))


class _Step:
    def __init__(self, einsum: "Einsum") -> None:
        self._einsum, self._semiring = einsum, SEMIRINGS[einsum.semiring]
        self._linear = replace(einsum, semiring="sum-product")
        self._shape_of = einsum.subscripts.shape_of

    def best_of_one(self, x: Tracer, term: Term, kept: Labels) -> Tracer:
        """Read the windows and diagonals, and pick along the labels that are not kept."""
        labels = labels_of(term)
        plain = self._moved(x, term, labels)
        if has_window(term):
            is_inside = self._moved(broadcast_to(astype(1, x.dtype), x.shape), term, labels)
            plain = where(is_inside, plain, self._semiring.zero)
        rows = self._grouped(plain, labels, kept, tuple(n for n in labels if n not in kept))
        best = rows if rows.shape[1] == 1 else take_along_axis(rows, self._where_best(rows))
        return best.reshape(self._shape_of(kept))

    def best_of_two(
        self, x: Tracer, y: Tracer, left: Labels, right: Labels
    ) -> tuple[Tracer, Labels]:
        wanted = labels_of(self._einsum.subscripts.output)
        batch = tuple(n for n in left if n in right and n in wanted)
        summed = tuple(n for n in left if n in right and n not in wanted)
        rows, columns = (
            tuple(n for n in left if n not in right),
            tuple(n for n in right if n not in left),
        )
        x = self._grouped(x, left, batch, rows, (), summed)
        y = self._grouped(y, right, batch, (), columns, summed)
        if x.shape[-1] > 1:
            best = self._search(_fixed(x), _fixed(y))
            x, y = take_along_axis(x, best), take_along_axis(y, best)
        labels = batch + rows + columns
        return self._times(x, y).reshape(self._shape_of(labels)), labels

    def written(self, x: Tracer, labels: Labels) -> Tracer:
        """Where several elements land on one place of the output, the last of the best counts."""
        output = self._einsum.subscripts.output
        wanted = labels_of(output)
        if wanted == output:
            return self._moved(x, labels, output)
        x = self._moved(x, labels, wanted)
        best = self._einsum.over([wanted], output, [_fixed(x)])
        turns = astype(positions(x.shape) + 1, np.float64)
        rivals = where(self._moved(best, output, wanted) == x, turns, 0)
        winners = replace(self._einsum, semiring="max-times").over([wanted], output, [rivals])
        chosen = where(self._moved(winners, output, wanted) == turns, x, 0)
        return where(winners, self._moved(chosen, wanted, output), best)

    def _search(self, x: Tracer, y: Tracer) -> Tracer:
        """Where the best term is. To list all n terms would take n times the result's memory, so
        the engine finds the best of each of √n blocks, and only the best block is listed."""
        count = x.shape[-1]
        if count <= _FEW_TERMS or 1 in (x.shape[1], y.shape[2]):
            return self._where_best(self._times(x, y))
        width = isqrt(count)
        padding = [(0, 0)] * 3 + [(0, -count % width)]
        x, y = (
            pad(z, padding, constant_values=self._semiring.zero).reshape(*z.shape[:3], -1, width)
            for z in (x, y)
        )
        sizes = (*x.shape[:2], *y.shape[2:])
        blocks = self._einsum.rewritten(
            Subscripts(((0, 1, 3, 4), (0, 2, 3, 4)), (0, 1, 2, 3), sizes)
        )
        block = self._where_best(blocks(x[:, :, 0], y[:, 0]))
        x, y = (take_along_axis(z, block[..., None], 3)[..., 0, :] for z in (x, y))
        return block * width + self._where_best(self._times(x, y))

    def _where_best(self, x: Tracer) -> Tracer:
        return Argmax(x.ndim - 1)(x if self._semiring.add == "maximum" else -x)

    def _times(self, x: Tracer, y: Tracer) -> Tracer:
        return x + y if self._semiring.multiply == "add" else x * y

    def _moved(self, x: Tracer, source: Term, target: Term) -> Tracer:
        return self._linear.over([source], target, [x])

    def _grouped(self, x: Tracer, labels: Labels, *groups: Sequence[int]) -> Tracer:
        """With one axis for each group of labels."""
        ordered = self._moved(x, labels, tuple(label for group in groups for label in group))
        return ordered.reshape([prod(self._shape_of(group)) for group in groups])
