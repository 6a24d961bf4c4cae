"""What must hold of a Program in a .dfw file, so that the runtime can take it for granted."""

from collections.abc import Iterable

from devfw.errors import ProgramError, Unsupported
from devfw.frontends.limits import MAX_CALLS, check_nesting, tensor_bytes
from devfw.program import Argument, Block, Call, Dim, Method, Program, Ref, Spec, StateRef, Tree, WeightRef

# Calls that devfw cannot lower run in torch. These operators of torch's reach beyond their arguments.
_NEVER_RUN = ("aten.from_file.", "aten.save.", "prim.", "c10d.", "_c10d_functional.", "profiler.", "debugprims.")


def check(program: Program) -> None:
    if not program.methods:
        raise ProgramError("the program has no methods")
    for name, method in program.methods.items():
        try:
            _check_signature(method)
            _Definitions(program, method).check()
        except ProgramError as error:
            raise ProgramError(f"the method {name!r} is inconsistent: {error}") from error


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ProgramError(problem)


def _check_signature(method: Method) -> None:
    _require(method.parameters.kind == "dict", "its parameters have no names")
    _require(_leaves(method.parameters) == len(method.inputs), "its parameters do not match its inputs")
    same = _leaves(method.returns) == len(method.outputs) == len(method.results)
    _require(same, "its results do not match its outputs")
    for spec in (*method.inputs, *method.outputs):
        _check_spec(spec)


def _check_spec(spec: Spec) -> None:
    tensor_bytes([size.example if isinstance(size, Dim) else size for size in spec.shape], spec.dtype)
    _require(not (spec.scalar and spec.shape), f"the number {spec.name!r} has a shape")


def _leaves(tree: Tree) -> int:
    keys = len(tree.children) if tree.kind == "dict" else 0
    _require(len(tree.keys) == len(set(map(str, tree.keys))) == keys, "a dict's keys do not match its values")
    _require(tree.kind not in ("leaf", "constant") or not tree.children, "a leaf has children")
    return (tree.kind == "leaf") + sum(map(_leaves, tree.children))


class _Definitions:
    """Every value is defined once, before it is used, and a block's values end with it."""

    def __init__(self, program: Program, method: Method) -> None:
        self._program, self._method = program, method
        self._visible = set(range(len(method.inputs)))
        self._calls = 0

    def check(self) -> None:
        self._define(self._method.calls, 0)
        self._use((*self._method.results, *self._method.updates.values(), *map(StateRef, self._method.updates)), 0)

    def _define(self, calls: Iterable[Call], depth: int) -> None:
        for call in calls:
            self._calls += 1
            _require(self._calls <= MAX_CALLS, f"it is over the limit of {MAX_CALLS:,} calls")
            if call.op.rpartition(":")[2].startswith(_NEVER_RUN):
                raise Unsupported(f"a .dfw file may not call {call.op}, which acts outside the model")
            self._use(call.args, depth)
            _require(self._visible.isdisjoint(call.results), f"{call.op} defines a value again")
            self._visible.update(call.results)

    def _use(self, arguments: Iterable[Argument], depth: int) -> None:
        for argument in arguments:
            if isinstance(argument, tuple | Block):
                check_nesting(depth, "lists or conditionals")
            if isinstance(argument, tuple):
                self._use(argument, depth + 1)
            elif isinstance(argument, Block):
                self._define(argument.calls, depth + 1)
                self._use(argument.results, depth + 1)
                self._visible.difference_update(result for call in argument.calls for result in call.results)
            elif isinstance(argument, Ref):
                _require(argument.id in self._visible, f"value {argument.id} is used before anything defines it")
            elif isinstance(argument, WeightRef):
                _require(argument.name in self._program.weights, f"there is no weight {argument.name!r}")
            elif isinstance(argument, StateRef):
                _require(argument.name in self._program.state, f"there is no state {argument.name!r}")
