"""Further architectures, control flow, shared state, and the exporter's less common settings."""

import torch
import torch.nn.functional as F
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  (defines torch.ops.llama)
from exporter import Case, one
from format_cases import MLP, Counter, KVCache, heads
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim


class Decoder(nn.Module):
    """causal grouped-query attention, RMS norm and a gated MLP"""

    def __init__(self, width=32):
        super().__init__()
        self.tokens, self.first, self.second = nn.Embedding(20, width), nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.o, self.gate, self.up = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.k, self.v = (nn.Linear(width, width // 2, bias=False) for _ in range(2))

    def forward(self, tokens):
        x = self.tokens(tokens)
        h = self.first(x)
        k, v = (heads(project(h), 2).repeat_interleave(2, 1) for project in (self.k, self.v))
        attended = F.scaled_dot_product_attention(heads(self.q(h), 4), k, v, is_causal=True)
        h = self.second(x + self.o(attended.transpose(1, 2).flatten(2)))
        return x + F.silu(self.gate(h)) * self.up(h)


class CachedAttention(nn.Module):
    """the cache and attention operators that ExecuTorch's language models are exported with"""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, 12, 2, 8))
        self.register_buffer("values", torch.zeros(1, 12, 2, 8))

    def forward(self, q, k, v, position):
        start = position[0].item()
        torch._check(start >= 0)
        torch.ops.llama.update_cache(k, self.keys, start)
        torch.ops.llama.update_cache(v, self.values, start)
        return torch.ops.llama.custom_sdpa(q, self.keys, self.values, start, None, 0.0, True)


class Recurrent(nn.Module):
    """a bidirectional LSTM and a GRU"""

    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 5, batch_first=True, bidirectional=True), nn.GRU(10, 3, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])


class Nested(nn.Module):
    """torch.cond within torch.cond, with two results and a reshape of one"""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, flag):
        def inner(t):
            return torch.cond(t.sum() > 0, lambda u: self.linear(u), lambda u: u.sin(), (t,)), t * 2

        first, second = torch.cond(flag, inner, lambda t: (t - 1, t.cos()), (x + 1,))
        return first + second, (second * 2).reshape(3, 2) + 1


class Loops(nn.Module):
    """map and scan: backward jumps"""

    def forward(self, rows, start):
        mapped = map_rows(lambda row, shift: (row + shift).tanh(), rows, start)
        last, steps = scan(lambda total, row: (total * 0.5 + row, total - row), start, mapped)
        return last, steps


class Scalars(nn.Module):
    """a Python number among the inputs, a size among the outputs, and arithmetic on sizes"""

    def forward(self, x, factor):
        rows = x.shape[0]
        return (x * factor).reshape(rows * 2, -1)[: rows + 1] / rows, rows * 3


class Types(nn.Module):
    """int16, int64, bfloat16 and float64 constants and results"""

    def __init__(self):
        super().__init__()
        self.register_buffer("short", torch.tensor([3, -300, 30000], dtype=torch.int16))
        self.register_buffer("long", torch.tensor([1, 2**40, -(2**50)]))
        self.register_buffer("brain", torch.tensor([0.5, 3.0, -1.25], dtype=torch.bfloat16))
        self.register_buffer("wide", torch.tensor([1e-12, 1e100, 1.0], dtype=torch.float64))

    def forward(self, short, long, double):
        return short * self.short, long + self.long, (short.bfloat16() * self.brain).float(), double * self.wide


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 3))


class TotalMethod(nn.Module):
    def __init__(self, shared, function):
        super().__init__()
        self.shared, self.function = shared, function

    def forward(self, x):
        return self.function(self.shared.total, x)


def sharing_methods():
    shared = Total()
    return {
        "add": TotalMethod(shared, lambda total, x: total.add_(x) * 1),
        "scale": TotalMethod(shared, lambda total, x: total.view(6) * x.view(6)),
    }


