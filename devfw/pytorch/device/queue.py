"""One device's ops, from their recording to their results: when a tape runs, and what becomes of one that fails."""

import contextlib
import dataclasses
import threading
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from devfw.errors import Error, InputError, OutOfMemory
from devfw.ir.dtypes import Array
from devfw.lowering.pairs import PART_TYPES, as_pairs
from devfw.program import Block, Ref, walk
from devfw.pytorch.device.replay import Replays
from devfw.pytorch.device.tape import Form, Step, Tape, Usage, Value
from devfw.runtime.pairs import from_graph
from devfw.runtime.placement import Placement
from devfw.store import DeviceTensor

# A tape runs when a value is read. Otherwise it ends at a point that a loop will come to again, so that plans repeat.
_LONG = 1024  # From here on, before an op that was last seen at least...
_RARE = 256  # ...so many ops ago. From twice the length, before one like the tape's first. At four times, anywhere.
_WORTH_A_RUN = 32  # So many ops run before a large upload, which usually begins a loop's turn.
_SMALL_BYTES = 64 << 10  # Less than this travels with the run that reads it, sooner than by a transfer of its own...
_USES_FROM_THE_HOST = 3  # ...unless it is read again and again.

_NOT_THERE = (np.ndarray, Error)
_UNCHANGED = Form((), 1, 0, (Ref(0),))

lock = threading.RLock()  # Of every queue, and of the values of all storages.


class BadIndex(InputError, IndexError, RuntimeError):
    """Also what torch would have raised."""


class DeviceOutOfMemory(OutOfMemory, torch.OutOfMemoryError):  # type: ignore[misc]
    """Also what torch would have raised."""


def _anew(error: Error) -> Error:
    """Without the frames that it came through, which hold tensors."""
    kind = BadIndex if isinstance(error, InputError) else DeviceOutOfMemory if isinstance(error, OutOfMemory) else None
    return (kind or type(error))(str(error))


