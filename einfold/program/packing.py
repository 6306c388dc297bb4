"""Weights in 8 or 4 bits, with a scale and an offset for each group along the last axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Shape
from einfold.planner.dtypes import DType, working_dtype
from einfold.program.primitives.dequantize import Dequantize
from einfold.program.primitives.shapes import reshape
from einfold.program.promotion import astype
from einfold.program.tracer import Tracer, as_tracer


class Packing(NamedTuple):
    """How a row is stored. It is padded to whole groups."""

    bits: int
    group_size: int
    length: int
    dtype: DType

    @property
    def groups(self) -> int:
        return divide_up(self.length, self.group_size)

    @property
    def axes(self) -> tuple[Shape, Shape]:
        """A row's shape as four axes, of which the second says which part of a byte an element is
        in, and its scales' shape. A byte holds two elements that are half a row apart, or else half
        a group, so that neighbours are read alike."""
        groups, size, parts = self.groups, self.group_size, 8 // self.bits
        if groups % parts:
            return (groups, parts, 1, size // parts), (groups, 1, 1, 1)
        return (1, parts, groups // parts, size), (1, parts, groups // parts, 1)

    def packed(self, xp: Any, weights: Any) -> tuple[Any, Any, Any]:
        """The codes, the scales and the offsets. Each element goes to the nearest level."""
        *outer, _ = weights.shape
        padding = [(0, 0)] * len(outer) + [(0, self.groups * self.group_size - self.length)]
        padded = xp.pad(weights, padding, "edge") if padding[-1][1] else weights
        groups = padded.astype(working_dtype(self.dtype), "C").reshape(
            *outer, self.groups, self.group_size
        )
        top, offsets = 2**self.bits - 1, groups.min(-1, keepdims=True)
        scales = groups.max(-1, keepdims=True) / top - offsets / top
        groups -= offsets
        groups /= xp.where(scales > 0, scales, 1)
        levels = xp.rint(groups, out=groups).clip(0, top, out=groups).astype(np.uint8)
        parts = levels.reshape(*outer, *self.axes[0])
        codes = parts[..., 0, :, :] | parts[..., 1, :, :] << 4 if self.bits == 4 else parts
        count = self.groups * self.group_size * self.bits // 8
        return codes.reshape(*outer, count), scales[..., 0], offsets[..., 0]

    def unpacked(self, arrays: Sequence[Any]) -> Tracer:
        codes, scales, offsets = map(as_tracer, arrays)
        outer, (row, of_scales) = codes.shape[:-1], self.axes
        weights = Dequantize(self.bits)(
            reshape(codes, (*outer, row[0], 1, *row[2:])),
            np.arange(row[1]).reshape(-1, 1, 1) > 0,
            *(reshape(x, (*outer, *of_scales)) for x in (scales, offsets)),
        )
        padded = reshape(weights, (*outer, self.groups * self.group_size))
        return astype(padded[..., : self.length], self.dtype)
