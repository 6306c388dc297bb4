"""What compiled code calls for Python's operations on lists and dicts. It is in the subset itself.

A dict is three lists: its keys, its values, and a hash index that only a long one has. While its
keys are all small, as labels are, one more word holds their positions, so a lookup has no loop.
"""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key")
SMALL_KEYS, NOT_SMALL = 15, -1
_MOST_SCANNED = 12  # Up to here, a scan or an insertion sort beats anything cleverer.


def gcd(a: int, b: int) -> int:
    while b:
        a, b = b, a % b
    return abs(a)


def find(items: Sequence[Item], wanted: Item) -> int:
    """The first position of an item, or -1."""
    for position, item in enumerate(items):
        if item == wanted:
            return position
    return -1


def are_equal(first: Sequence[Item], second: Sequence[Item]) -> bool:
    return len(first) == len(second) and all(a == b for a, b in zip(first, second))


def insert(items: list[Item], index: int, item: Item) -> None:
    start = _clamped(index, len(items))
    items.append(item)
    for position in range(len(items) - 1, start, -1):
        items[position] = items[position - 1]
    items[start] = item


def pop_at(items: list[Item], index: int) -> Item:
    item = items[index]
    for position in range(_clamped(index, len(items)) + 1, len(items)):
        items[position - 1] = items[position]
    items.pop()
    return item


def between(items: Sequence[Item], start: int, stop: int) -> list[Item]:
    return [items[at] for at in range(_clamped(start, len(items)), _clamped(stop, len(items)))]


def _clamped(index: int, length: int) -> int:
    return max(index + length, 0) if index < 0 else min(index, length)


def sort(items: list[Item], keys: list[Key]) -> None:
    """Put both lists in the order of the keys. Equals keep their order."""
    if len(items) > _MOST_SCANNED:
        _merge_sort(items, keys, 0, len(items), items[:], keys[:])
    else:
        _insertion_sort(items, keys, 0, len(items))


def _insertion_sort(items: list[Item], keys: list[Key], start: int, stop: int) -> None:
    for unsorted in range(start + 1, stop):
        item, key, position = items[unsorted], keys[unsorted], unsorted
        while position > start and key < keys[position - 1]:  # type: ignore[operator]
            items[position], keys[position] = items[position - 1], keys[position - 1]
            position -= 1
        items[position], keys[position] = item, key


def _merge_sort(
    items: list[Item],
    keys: list[Key],
    start: int,
    stop: int,
    spare_items: list[Item],
    spare_keys: list[Key],
) -> None:
    """The spare lists start as copies. Each half is sorted there, and the two are merged back."""
    if stop - start <= _MOST_SCANNED:
        _insertion_sort(items, keys, start, stop)
        return
    middle = (start + stop) // 2
    _merge_sort(spare_items, spare_keys, start, middle, items, keys)
    _merge_sort(spare_items, spare_keys, middle, stop, items, keys)
    a, b = start, middle
    for position in range(start, stop):
        if a == middle or (b < stop and spare_keys[b] < spare_keys[a]):  # type: ignore[operator]
            items[position], keys[position], b = spare_items[b], spare_keys[b], b + 1
        else:
            items[position], keys[position], a = spare_items[a], spare_keys[a], a + 1


def heap_push(heap: list[Item], item: Item) -> None:
    heap.append(item)
    _rise(heap, len(heap) - 1, item)


def heap_pop(heap: list[Item]) -> Item:
    """The gap sinks to a leaf and the last item rises from there, which leaves `heapq`'s layout."""
    least, last, gap = heap[0], heap.pop(), 0
    while 2 * gap + 1 < len(heap):
        child = 2 * gap + 1
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:  # type: ignore[operator]
            child += 1
        heap[gap], gap = heap[child], child
    if heap:
        _rise(heap, gap, last)
    return least


def _rise(heap: list[Item], gap: int, item: Item) -> None:
    while gap and item < heap[(gap - 1) // 2]:  # type: ignore[operator]
        heap[gap], gap = heap[(gap - 1) // 2], (gap - 1) // 2
    heap[gap] = item


def with_small_key(positions: int, key: int, position: int) -> int:
    """The word that has four bits for each small key: 1 more than its position, or 0."""
    if positions == NOT_SMALL or not 0 <= key < SMALL_KEYS:
        return NOT_SMALL
    return positions | position + 1 << 4 * key


def find_key(keys: list[int], index: list[int], key: int) -> int:
    """The position of a key, or -1."""
    return index[_bucket(keys, index, key)] if index else find(keys, key)


def add_key(keys: list[int], index: list[int], key: int) -> None:
    keys.append(key)
    if len(keys) > _MOST_SCANNED:
        _index_last(keys, index)


def _index_last(keys: list[int], index: list[int]) -> None:
    start = len(keys) - 1
    if 2 * len(keys) > len(index):
        index.clear()
        index.extend([-1] * (4 * len(keys) + 1))
        start = 0
    for position in range(start, len(keys)):
        index[_bucket(keys, index, keys[position])] = position


def _bucket(keys: list[int], index: list[int], key: int) -> int:
    bucket = key % len(index)
    while index[bucket] >= 0 and keys[index[bucket]] != key:
        bucket = (bucket + 1) % len(index)
    return bucket
