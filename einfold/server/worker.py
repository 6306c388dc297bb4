"""A child process that runs one function at a time for the server, and dies with it."""

import os
import pickle
import socket
import sys
import threading
import traceback
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from einfold.errors import EinfoldError, OutOfMemoryError

LENGTH_BYTES = 8


def frame(message: Any) -> tuple[bytes, bytes]:
    """A message's length, and the message. Only the server and its own children read these."""
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(LENGTH_BYTES), data


def serve(channel: socket.socket) -> None:
    tasks: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(channel, tasks), daemon=True).start()

    def send(message: tuple[str, Any]) -> None:
        for part in frame(message):
            channel.sendall(part)

    def report(news: Any) -> None:
        send(("progress", news))

    def answer(task: bytes) -> tuple[str, Any]:
        try:
            function, arguments, reports = pickle.loads(task)
            return "value", function(*arguments, *[report] * reports)
        except EinfoldError as error:
            return "error", error
        except MemoryError as error:
            return "error", OutOfMemoryError(f"out of memory: {error}")
        except Exception:
            return "error", RuntimeError(f"in a worker process:\n{traceback.format_exc()}")

    send(("value", "ready"))
    while True:
        send(answer(tasks.get()))


def _listen(channel: socket.socket, tasks: SimpleQueue[bytes]) -> None:
    """Queue tasks until the channel closes, as it does with the server, and then exit at once."""
    try:
        with channel.makefile("rb") as stream:
            while length := stream.read(LENGTH_BYTES):
                tasks.put(stream.read(int.from_bytes(length)))
    finally:
        os._exit(0)


if __name__ == "__main__":
    with suppress(ConnectionError):  # The server has gone.
        serve(socket.socket(fileno=int(sys.argv[1])))
