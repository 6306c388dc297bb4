"""Random numbers that are the same in the interpreter and in machine code."""

# Lehmer's generator with Park and Miller's constants, whose products fit a word.
_MODULUS, _MULTIPLIER = 2**31 - 1, 48271


class RandomStream:
    def __init__(self, seed: int) -> None:
        self._state = seed % (_MODULUS - 1) + 1
        for _ in range(3):  # A small state gives small numbers at first.
            self.integer()

    def integer(self) -> int:
        """A number of 31 bits."""
        self._state = self._state * _MULTIPLIER % _MODULUS
        return self._state

    def uniform(self) -> float:
        """A number between 0 and 1."""
        return self.integer() * (1 / _MODULUS)
