"""The thread pool. It runs a whole job in generated code, with no Python and no GIL between its steps.

A step is a number of tasks. Each thread starts on its own share of them, which tends to be the data that it made in the
step before, and then takes from the others' shares. Threads wait for tasks to be done, never for each other to arrive,
so a job is right with any number of its threads: the caller does it alone while another job has the pool.

The workers are bare threads that sleep on CPython's portable locks. Python does not know of them, so they never delay
its exit.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from devfw.ir.dtypes import INT32, INT64, Array
from devfw.kit import ceil_div
from devfw_cpu import MAX_THREADS, isa, memory
from devfw_cpu.codegen import jit
from devfw_cpu.codegen.function import Function
from devfw_cpu.codegen.values import ADDRESS, Index, Pointer, Value

_LINE = memory.CACHE_LINE // 8  # Words that several threads write each have a cache line to themselves.
_SPINS_TO_YIELD = 1 << 11  # Some 50 microseconds of waiting for another thread.
_SPINS_TO_SLEEP = 1 << 14  # Under a millisecond without a job, which bridges the Python between two calls.

# The words of a job, of each of its steps, of the pool, and of each of its workers.
_STEP_COUNT, _THREADS, _SCRATCH, _SCRATCH_BYTES, _CLAIMS, _CLAIMS_STRIDE = range(6)
_FAULT, _DONE, _STEPS = _LINE, 2 * _LINE, 3 * _LINE
_ROUTINE, _PARAMETERS, _TASKS, _SHARE, _AFTER, _STEP_WORDS = range(6)
_BUSY, _ACQUIRE, _RELEASE = range(3)
_JOB, _INSIDE, _WORKERS = _LINE, 2 * _LINE, 3 * _LINE
_TICKET, _ASLEEP, _LOCK, _POOL, _NUMBER = range(5)


class Call(NamedTuple):
    """`routine(parameters, task, scratch)` for each of `tasks`. The first two are addresses."""

    routine: int
    parameters: int
    tasks: int


class Job:
    """Phases that run one after another. The calls of one phase may run at once."""

    def __init__(self, phases: Sequence[Sequence[Call]], scratch: Array) -> None:
        """`scratch` has a row of bytes for each thread."""
        self.scratch = scratch
        self.threads = min(
            len(scratch), MAX_THREADS, max([call.tasks for phase in phases for call in phase], default=1)
        )
        steps, earlier = [], 0
        for phase in phases:
            steps += [(*call, ceil_div(call.tasks, self.threads), earlier) for call in phase]
            earlier += sum(call.tasks for call in phase)
        steps.append((0, 0, 0, 0, earlier))  # Waits for the last phase.
        stride = memory.round_up(len(steps), _LINE)
        self._claims = memory.aligned_empty((self.threads, stride), INT64)
        self._words = memory.aligned_empty((_STEPS + len(steps) * _STEP_WORDS,), INT64)
        self._words[[_STEP_COUNT, _THREADS]] = len(steps), self.threads
        self._words[[_SCRATCH, _SCRATCH_BYTES]] = memory.address_of(scratch), scratch.shape[1]
        self._words[[_CLAIMS, _CLAIMS_STRIDE]] = memory.address_of(self._claims), stride
        self._words[_STEPS:] = np.ravel(steps)
        self._address = memory.address_of(self._words)
        self.fault_address = self._address + _FAULT * 8
        _pool.start(self.threads)

    def run(self) -> int:
        """Give 0, or the number that a task stored at `fault_address`, after which no task was started."""
        if self.threads > _pool.threads:  # The process has forked.
            _pool.start(self.threads)
        _routines().run(_pool.address, self._address)
        return int(self._words[_FAULT])


def _words(address: Value) -> Pointer:
    return Pointer(address, INT64)


def _follow(word: Pointer) -> Pointer:
    return _words(word.to(ADDRESS).load())


def _pause(code: Function) -> None:
    if isa.architecture() == "x86_64":
        code.statement(code.declare("llvm.x86.sse2.pause", "void", []))
    elif isa.architecture() == "aarch64":
        code.statement(code.declare("llvm.aarch64.isb", "void", [code.constant(15, INT32)]))


def _system_call(code: Function, name: str, *operands: Value) -> None:
    code.statement(code.declare(name, "void", operands))


def _wait_while(code: Function, condition: Callable[[], Value]) -> None:
    spins = code.variable(0)
    with code.repeat_while(condition):
        _pause(code)
        spins.value += 1
        with code.when(spins.value > _SPINS_TO_YIELD):  # The awaited thread may need this very core.
            _system_call(code, "SwitchToThread" if sys.platform == "win32" else "sched_yield")


def _take_share(code: Function, job: Pointer, step: Pointer, claims: Pointer, owner: Value, scratch: Value) -> None:
    """Do what is left of one thread's share of a step."""
    first = owner * (step + _SHARE).load()
    count = ((step + _TASKS).load() - first).at_most((step + _SHARE).load())
    with code.when(claims.atomic_load() < count):
        claimed, finished = code.variable(claims.atomic("add", 1)), code.variable(0)
        with code.repeat_while(lambda: claimed.value < count):
            with code.when((job + _FAULT).atomic_load().equals(0)):
                routine = _follow(step + _ROUTINE).address
                code.call(routine, _follow(step + _PARAMETERS), first + claimed.value, scratch)
            finished.value += 1
            claimed.value = claims.atomic("add", 1)
        (job + _DONE).atomic("add", finished.value)


