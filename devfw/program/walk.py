"""The one way through a method's calls and arguments, which nest in lists and blocks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from devfw.program.data import Argument, Block, Call, Method, Ref

PARAMETERS = "higher_order.parameters"  # The first call of a loop's block. Its results are what each turn is given.


def parts(argument: Argument, depth: int = 0) -> Iterator[tuple[Argument | Call, int]]:
    """All that lies in `argument`, each with its depth, in the order of a run: a whole comes after its parts."""
    if isinstance(argument, tuple):
        for item in argument:
            yield from parts(item, depth + 1)
    elif isinstance(argument, Block):
        for call in argument.calls:
            for item in call.args:
                yield from parts(item, depth + 1)
            yield call, depth + 1
        for item in argument.results:
            yield from parts(item, depth + 1)
    yield argument, depth


def body(method: Method) -> Block:
    """The whole of a method's work, with the updates of its state among the results."""
    return Block(method.calls, (*method.results, *method.updates.values()))


def every_call(argument: Argument) -> Iterator[Call]:
    return (part for part, _ in parts(argument) if isinstance(part, Call))


def leaves(argument: Argument) -> Iterator[Argument]:
    return (part for part, _ in parts(argument) if not isinstance(part, Call | Block | tuple))


def references(argument: Argument) -> Iterator[Ref]:
    return (part for part, _ in parts(argument) if isinstance(part, Ref))


def results(calls: Iterable[Call]) -> Iterator[Ref]:
    return (Ref(result) for call in calls for result in call.results)


def free(argument: Argument) -> list[Ref]:
    """The values that `argument` reads, less those that its own blocks define."""
    own = set(results(every_call(argument)))
    return [ref for ref in dict.fromkeys(references(argument)) if ref not in own]


def opened(block: Block) -> tuple[tuple[Ref, ...], tuple[Call, ...]]:
    """A block's parameters, and the calls that follow them."""
    if block.calls and block.calls[0].op == PARAMETERS:
        return tuple(results(block.calls[:1])), block.calls[1:]
    return (), block.calls


def substituted(argument: Argument, replace: Callable[[Argument], Argument]) -> Argument:
    """`argument` with `replace(leaf)` in the place of each leaf."""
    if isinstance(argument, tuple):
        return _each(argument, replace)
    return substituted_block(argument, replace) if isinstance(argument, Block) else replace(argument)


def substituted_method(method: Method, replace: Callable[[Argument], Argument]) -> Method:
    new, count = substituted_block(body(method), replace), len(method.results)
    updates = dict(zip(method.updates, new.results[count:], strict=True))
    return dataclasses.replace(method, calls=new.calls, results=new.results[:count], updates=updates)


def _each(arguments: tuple[Argument, ...], replace: Callable[[Argument], Argument]) -> tuple[Argument, ...]:
    return tuple(substituted(argument, replace) for argument in arguments)


def substituted_block(block: Block, replace: Callable[[Argument], Argument]) -> Block:
    calls = tuple(dataclasses.replace(call, args=_each(call.args, replace)) for call in block.calls)
    return dataclasses.replace(block, calls=calls, results=_each(block.results, replace))


def without_dead_calls(calls: Sequence[Call], wanted: tuple[Argument, ...]) -> tuple[Call, ...]:
    """Calls without results are checks, and stay. So do a block's parameters."""
    needed = set(references(wanted))
    kept = []
    for call in reversed(calls):
        if not call.results or call.op == PARAMETERS or not needed.isdisjoint(results([call])):
            needed.update(references(call.args))
            kept.append(call)
    return tuple(reversed(kept))
