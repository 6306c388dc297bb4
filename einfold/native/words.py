"""64-bit words as `bytes`. In compiled code both functions cost nothing, and share the memory."""

from array import array

WORD = 8


def to_bytes(words: list[int]) -> bytes:
    return array("q", words).tobytes()


def from_bytes(data: bytes) -> list[int]:
    return memoryview(data).cast("q").tolist()


class WordReader:
    def __init__(self, words: list[int]) -> None:
        self._words, self._position = words, 0

    def word(self) -> int:
        self._position += 1
        return self._words[self._position - 1]

    def has_more(self) -> bool:
        return self._position < len(self._words)

    def take(self, count: int) -> tuple[int, ...]:
        self._position += count
        return tuple(self._words[self._position - count : self._position])
