"""Functions that use every part of the subset. Each takes two integers and a list of them."""

from collections.abc import Sequence
from heapq import heappop, heappush
from math import exp, exp2, inf, log2, prod, sqrt
from typing import NamedTuple, TypeVar

from einfold.native.gil import release_gil
from einfold.native.words import from_bytes, to_bytes

Item = TypeVar("Item")
Numbers = tuple[int, ...]
NAMES = ("none", "one", "two")
WEIGHTS = {"none": 0.5, "one": 1, "two": 2.25}
SQUARES = {n: (n, n * n) for n in range(-20, 40)}


class Point(NamedTuple):
    x: int
    y: float = 0.5
    rest: "Point | None" = None

    @property
    def depth(self) -> int:
        return 1 if self.rest is None else 1 + self.rest.depth

    def moved(self, by: int = 1) -> "Point":
        return self._replace(x=self.x + by)


class Pair(NamedTuple):
    x: int
    y: float


class Link(NamedTuple):
    x: int
    pair: Pair | None


class Tally:
    def __init__(self, start: int) -> None:
        self.total = start
        self.seen: dict[int, list[int]] = {}

    def add(self, number: int) -> None:
        self.total += number
        if number % 31 not in self.seen:
            self.seen[number % 31] = []
        self.seen[number % 31].append(number)


def last_or(items: Sequence[Item], default: Item) -> Item:
    return items[-1] if items else default


def integers(a: int, b: int, items: Numbers) -> Numbers:
    bits = a & b, a | b, a ^ b, ~a, a.bit_length(), b.bit_count(), a << len(items), a >> 3
    return (a + b, a - b, a * b, -a, abs(b), a // b, a % b, a < b <= 7, a or b, a and b, *bits)


def floats(a: int, b: int, items: Numbers) -> tuple[float, ...]:
    x, y = a % 1000 / 7, b % 1000 - 500.5
    rounded = float(int(y)), max(x, 3), min(y, x, inf), abs(-y)
    return (x * y + x, x / y, log2(x), exp(-x), exp2(y), sqrt(x), x**0.3, prod([x, y]), *rounded)


def indexing(a: int, b: int, items: Numbers) -> tuple[int, Numbers, Numbers, int]:
    start, stop = a % 19 - 9, b % 19 - 9
    return items[start], items[start:stop], items[:stop] + items[start:], (a, b, 5)[a % 7 - 3]


def lists(a: int, b: int, items: Numbers) -> Numbers:
    made = list(items) + [a, b] * (a % 3) + [0] * 3
    made.insert(b % 9 - 4, 77)
    made.extend(made)
    made[a % 4] += made.pop() + made.pop(b % 5 - 2)
    made[0], made[-1] = made[-1], made[0]
    for number in made:
        if len(made) > 200 or number == 13:
            break
        if number % 4:
            continue
        made.append(number + 2)
    return (*made, made.index(77), a in items, b not in (1, 2), last_or(items, -1))


def loops(a: int, b: int, items: Numbers) -> tuple[tuple[int, int], ...]:
    found = [(i, n) for i, n in enumerate(reversed(items), 3) if n % 2 if i % 3]
    found = found + [(x, y) for x in range(a % 5, b % 9, a % 5 - 2) for y in items[:2]]
    found.extend([(x, y) for x, y in zip(items, range(b % 6))])
    while len(found) < 4:
        found.append((any(n > a for n in items), all(n for n in items)))
    return tuple(found)


def ordering(a: int, b: int, items: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    by_key = sorted(items, key=lambda n: (n % 3 != 0, -abs(n) // 8 / 2))
    best = min(items), max(items, key=abs), min(items, key=lambda n: n % 4), sum(items)
    pairs = sorted([(n % 2, n) for n in items])
    alike = items == tuple(by_key), (a, b) < (b, a), (a % 2, 1) >= (b % 2, 1), prod(items[:3])
    return tuple(by_key), tuple([n for _, n in pairs]), (*best, *alike)


def heaps(a: int, b: int, items: Numbers) -> tuple[Numbers, Numbers]:
    release_gil()
    heap: list[tuple[float, int]] = []
    for number in items:
        heappush(heap, (number % 5 / 2, number))
    release_gil()
    least = [heappop(heap)[1] for _ in range(a % 7)]
    return tuple(least), tuple([number for _, number in heap])


def mappings(a: int, b: int, items: Numbers) -> tuple[Numbers, Numbers, int, float]:
    places = {n: at for at, n in enumerate(items)}
    places[a] = places.get(b, -5) + len(places)
    name = NAMES[a % 3]
    weight = WEIGHTS[name] * (name != "one") + {1: 2.0, 2: 3}.get(b % 4, 0)
    small = {n % 17: n for n in items[: b % 20]}
    places[b] = small.get(a, 99) + sum(small[key] for key in small)
    keyed = tuple([key + value for key, value in places.items()])
    return keyed, tuple(places.values()), SQUARES[b][1], weight


def objects(a: int, b: int, items: Numbers) -> tuple[int, float, Numbers, bool]:
    point, tally = Point(a), Tally(b)
    for number in items:
        point = Point(number, rest=point.moved(by=number), y=number)
        tally.add(number)
    x, y, _ = last_or([point.moved()], point)
    if x == 20:
        raise ValueError(f"{x} is refused")
    assert b != 11
    sizes = [len(tally.seen[key]) for key in tally.seen]
    return point.depth + tally.total, y, tuple(from_bytes(to_bytes(sizes))), not point.rest


def optional_fields(a: int, b: int, items: Numbers) -> bool:
    first = Link(a % 2, Pair(a % 3, 0.5) if a > 0 else None)
    return first == Link(b % 2, Pair(b % 3, 0.5) if b > 0 else None)


def passing(
    point: Pair | None, table: dict[int, tuple[int, float]], data: bytes
) -> tuple[float, bytes] | None:
    if point is None:
        return None
    return point.y + table[point.x][1], to_bytes([2 * word for word in from_bytes(data)])


SAMPLES = (
    integers,
    floats,
    indexing,
    lists,
    loops,
    ordering,
    heaps,
    mappings,
    objects,
    optional_fields,
)
