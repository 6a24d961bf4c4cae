"""One small model for each feature of the .pte format."""

import torch
import torch.nn.functional as F
from exporter import Case, ids, one, xnnpack_pt2e
from torch import nn
from torch.export import Dim


class Arith(nn.Module):
    """add, sub, mul, div on two inputs, a broadcast constant tensor and Python scalars"""

    def __init__(self):
        super().__init__()
        self.register_buffer("c", torch.rand(4) + 0.5)

    def forward(self, a, b):
        return a + b, (a - self.c) * b, (a * 2.0 + 1.5) / self.c


class MLP(nn.Sequential):
    """three linear layers (one without bias), relu, tanh, softmax"""

    def __init__(self):
        super().__init__(
            nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 24, bias=False), nn.Tanh(), nn.Linear(24, 10), nn.Softmax(-1)
        )


def cba(cin, cout, k, stride=1, groups=1, act=None):
    conv = nn.Conv2d(cin, cout, k, stride, k // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(cout), act or nn.Identity())


class CNN(nn.Module):
    """conv+bn+relu, max pool, residual block, average pool, global pool, linear"""

    def __init__(self):
        super().__init__()
        self.stem = cba(3, 8, 3, act=nn.ReLU())
        self.block = nn.Sequential(cba(8, 8, 3, act=nn.ReLU()), cba(8, 8, 3))
        self.down = cba(8, 16, 3, 2, act=nn.ReLU())
        self.fc = nn.Linear(16, 10)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        x = F.avg_pool2d(F.relu(x + self.block(x)), 2)
        return self.fc(F.adaptive_avg_pool2d(self.down(x), 1).flatten(1))


class Mobile(nn.Module):
    """inverted residual: 1x1 expand, hardswish, 5x5 depthwise, relu6, squeeze-excite, 1x1 project"""

    def __init__(self):
        super().__init__()
        self.expand = cba(8, 24, 1, act=nn.Hardswish())
        self.depthwise = cba(24, 24, 5, groups=24, act=nn.ReLU6())
        self.se = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(24, 8, 1), nn.ReLU(), nn.Conv2d(8, 24, 1), nn.Hardsigmoid()
        )
        self.project = cba(24, 8, 1)

    def forward(self, x):
        y = self.depthwise(self.expand(x))
        return x + self.project(y * self.se(y))


def heads(t, n):
    return t.unflatten(-1, (n, -1)).transpose(1, 2)


def attend(q, k, v, mask=None):
    """Attention written out. The Vulkan exporter fails on the -inf in decomposed SDPA."""
    s = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
    return (s if mask is None else s + mask).softmax(-1) @ v


class Encoder(nn.Module):
    """int64 token embedding, pre-norm transformer block (4-head attention, erf gelu)"""

    def __init__(self, attention=attend, d=32):
        super().__init__()
        self.attention = attention
        self.tok, self.pos = nn.Embedding(50, d), nn.Parameter(torch.randn(1, 12, d) * 0.1)
        self.n1, self.n2, self.n3 = (nn.LayerNorm(d) for _ in range(3))
        self.q, self.k, self.v, self.o = (nn.Linear(d, d) for _ in range(4))
        self.ff = nn.Sequential(nn.Linear(d, 64), nn.GELU(), nn.Linear(64, d))

    def forward(self, ids):
        x = self.tok(ids) + self.pos
        h = self.n1(x)
        a = self.attention(*(heads(p(h), 4) for p in (self.q, self.k, self.v)))
        x = x + self.o(a.transpose(1, 2).flatten(2))
        return self.n3(x + self.ff(self.n2(x)))


class Partial(nn.Module):
    """linear layers split by cumsum and erf, which the delegates do not take; int64 argmax output"""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(12, 16), nn.Linear(16, 6)

    def forward(self, x):
        h = F.relu(self.a(x))
        y = torch.sigmoid(self.b(torch.erf(h.cumsum(-1) * 0.2) + h))
        return y, y.argmax(-1)


class FlatConv(nn.Module):
    """conv, relu, flatten of a full feature map, linear; exported with a dynamic batch of 1..8"""

    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 3, 2, 1), nn.Linear(4 * 4 * 3, 5)

    def forward(self, x):
        return self.fc(F.relu(self.conv(x)).flatten(1))


class Counter(nn.Module):
    """mutable buffer with a stored initial value, incremented on every call"""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor([10.0, 20.0, 30.0]))

    def forward(self, x):
        self.count.add_(1)
        return x * self.count


class KVCache(nn.Module):
    """one decode step of attention over a KV cache (mutable buffers with no stored value: start at zero)"""

    def __init__(self, d=8, n=6):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(d, d) for _ in range(3))
        self.register_buffer("kc", torch.zeros(n, d))
        self.register_buffer("vc", torch.zeros(n, d))
        self.register_buffer("slots", torch.arange(n))

    def forward(self, x, pos):
        self.kc[pos] = self.k(x)
        self.vc[pos] = self.v(x)
        s = (self.q(x) @ self.kc.T).masked_fill(self.slots > pos, -1e4)
        return s.softmax(-1) @ self.vc