def sharing_calls():
    return [(name, (torch.randn(2, 3),)) for name in ("add", "scale", "add", "add", "scale")]


def attention_steps():
    steps = ((4, 0), (1, 4), (2, 5))
    return [(*(torch.randn(1, n, count, 8) for count in (4, 2, 2)), torch.tensor([start])) for n, start in steps]


def cache_steps():
    return [(torch.randn(1, 8), torch.tensor([position])) for position in range(4)]


def cases():
    length = Dim("length", min=1, max=10)
    for lowering in ("portable", "xnnpack"):
        yield Case(
            f"decoder_{lowering}",
            Decoder,
            lambda: [(torch.randint(0, 20, (1, count)),) for count in (5, 10, 2)],
            lowering,
            dynamic=({1: length},),
        )
        yield Case(
            f"nested_{lowering}",
            Nested,
            lambda: [(torch.randn(2, 3) + shift, torch.tensor(flag)) for shift in (3, -5) for flag in (True, False)],
            lowering,
        )
    for lowering in ("portable", "vulkan"):
        dynamic = (*[{1: length}] * 3, None)
        yield Case(f"cached_{lowering}", CachedAttention, attention_steps, lowering, dynamic=dynamic)
    yield Case("recurrent_xnnpack", Recurrent, one((2, 3, 4)), "xnnpack")
    yield Case("loops_portable", Loops, one((4, 3), (3,)), "portable")
    yield Case(
        "scalars_portable",
        Scalars,
        lambda: [(torch.randn(rows, 4), 3) for rows in (3, 6)],
        "portable",
        dynamic=({0: Dim("rows", min=2, max=6)}, None),
        constants={"get_name": "scalars", "get_ids": [1, 2], "get_ratio": 0.5, "get_table": torch.arange(3)},
    )
    yield Case(
        "types_portable",
        Types,
        lambda: [(torch.tensor([2, 4, 8], dtype=torch.int16), torch.tensor([2**35, 1, -1]), torch.randn(3).double())],
        "portable",
        tolerance=1e-12,
    )
    yield Case("sharing_portable", sharing_methods, sharing_calls, "portable", planning={"share_mutable_buffers": True})
    unplanned = {"alloc_graph_input": False, "alloc_graph_output": False, "alloc_mutable_buffers": False}
    yield Case(
        "kvcache_unplanned",
        KVCache,
        cache_steps,
        "portable",
        "inputs, outputs and state in the caller's memory",
        planning=unplanned,
        backend_config={"emit_mutable_buffer_names": True},
    )
    yield Case("kvcache_inplace", KVCache, cache_steps, "portable", backend_config={"run_reinplace_pass": True})
    yield Case("kvcache_vulkan", KVCache, cache_steps, "vulkan")
    yield Case("counter_vulkan", Counter, lambda: [(torch.randn(3),)] * 3, "vulkan", initialized=["count"])
    inline = {"extract_delegate_segments": False}
    yield Case("mlp_inline", MLP, one((2, 16)), "xnnpack", "the delegate inside the FlatBuffer", backend_config=inline)
    yield Case("bf16_portable", MLP, one((2, 16)), "portable", tolerance=2e-2, dtype=torch.bfloat16)
    yield Case(
        "channelslast_xnnpack",
        lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(2, 2), nn.Tanh()),
        lambda: [(torch.randn(2, 3, 6, 7).contiguous(memory_format=torch.channels_last),)],
        "xnnpack",
    )
    yield Case(
        "dynimage_xnnpack",
        lambda: nn.Sequential(nn.Conv2d(8, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2, 2)),
        lambda: [(torch.randn(shape),) for shape in ((2, 8, 5, 6), (1, 8, 8, 4))],
        "xnnpack",
        "dynamic batch, height and width",
        dynamic=({0: Dim("batch", max=3), 2: Dim("height", min=4, max=8), 3: Dim("width", min=4, max=9)},),
    )
