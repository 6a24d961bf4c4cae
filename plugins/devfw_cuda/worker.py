"""The one thread on which kernels are chosen and recorded.

Autocast, inference mode, the default device and dispatch modes belong to a thread, so the caller's never reach this
one. cuDNN's choices of algorithm belong to a thread too, and are kept from one plan to the next.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from devfw import DeviceError

T = TypeVar("T")

_jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
_owner = os.getpid()


def refuse_if_forked() -> None:
    if os.getpid() != _owner:
        raise DeviceError(
            "CUDA was started before this process was forked, and does not survive that. "
            "Start workers with 'spawn' or 'forkserver'."
        )


def run(job: Callable[[], T]) -> T:
    refuse_if_forked()
    outcome: Future[T] = Future()
    _jobs.put((job, outcome))
    try:
        return outcome.result()
    finally:
        del outcome  # An error's traceback holds this frame, and a cycle would keep the failed job's memory.


def clean_up(job: Callable[[], None]) -> None:
    """Like `run`, but the garbage collector may call it on the worker itself, in the middle of another job."""
    if threading.current_thread() is _thread:
        _jobs.put((job, Future()))
    else:
        run(job)


def _serve() -> None:
    while True:
        job, outcome = _jobs.get()
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)
        del job, outcome


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """No TF32, and no sums in halves. torch has these settings only for the whole process, so they are put back."""
    matmul = torch.backends.cuda.matmul
    with contextlib.ExitStack() as undo:
        for name in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation"):
            if getattr(matmul, f"allow_{name}"):
                setattr(matmul, f"allow_{name}", False)
                undo.callback(setattr, matmul, f"allow_{name}", True)
        if matmul.fp32_precision == "tf32":
            matmul.fp32_precision = "none"
            is_inherited = matmul.fp32_precision == "tf32"
            matmul.fp32_precision = "ieee"
            undo.callback(setattr, matmul, "fp32_precision", "none" if is_inherited else "tf32")
        if mode := torch.get_deterministic_debug_mode():  # It refuses some kernels, and others cannot be recorded.
            torch.set_deterministic_debug_mode(0)
            undo.callback(torch.set_deterministic_debug_mode, mode)
        yield


# Not an executor, which refuses work once the main thread has ended, and so could not close models at exit.
_thread = threading.Thread(target=_serve, name="devfw-cuda", daemon=True)
_thread.start()
