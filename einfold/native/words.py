"""64-bit words as `bytes`. In compiled code both functions cost nothing, and share the memory."""

from array import array

WORD = 8


def to_bytes(words: list[int]) -> bytes:
    return array("q", words).tobytes()


def from_bytes(data: bytes) -> list[int]:
    return memoryview(data).cast("q").tolist()
