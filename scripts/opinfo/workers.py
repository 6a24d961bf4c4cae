"""Running tasks in forked processes, so that a driver's crash or hang costs one task."""

import math
import multiprocessing
import multiprocessing.connection
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_SECONDS_A_TASK = 300


class _Worker:
    def __init__(self, tasks: Sequence[Callable[[], Any]]) -> None:
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(tasks, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def _serve(tasks: Sequence[Callable[[], Any]], connection: multiprocessing.connection.Connection) -> None:
    while True:
        task = tasks[connection.recv()]
        signal.alarm(_SECONDS_A_TASK)
        result = task()
        signal.alarm(0)
        connection.send(result)


def outcomes(
    tasks: Sequence[Callable[[], tuple[str, str]]], count: int, deadline: float = math.inf
) -> Iterator[tuple[int, tuple[str, str]]]:
    """Each task's position, with its verdict and reason. After a crash a new process goes on, with a new device.

    At the `deadline`, by the monotonic clock, the tasks that remain are dropped.
    """
    waiting = list(reversed(range(len(tasks))))
    idle: list[_Worker] = []
    busy: dict[Any, tuple[_Worker, int]] = {}
    while (waiting or busy) and time.monotonic() < deadline:
        while waiting and len(busy) < count:
            worker = idle.pop() if idle else _Worker(tasks)
            worker.connection.send(waiting[-1])
            busy[worker.connection] = worker, waiting.pop()
        for connection in multiprocessing.connection.wait(busy, timeout=1):
            worker, position = busy.pop(connection)
            try:
                outcome = connection.recv()
            except EOFError:
                worker.process.join()
                outcome = "crash", f"the process ended with status {worker.process.exitcode}"
            if outcome[0] == "crash" or not waiting:
                worker.stop()
            else:
                idle.append(worker)
            yield position, outcome
    for worker in (*idle, *(worker for worker, _ in busy.values())):
        worker.stop()