def _work(code: Function, job: Pointer, thread: Index) -> None:
    threads = (job + _THREADS).load()
    scratch = _follow(job + _SCRATCH) + (job + _SCRATCH_BYTES).load() // 8 * thread
    with code.loop(0, (job + _STEP_COUNT).load()) as number:
        step = job + _STEPS + number * _STEP_WORDS
        after, tasks = (step + _AFTER).load(), (step + _TASKS).load()
        _wait_while(code, lambda: (job + _DONE).atomic_load() < after)
        # A lone task stays with the caller, whose cache is likely to hold its data.
        with code.when((tasks > 1) | code.index(thread).equals(0)), code.loop(0, tasks.at_most(1) * threads) as turn:
            owner = (turn + thread < threads).select(turn + thread, turn + thread - threads)
            claims = _follow(job + _CLAIMS) + owner * (job + _CLAIMS_STRIDE).load() + number
            _take_share(code, job, step, claims, owner, scratch.address)


def _caller() -> Function:
    code = Function(isa.GENERIC, [ADDRESS, ADDRESS])
    pool, job = map(_words, code.arguments)
    threads, claims = (job + _THREADS).load(), _follow(job + _CLAIMS)
    with code.loop(0, threads * (job + _CLAIMS_STRIDE).load()) as word:
        (claims + word).store(0)
    (job + _DONE).store(0)
    (job + _FAULT).store(0)
    has_pool = code.variable(0)
    with code.when(threads > 1), code.when((pool + _BUSY).atomic("xchg", 1).equals(0)):
        has_pool.value = code.constant(1)
        (pool + _JOB).atomic("xchg", job.address.change("ptrtoint", INT64))
        with code.loop(1, threads) as number:
            worker = pool + _WORKERS + number * _LINE
            (worker + _TICKET).atomic("add", 1)
            with code.when((worker + _ASLEEP).atomic("xchg", 0).nonzero()):
                code.call(_follow(pool + _RELEASE).address, _follow(worker + _LOCK))
    _work(code, job, 0)
    with code.when(has_pool.value.nonzero()):
        (pool + _JOB).atomic("xchg", 0)
        _wait_while(code, lambda: (pool + _INSIDE).atomic_load().nonzero())
        (pool + _BUSY).atomic("xchg", 0)
    return code


def _worker() -> Function:
    code = Function(isa.GENERIC, [ADDRESS])
    worker = _words(code.arguments[0])
    pool, number, seen = _follow(worker + _POOL), (worker + _NUMBER).load(), code.variable(0)

    def idle() -> Value:
        return (worker + _TICKET).atomic_load().equals(seen.value)

    with code.repeat_while(number.nonzero):  # For ever.
        spins = code.variable(0)
        with code.repeat_while(lambda: idle() & (spins.value < _SPINS_TO_SLEEP)):
            _pause(code)
            spins.value += 1
        with code.when(idle()):
            (worker + _ASLEEP).atomic("xchg", 1)
            # Whoever clears the flag wakes this thread: a caller by the lock, or the thread itself by not waiting.
            awake = code.variable(0)
            with code.when(~idle()):
                awake.value = (worker + _ASLEEP).atomic("xchg", 0)
            with code.when(awake.value.equals(0)):
                code.call(_follow(pool + _ACQUIRE).address, _follow(worker + _LOCK), code.constant(1, INT32))
        seen.value = (worker + _TICKET).atomic_load()
        (pool + _INSIDE).atomic("add", 1)
        address = (pool + _JOB).atomic_load()
        job = _words(address.change("inttoptr", ADDRESS))
        with code.when(address.nonzero()), code.when(number < (job + _THREADS).load()):
            _work(code, job, number)
        (pool + _INSIDE).atomic("sub", 1)
    return code


class _Routines(NamedTuple):
    caller: jit.Routine
    worker: jit.Routine
    run: Callable[[int, int], None]


@cache
def _routines() -> _Routines:
    """They stay loaded to the end: llvmlite frees nothing while the interpreter shuts down."""
    caller, worker = jit.load(_caller()), jit.load(_worker())
    return _Routines(caller, worker, ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(caller.address))


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


class _Pool:
    def __init__(self) -> None:
        self.threads = 1
        self._starting = threading.Lock()
        # Never freed, as the workers may read it until the process ends.
        words = _WORKERS + MAX_THREADS * _LINE
        block = _python_api("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(words + _LINE, 8)
        self.address = memory.round_up(block, memory.CACHE_LINE)
        self._words = (ctypes.c_int64 * words).from_address(self.address)
        self._acquire = _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        release = _python_api("PyThread_release_lock", None, ctypes.c_void_p)
        for word, function in ((_ACQUIRE, self._acquire), (_RELEASE, release)):
            self._words[word] = ctypes.cast(function, ctypes.c_void_p).value or 0

    def start(self, threads: int) -> None:
        """Have workers for a job of `threads`. One that the system refuses stays away, which any job can bear."""
        entry = _routines().worker.address
        with self._starting:
            while self.threads < threads:
                worker = _WORKERS + self.threads * _LINE
                lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)()
                self._acquire(lock, 1)
                self._words[worker + _LOCK : worker + _NUMBER + 1] = [lock, self.address, self.threads]
                self.threads += 1
                spawn = _python_api("PyThread_start_new_thread", ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)
                spawn(entry, self.address + worker * 8)


def _forget_workers() -> None:
    global _pool
    _pool = _Pool()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
