"""A program with its kernels loaded, and how a call starts them."""

from collections.abc import Hashable, Iterable, Sequence
from threading import get_ident
from typing import Any

from einfold.executor.cuda.device import Device
from einfold.executor.cuda.graphs import MOST_HELD_BYTES, Replay, Replays, replay_bytes
from einfold.executor.cuda.launches import Enqueue, bind_address_writer
from einfold.planner.cuda.program import Program

_PER_THREAD_STREAM = 2  # One handle for a different stream in each thread.


class LoadedProgram:
    """Any number of threads and streams may share it. No two streams share a workspace."""

    def __init__(self, program: Program, launches: Sequence[Enqueue], device: Device) -> None:
        self._program, self._launches, self._device = program, launches, device
        self._replays = Replays()
        self._has_run = False
        is_alone = len(launches) == 1 and not replay_bytes(program)
        self._only_launch = launches[0] if is_alone else None
        if program.graphed:
            self._write_table = bind_address_writer(program.slots, device)

    def start(self, stream: Any, addresses: list[int], arrays: Iterable[object]) -> None:
        """Queue a call. `addresses` are the operands' and the result's, and `arrays` are those
        among them that the caller may not know of, such as constants."""
        program, handle = self._program, stream.ptr
        if handle and stream.is_capturing():  # The caller's own graph takes the launches.
            capture = self._device.captures.of(handle)
            capture.keep((self, *arrays))
            workspace = capture.workspace(handle, replay_bytes(program), self._device.allocate)
        elif self._only_launch:
            addresses.append(0)
            self._only_launch(handle, addresses)
            return
        elif program.graphed and self._has_run:
            self._replay(handle, addresses)
            return
        else:
            # The allocator hands this memory out again only to later work on the same stream.
            workspace = self._device.allocate(replay_bytes(program))
        if program.graphed:
            self._has_run = True
            self._new_replay(workspace.ptr).run(handle, addresses)
            return
        addresses.append(workspace.ptr)
        for launch in self._launches:
            launch(handle, addresses)

    def _replay(self, stream: int, addresses: list[int]) -> None:
        key: Hashable = (stream, get_ident() if stream == _PER_THREAD_STREAM else 0)
        if (replay := self._replays.get(key)) is None:
            nbytes = replay_bytes(self._program)
            held = workspace = self._device.allocate(nbytes)
            if nbytes > MOST_HELD_BYTES:
                # An allocator tends to give the same block again, so the graph is that block's.
                key, held = (key, workspace.ptr), None
            if (replay := self._replays.get(key)) is None:
                replay = self._new_replay(workspace.ptr, held)
                self._device.replays.keep(self._replays, key, replay)
        replay.run(stream, addresses)

    def _new_replay(self, workspace: int, held: Any = None) -> Replay:
        context = self._device.context
        return Replay(self._program, self._launches, self._write_table, context, workspace, held)