class Dtypes(nn.Module):
    """uint8, int8, int32, bool, half and float inputs, constants and outputs; integer wrap-around"""

    def __init__(self):
        super().__init__()
        for name, dt in {
            "u": torch.uint8,
            "i": torch.int8,
            "w": torch.int32,
            "h": torch.half,
            "f": torch.float,
        }.items():
            self.register_buffer(name, torch.tensor([1, 2, 3, 100]).to(dt))
        self.register_buffer("b", torch.tensor([True, False, True, False]))

    def forward(self, u, i, w, b, h, f):
        return (
            u + self.u,
            i * self.i,
            w - self.w,
            torch.logical_and(b, self.b),
            h * self.h,
            torch.where(b, f / self.f, u.float()),
        )


class ChannelsLast(nn.Module):
    """conv and relu on a channels-last input: tensors with dim_order (0,2,3,1)"""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 3, padding=1).to(memory_format=torch.channels_last)

    def forward(self, x):
        return F.relu(self.conv(x))


class Branch(nn.Module):
    """torch.cond on the sign of a sum: jump and move instructions"""

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda t: t * 2.0, lambda t: t - 1.0, (x,))


def two_methods():
    shared = nn.Linear(8, 4)
    return {
        "encode": nn.Sequential(nn.Linear(16, 8), nn.ReLU(), shared),
        "project": nn.Sequential(shared, nn.Sigmoid()),
    }


def dtype_inputs():
    def ints(lo, hi, dt):
        return torch.randint(lo, hi, (3, 4)).to(dt)

    return [
        (
            ints(100, 256, torch.uint8),
            ints(-128, 128, torch.int8),
            ints(-(2**30), 2**30, torch.int32),
            torch.randn(3, 4) > 0,
            torch.randn(3, 4).half(),
            torch.randn(3, 4),
        )
    ]


def cases():
    image, row = one((1, 3, 24, 32)), one((2, 16))
    for low in ("portable", "xnnpack", "vulkan"):
        yield Case(f"arith_{low}", Arith, one((3, 4), (3, 4)), low)
        yield Case(f"mlp_{low}", MLP, row, low)
        yield Case(f"cnn_{low}", CNN, image, low)
        yield Case(f"mobile_{low}", Mobile, one((1, 8, 10, 12)), low)
        yield Case(f"encoder_{low}", Encoder, ids(50, 12), low)
        yield Case(
            f"dynbatch_{low}",
            FlatConv,
            lambda: [(torch.randn(n, 3, 8, 6),) for n in (3, 1, 8)],
            low,
            dynamic=({0: Dim("batch", min=1, max=8)},),
        )
    yield Case(
        "encoder_sdpa_xnnpack",
        lambda: Encoder(F.scaled_dot_product_attention),
        ids(50, 12),
        "xnnpack",
        "uses F.scaled_dot_product_attention, as library models do",
    )
    for low in ("xnnpack", "vulkan"):
        yield Case(f"partial_{low}", Partial, one((4, 12)), low)
    yield Case(
        "multimethod_xnnpack",
        two_methods,
        lambda: [("encode", (torch.randn(2, 16),)), ("project", (torch.randn(3, 8),))],
        "xnnpack",
        "two methods sharing a weight, and a constant method that returns the int 4; no 'forward'",
        constants={"get_width": 4},
    )
    yield Case(
        "counter_portable", Counter, lambda: [(torch.randn(3),) for _ in range(3)], "portable", initialized=["count"]
    )
    yield Case(
        "kvcache_xnnpack", KVCache, lambda: [(torch.randn(1, 8), torch.tensor([p])) for p in range(4)], "xnnpack"
    )
    yield Case("fp16_xnnpack", CNN, image, "xnnpack", "half weights, inputs and outputs", 1e-2, dtype=torch.half)
    yield Case(
        "fp16_vulkan",
        MLP,
        row,
        "vulkan",
        "force_fp16: float at the boundary, half inside",
        2e-3,
        vulkan={"force_fp16": True},
    )
    yield Case(
        "int8_xnnpack",
        CNN,
        image,
        "xnnpack",
        "PT2E static int8, per-channel weights",
        2e-2,
        quantize=xnnpack_pt2e(is_per_channel=True),
    )
    for low in ("portable", "xnnpack"):
        yield Case(f"external_{low}", MLP, row, low, "weights in a .ptd", external=True)
    yield Case("dtypes_portable", Dtypes, dtype_inputs, "portable", tolerance=1e-3)
    yield Case(
        "channelslast_portable",
        ChannelsLast,
        lambda: [(torch.randn(1, 3, 6, 7).contiguous(memory_format=torch.channels_last),)],
        "portable",
        "the .npz arrays are in logical NCHW order",
    )
    yield Case("cond_portable", Branch, lambda: [(torch.randn(2, 3).abs(),), (-torch.randn(2, 3).abs(),)], "portable")
    yield Case(
        "device_xnnpack",
        MLP,
        row,
        "xnnpack",
        "unedited exporter output; the XNNPACK partitioner was given the "
        "compile spec target_device=cuda:1, an artificial pairing that makes the exporter write device "
        "annotations and host/device copies",
        device=b"cuda:1",
    )
