"""Anneal many different trees briefly, then ever fewer of them for ever longer.

A short run mostly shows which basin a tree lies in, and a long one finds the basin's floor.
"""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from random import Random
from time import perf_counter

from einfold.planner.arithmetic import divide_up
from einfold.planner.order import entries
from einfold.planner.order.arena import Arena, Cooling, Entrant
from einfold.planner.order.budget import Budget
from einfold.planner.order.goal import Order
from einfold.planner.order.log_graph import log_graph_of
from einfold.planner.order.rounds import STARTS

# All tuned on lattices, circuits, random graphs and graphical models of 50 to 5,000 tensors.
_ROUND_SHARES = (0.3, 0.25, 0.35, 0.5, 1.0)  # Each of what the rounds before it have left.
_FIRST_COOLINGS = (Cooling(3, 15), Cooling(1, 15), Cooling(5, 15), Cooling(1, 15, blind=0))
_LATER_COOLINGS = (Cooling(2.5, 15), Cooling(5, 15, blind=0.3), Cooling(3, 40, 1e-4, blind=0))
_LAST_COOLINGS = (Cooling(8, 30, blind=0), Cooling(10, 60, 1e-3, blind=0))
_LEAST_SWEEPS = 1000
_LEAST_SECONDS = 4e-3
_STARTER_SECONDS_PER_TENSOR = 10e-6
_MOST_ENTRANTS = 256
_SURVIVORS = 3  # One in this many goes on to the next round.

_by_score = attrgetter("score")


class Tournament:
    """Searches of one arena, within a budget."""

    def __init__(self, arena: Arena, budget: Budget, random: Random) -> None:
        self._arena, self._budget, self._random = arena, budget, random

    def compete(self, start: Order, seconds: float) -> Order:
        """The best order found in this many nominal seconds, from `start` and from fresh trees."""
        budget = self._budget
        entrants = [self._score(start)]
        for number, share in enumerate(_ROUND_SHARES):
            seconds = min(seconds, budget.left())
            if number == 0:
                entrants += self._qualify(entrants[0], share * seconds)
            else:
                is_final = number == len(_ROUND_SHARES) - 1
                survivors = entrants[: 1 if is_final else divide_up(len(entrants), _SURVIVORS)]
                entrants = self._reheat(survivors, _LATER_COOLINGS, share * seconds)
            entrants.sort(key=_by_score)
            budget.log_cost = entrants[0].score[1]
            seconds -= share * seconds
        return self._arena.order(entrants[0])

    def polish(self, orders: Sequence[Order], seconds: float) -> Order:
        """Anneal the best of these orders without melting it."""
        entrant = min(map(self._score, orders), key=_by_score)
        seconds = min(seconds, self._budget.left())
        return self._arena.order(self._reheat([entrant], _LAST_COOLINGS, seconds)[0])

    def _score(self, order: Order) -> Entrant:
        """This also compiles the kernel, before any run is timed."""
        return self._budget.run([partial(self._arena.score, self._arena.enter(order))])[0]

    def _qualify(self, start: Entrant, seconds: float) -> list[Entrant]:
        arena, budget = self._arena, self._budget
        building = _STARTER_SECONDS_PER_TENSOR * len(arena.graph.terms)
        least = max(_LEAST_SWEEPS * arena.seconds_per_sweep, _LEAST_SECONDS)
        count = min(max(int(seconds / (building + least)), 1 + len(STARTS)), _MOST_ENTRANTS)
        each = max(seconds / count - building, seconds / count / 2)
        due, graph = budget.due(seconds), log_graph_of(arena.graph)

        def run(number: int, random: Random) -> tuple[Entrant, float] | None:
            if budget.stop[0] or (number > len(STARTS) and perf_counter() > due):
                return None
            entrant = start
            if number:
                kind = STARTS[(number - 1) % len(STARTS)]
                entrant = arena.enter(Order(entries.starting_tree(graph, kind, random)))
            began, cooling = perf_counter(), random.choice(_FIRST_COOLINGS)
            # Slices that are chosen for a poor tree would hold it in place.
            passes = (False, True) if arena.is_bounded else (True,)
            for bounded in passes:
                seed = random.getrandbits(64)
                entrant = arena.anneal(entrant, cooling, each / len(passes), seed, bounded)
            return entrant, perf_counter() - began

        jobs = [partial(run, n, Random(self._random.getrandbits(64))) for n in range(count)]
        done = list(filter(None, budget.run(jobs)))
        budget.charge(seconds, each * len(done), sum(took for _, took in done))
        return [entrant for entrant, _ in done]

    def _reheat(
        self, entrants: Sequence[Entrant], coolings: Sequence[Cooling], seconds: float
    ) -> list[Entrant]:
        """Share runs among the entrants. Each is replaced by its best run, if that is better."""
        lanes, random = self._budget.lanes, self._random
        runs = max(len(entrants) // lanes, 1) * lanes

        def run(entrant: Entrant, cooling: Cooling, seed: int) -> tuple[Entrant, float]:
            began = perf_counter()
            return self._arena.anneal(
                entrant, cooling, seconds / runs, seed
            ), perf_counter() - began

        first = random.randrange(len(coolings))
        jobs = [
            partial(
                run,
                entrants[number % len(entrants)],
                coolings[(first + number) % len(coolings)],
                random.getrandbits(64),
            )
            for number in range(runs)
        ]
        results, times = zip(*self._budget.run(jobs))
        self._budget.charge(seconds, seconds, sum(times))
        return [
            min([entrant, *results[at :: len(entrants)]], key=_by_score)
            for at, entrant in enumerate(entrants)
        ]