class Queue:
    """The caller of `record` and of `end_if_long` holds the lock. `reads` counts the values that were asked for."""

    def __init__(self, placement: Placement, device: torch.device) -> None:
        self.device, self.site, self.tape = device, placement.site, Tape()
        self.usage, self.most_allocated, self.most_reserved = Usage(), 0, 0
        self.reads = 0
        self._may_cut, self._insists = True, False
        self._replays = Replays(placement)
        self._last_seen: dict[Form, int] = {}
        self._due: deque[Tape] = deque()  # One stays here until it has run, so that Ctrl-C loses nothing.
        self._begun: tuple[Tape, dict[int, Value]] | None = None
        self._skipped_write: Error | None = None

    @property
    def is_strict(self) -> bool:
        return self._insists or self._replays.placement.strict

    def set_strict(self, strict: bool) -> None:
        with lock:
            if strict != self._replays.placement.strict:
                self._drain()
                self._replays.clear()
                self._replays.placement = dataclasses.replace(self._replays.placement, strict=strict)

    def record(self, form: Form, operands: list[Value], numbers: Sequence[Any], layouts: Sequence[Any]) -> list[Value]:
        """This is `Tape.add`, written out: it is the cost of every op."""
        tape = self.tape
        length = len(tape.forms)
        if length >= _LONG and self._ends_before(form, length):
            self.flush()
            tape, length = self.tape, 0
        self._last_seen[form] = length
        serial, refs, results = tape.serial, tape.refs, []
        for value in operands:
            refs.append(value.ref if value.tape == serial else tape.ref_of(value))
        for layout in layouts:
            results.append(value := Value(layout, serial, len(tape.results)))
            tape.results.append(weakref.ref(value))
        tape.layouts += layouts
        tape.numbers += numbers
        tape.forms.append(form)
        return results

    def _ends_before(self, form: Form, length: int) -> bool:
        has_turned = length - self._last_seen.get(form, length) >= _RARE
        is_like_first = length >= 2 * _LONG and form is self.tape.forms[0]
        return self._may_cut and (has_turned or is_like_first or length >= 4 * _LONG)

    def end_if_long(self) -> None:
        if len(self.tape.forms) >= _LONG and self._may_cut:
            self.flush()

    @contextlib.contextmanager
    def uninterrupted(self, strict: bool) -> Iterator[None]:
        """Within the block, only a read ends the tape."""
        with lock:
            before = self._may_cut, self._insists
            self._may_cut, self._insists = False, strict or self._insists
            try:
                yield
            finally:
                self._may_cut, self._insists = before

    def flush(self) -> None:
        """Begin all that has been recorded."""
        with lock:
            if self.tape.forms:
                self._due.append(self.tape)
                self.tape, self._last_seen = Tape(), {}
            while self._due:
                tape = self._due[0]
                if wanted := tape.alive():
                    self._confirm()
                    try:
                        self._begin(tape, wanted)
                        self._begun = tape, wanted
                    except Error:
                        self._salvage(list(tape.steps()), set(wanted.values()))
                self._due.popleft()

    def _begin(self, tape: Tape, wanted: dict[int, Value]) -> None:
        replay = self._replays.get(tape, tuple(wanted))
        operands = [
            self._from_the_host(value) if isinstance(value.data, _NOT_THERE) else value.data
            for value in replay.operands(tape.inputs)
        ]
        for value, data in zip(wanted.values(), replay.run(operands, tape.numbers), strict=True):
            value.settle(data, self.usage)
        self._note_peaks()

    def _from_the_host(self, value: Value) -> Any:
        if isinstance(value.data, Error):
            raise _anew(value.data)
        value.uses += 1
        if value.uses > _USES_FROM_THE_HOST or value.layout.nbytes >= _SMALL_BYTES:
            value.data = self._uploaded(value.data)
        return value.data

    def _uploaded(self, array: Array) -> Any:
        site = self.site
        if not (array.size and site.backend.has("upload")):
            return array
        if array.dtype in PART_TYPES:
            return from_graph(self._uploaded(as_pairs(array)))
        return site.backend.call("upload", array=array, target=site.target, options=site.options, store=site.store)

    def _finish(self) -> None:
        if self.site.backend.has("finish"):
            self.site.backend.call("finish", store=self.site.store)

    def _confirm(self) -> None:
        """Wait for the tape that was begun last. Its inputs are kept until now, in case it must run again."""
        if self._begun is not None:
            tape, wanted = self._begun
            try:
                self._finish()
            except Error:
                self._salvage(list(tape.steps()), set(wanted.values()))
            self._begun = None

    def _salvage(self, steps: list[Step], needed: Collection[Value]) -> None:
        """Run all of `steps` that can run, by halves. The results of the others hold the error."""
        steps = [sound for step in steps for sound in self._unless_spoiled(step)]
        tape = Tape()
        for step in steps:
            tape.add(step)
        if not (wanted := {at: value for at, value in tape.alive().items() if value in needed}):
            return
        try:
            self._begin(tape, wanted)
            self._finish()
            return
        except Error as error:
            failure = _anew(error)
        if len(steps) > 1:
            first, second = steps[: len(steps) // 2], steps[len(steps) // 2 :]
            self._salvage(first, {*needed, *(value for step in second for value in step.operands)})
            self._salvage(second, needed)
        elif steps[0].form is _UNCHANGED:
            steps[0].results[0].settle(failure, self.usage)
        else:
            self._salvage(self._skip(steps[0], failure), needed)

    def _unless_spoiled(self, step: Step) -> list[Step]:
        spoiled = [at for at, value in enumerate(step.operands) if isinstance(value.data, Error)]
        read = set(walk.references(Block(step.form.calls, step.form.results))) if spoiled else set()
        errors = [step.operands[at].data for at in spoiled if Ref(at) in read]
        return self._skip(step, errors[0]) if errors else [step]

    def _skip(self, step: Step, error: Error) -> list[Step]:
        """A write that fails leaves the old value, so that a bad batch does not cost a model its weights."""
        fresh, kept = len(step.results) - len(step.form.written), []
        for value in step.results[:fresh]:
            value.settle(error, self.usage)
        for at, value in zip(step.form.written, step.results[fresh:], strict=True):
            if isinstance(step.operands[at].data, Error):
                value.settle(step.operands[at].data, self.usage)
            else:
                self._skipped_write = error
                kept.append(Step(_UNCHANGED, [step.operands[at]], (), [value]))
        return kept

    def _drain(self) -> None:
        self.flush()
        self._confirm()

    def synchronize(self) -> None:
        """Wait for all that has been recorded, and raise the error of any op that failed meanwhile."""
        with lock:
            alive = [*self.tape.alive().values(), *(self._begun[1].values() if self._begun else ())]
            self._drain()
            self._raise_errors(alive)

    def _raise_errors(self, values: Sequence[Value]) -> None:
        """No value shows that a write was skipped, so the next to look at anything is told."""
        skipped, self._skipped_write = self._skipped_write, None
        if error := next((value.data for value in values if isinstance(value.data, Error)), skipped):
            raise _anew(error)

    def computed(self, value: Value) -> Array | DeviceTensor:
        """The elements, in the row-major order of the value's shape. They must not be changed."""
        with lock:
            self.reads += 1
            if value.data is None:
                self.flush()
            self._confirm()
            self._raise_errors([value])
            return value.data  # type: ignore[no-any-return]

    def read(self, value: Value) -> tuple[Array, bool]:
        """The same on the host, and whether the array is the caller's own."""
        with lock:
            data = self.computed(value)
            if not isinstance(data, DeviceTensor):
                return data, False
            if value.layout.nbytes >= _SMALL_BYTES:
                return data.numpy(), True
            if value.on_host is None:  # For a loop that reads one element at a time.
                value.on_host = data.numpy()
            return value.on_host, False

    def holding(self, layout: Any, data: Array | DeviceTensor) -> Value:
        """A value of `data`, which nothing will change."""
        with lock:
            return Value(layout).settle(data, self.usage)

    def copy_of(self, layout: Any, array: Array) -> Value:
        with lock:
            data = array
            if layout.nbytes >= _SMALL_BYTES:
                if len(self.tape.forms) >= _WORTH_A_RUN and self._may_cut:
                    self.flush()
                try:
                    data = self._uploaded(array)
                except OutOfMemory as error:
                    raise _anew(error) from None
            return self.holding(layout, np.array(array) if data is array else data)

    def _reserved(self, *, release: bool = False) -> int:
        site = self.site
        if not site.backend.has("memory"):
            return self.usage.nbytes
        return int(site.backend.call("memory", target=site.target, store=site.store, release=release))

    def _note_peaks(self) -> None:
        self.most_allocated = max(self.most_allocated, self.usage.nbytes)
        self.most_reserved = max(self.most_reserved, self._reserved())

    def measure(self, *, release: bool = False) -> tuple[int, int]:
        """The bytes of the live tensors, and all that the backend holds, once the recorded ops have run."""
        with lock:
            self._drain()
            self._note_peaks()
            return self.usage.nbytes, self._reserved(release=release)
