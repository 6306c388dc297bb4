"""Partial results added up in a cascade of running sums."""

from collections.abc import Callable, Sequence

from einfold.executor.backend import Array


class Cascade:
    """Write a term to `target`, call `take`, and so on. `total` then starts a new sum."""

    def __init__(
        self, buffers: Sequence[Array], add: Callable[..., Array], terms_per_sum: int
    ) -> None:
        """`buffers` are flat and alike. One is enough if every sum has a single term."""
        self.spare, self._sums = buffers[0], list(buffers[1:] or buffers)
        self.counts = [0] * len(self._sums)
        self._add, self._terms_per_sum = add, terms_per_sum
        self.target = self._sums[0]

    def take(self) -> None:
        sums, counts = self._sums, self.counts
        if counts[0]:
            self._add(sums[0], self.spare, out=sums[0])
        counts[0] += 1
        level = 0
        while counts[level] == self._terms_per_sum and level + 1 < len(sums):
            self._carry(level)
            level += 1
        self.target = self.spare if counts[0] else sums[0]

    def total(self) -> Array:
        """It lasts until the next term is written."""
        for level in range(len(self._sums) - 1):
            if self.counts[level]:
                self._carry(level)
        self.counts[-1], self.target = 0, self._sums[0]
        return self._sums[-1]

    def sums(self) -> list[Array]:
        """The running sums that hold any terms."""
        return [each for each, count in zip(self._sums, self.counts) if count]

    def resume(self, counts: Sequence[int]) -> list[Array]:
        """Go on from another cascade's `counts`. Returns where its `sums` must be copied to."""
        self.counts = list(counts)
        self.target = self.spare if counts[0] else self._sums[0]
        return self.sums()

    def _carry(self, level: int) -> None:
        sums, counts, above = self._sums, self.counts, level + 1
        if counts[above]:
            self._add(sums[above], sums[level], out=sums[above])
        else:
            sums[above], sums[level] = sums[level], sums[above]
        counts[above] += 1
        counts[level] = 0
