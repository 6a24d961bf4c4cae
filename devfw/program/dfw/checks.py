"""What must hold of a Program in a .dfw file, so that the runtime can take it for granted."""

from devfw.errors import ProgramError
from devfw.program import walk
from devfw.program.data import Block, Call, Dim, Method, Program, Ref, Spec, StateRef, Tree, WeightRef
from devfw.program.limits import MAX_CALLS, check_nesting, check_stays_inside, tensor_bytes


def check(program: Program) -> None:
    if not program.methods:
        raise ProgramError("the program has no methods")
    for name, method in program.methods.items():
        try:
            _check_signature(method)
            _check_definitions(program, method)
        except ProgramError as error:
            raise ProgramError(f"the method {name!r} is inconsistent: {error}") from error


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ProgramError(problem)


def _check_signature(method: Method) -> None:
    _require(method.parameters.kind == "dict", "its parameters have no names")
    _require(_leaves(method.parameters) == len(method.inputs), "its parameters do not match its inputs")
    same = _leaves(method.returns) == len(method.outputs) == len(method.results) - len(method.changed_inputs)
    _require(same, "its results do not match its outputs")
    tensors = {position for position, spec in enumerate(method.inputs) if not spec.scalar}
    _require(tensors.issuperset(method.changed_inputs), "it changes an input that it does not have")
    if declared := method.declaration:
        _require(declared.defaults.kind == "dict" and not _leaves(declared.defaults), "its defaults are not constants")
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


def _check_definitions(program: Program, method: Method) -> None:
    """Every value is defined once, before it is used, and a block's values end with it."""
    visible, calls = set(range(len(method.inputs))), 0
    whole = Block(method.calls, (*walk.body(method).results, *map(StateRef, method.updates)))
    for part, depth in walk.parts(whole, -1):
        if isinstance(part, tuple | Block):
            check_nesting(depth, "lists or conditionals")
        if isinstance(part, Call):
            calls += 1
            _require(calls <= MAX_CALLS, f"it is over the limit of {MAX_CALLS:,} calls")
            check_stays_inside(part.op)
            _require(visible.isdisjoint(part.results), f"{part.op} defines a value again")
            visible.update(part.results)
        elif isinstance(part, Block):
            visible.difference_update(result for call in part.calls for result in call.results)
        elif isinstance(part, Ref):
            _require(part.id in visible, f"value {part.id} is used before anything defines it")
        elif isinstance(part, WeightRef):
            _require(part.name in program.weights, f"there is no weight {part.name!r}")
        elif isinstance(part, StateRef):
            _require(part.name in program.state, f"there is no state {part.name!r}")
