"""The one thread that runs the model, for all the requests of an event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterable
from typing import NamedTuple

from devfw.language.answer import Answer
from devfw.language.engine import Engine


class Job(NamedTuple):
    """`news` is set whenever the answer may have more parts, or be over."""

    answer: Answer
    news: asyncio.Event


class Worker:
    """It is made, given work and closed in the loop's thread. An answer leaves as soon as it `is_over`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._jobs: list[Job] = []
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="devfw-serve", daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        """The answers that are being made, or wait for that."""
        return sum(not job.answer.is_over for job in self._jobs)

    def submit(self, answer: Answer) -> Job:
        with self._changed:
            self._jobs.append(job := Job(answer, asyncio.Event()))
            self._changed.notify()
        return job

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while jobs := self._next_jobs():
            try:
                self._engine.batch.step([job.answer for job in jobs])
            except Exception as error:  # The model could not even be reset. No client may be left waiting.
                for job in jobs:
                    job.answer.fail(error)
            self._loop.call_soon_threadsafe(_wake, [job for job in jobs if job.answer.ready or job.answer.is_over])

    def _next_jobs(self) -> list[Job]:
        with self._changed:
            while not self._is_closed:
                self._jobs = [job for job in self._jobs if not job.answer.is_over]
                if self._jobs:
                    return list(self._jobs)
                self._changed.wait()
        return []


def _wake(jobs: Iterable[Job]) -> None:
    for job in jobs:
        job.news.set()
