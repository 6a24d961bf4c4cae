"""Small programs written by hand, and backends that record what happens to them."""

import threading

import numpy as np

import devfw
from devfw.program import Call, Dim, Method, Ref, Spec, StateRef, Tree, WeightRef

FLOAT = np.dtype(np.float32)
LEAF = Tree("leaf")
ROWS = Dim("rows", example=2, min=1, max=100)
WEIGHT = np.arange(12, dtype=FLOAT).reshape(3, 4) / 10 - 0.5


def method(calls, results, inputs=None, updates=None, name="forward"):
    """`calls` holds (op, *args), whose results are numbered on from the inputs. `inputs` maps names to shapes."""
    inputs = {"x": (ROWS, 3)} if inputs is None else inputs
    return Method(
        name,
        tuple(Spec(key, FLOAT, shape) for key, shape in inputs.items()),
        tuple(Spec(f"out{i}", FLOAT, ()) for i in range(len(results))),
        Tree("dict", (LEAF,) * len(inputs), tuple(inputs)),
        LEAF if len(results) == 1 else Tree("tuple", (LEAF,) * len(results)),
        tuple(Call(f"aten.{op}", tuple(args), (i,), f"line{i}") for i, (op, *args) in enumerate(calls, len(inputs))),
        tuple(results),
        updates or {},
    )


def program(calls, results, state=None, **more):
    return devfw.Program({"forward": method(calls, results, **more)}, {"w": WEIGHT}, state or {})


def layer():
    return program(
        [("mm.default", Ref(0), WeightRef("w")), ("tanh.default", Ref(1)), ("neg.default", Ref(2))], [Ref(3)]
    )


def layer_of(x):
    return -np.tanh(x @ WEIGHT)


def counter():
    """Adds its input to a total, and returns the tanh of the new total."""
    calls = [("add.Tensor", StateRef("total"), Ref(0), 1), ("tanh.default", Ref(1))]
    return program(calls, [Ref(2)], {"total": np.zeros(3, FLOAT)}, inputs={"x": (3,)}, updates={"total": Ref(1)})


def rows(count=2, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 3), FLOAT)


class FourHooks:
    """The least that a backend can be. It fails the test if devfw breaks a promise of the lifecycle."""

    def __init__(self):
        self.graphs, self.live, self.calls = [], {}, 0

    @devfw.hookimpl
    def is_available(self):
        return True

    @devfw.hookimpl
    def init(self, graph, target):
        self.graphs.append(graph)
        self.live[len(self.graphs)] = threading.Lock()
        return len(self.graphs)

    @devfw.hookimpl
    def execute(self, handle, inputs):
        assert self.live[handle].acquire(blocking=False), "executed twice at once"
        try:
            assert all(type(array) is np.ndarray and array.flags.c_contiguous for array in inputs)
            self.calls += 1
            return devfw.ir.evaluate(self.graphs[handle - 1], inputs)
        finally:
            self.live[handle].release()

    @devfw.hookimpl
    def destroy(self, handle):
        assert not self.live.pop(handle).locked(), "destroyed while running"

    def ops(self):
        return [[node.op for node in graph.nodes if node.inputs] for graph in self.graphs]


class Picky(FourHooks):
    def __init__(self, *declined):
        super().__init__()
        self.declined = declined

    @devfw.hookimpl
    def supports(self, node):
        return f"no {node.op} here" if node.op in self.declined else True


class Resident(devfw.DeviceTensor):
    def __init__(self, device, array):
        super().__init__(device, array.shape, array.dtype)
        self.array = array

    def numpy(self):
        return self.array.copy()


class InPlace(Picky):
    """Takes every liberty that a backend has: device tensors, state overwritten in place, weights in the store."""

    def __init__(self, *declined):
        super().__init__(*declined)
        self.uploads, self.packings = 0, 0

    @devfw.hookimpl
    def init(self, graph, target, store):
        def pack(node):
            self.packings += 1
            return Resident(target.device, node.value)

        weights = [store.get(node.key, lambda node=node: pack(node)) for node in graph.nodes if node.op == "constant"]
        return super().init(graph, target), target.device, weights

    @devfw.hookimpl
    def execute(self, handle, inputs, on_device):
        number, device, _ = handle
        self.uploads += sum(isinstance(value, np.ndarray) for value in inputs)
        assert all(value.device == device for value in inputs if isinstance(value, devfw.DeviceTensor))
        outputs = super().execute(number, [np.asarray(value) for value in inputs])
        results = [Resident(device, output) for output in outputs] if on_device else list(outputs)
        for before, after in self.graphs[number - 1].state.values():
            results[after] = (
                inputs[before] if isinstance(inputs[before], Resident) else Resident(device, outputs[after])
            )
            results[after].array = outputs[after]
        return results

    @devfw.hookimpl
    def destroy(self, handle):
        super().destroy(handle[0])


def serve(program, target, x):
    """For a worker process, which must be able to import it."""
    with devfw.compile(program, device=target) as model:
        return model(x)
