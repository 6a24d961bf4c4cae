"""What releases before 1.4 write differently. Each case is exported by the releases that it says most about."""

from importlib.metadata import version

import torch
import torch.nn.functional as F
from exporter import RELEASE, Case, one, xnnpack_pt2e
from format_cases import MLP, ChannelsLast
from torch import nn


class Indices(nn.Module):
    """int64 and int32 constants"""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)
        self.register_buffer("rows", torch.tensor([3, 0, 2]))
        self.register_buffer("narrow", torch.tensor([4, 1, 2], dtype=torch.int32))

    def forward(self, x):
        return x.index_select(0, self.rows) + self.table(self.rows) * self.table(self.narrow)


class Clamps(nn.Module):
    """each arithmetic op before a clamp"""

    def forward(self, a, b):
        return (a + b).relu(), (a - b).clamp(max=0.5), F.relu6(a * b), (a / b).clamp(-1, 2)


class Convolutions(nn.Sequential):
    """convolutions whose sizes are not multiples of 4"""

    def __init__(self):
        super().__init__(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 5, (1, 3), padding=1))


class Padded(nn.Sequential):
    """padding of a channels-last image"""

    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 1), nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(4, 2, 3))


class Transposed(nn.Module):
    """a constant that is not contiguous"""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(4, 3).t())

    def forward(self, x):
        return x * self.weight


class Cached(nn.Module):
    """attention over two caches, at a position read from a tensor"""

    def __init__(self):
        import executorch.extension.pybindings.portable_lib  # isort: skip  # noqa: F401  (the next import needs it)
        from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  (defines torch.ops.llama)

        super().__init__()
        self.register_buffer("keys", torch.zeros(1, 8, 2, 4))
        self.register_buffer("values", torch.zeros(1, 8, 2, 4))

    def forward(self, q, k, v, position):
        llama, start = torch.ops.llama, position[0].item()
        torch._check_is_size(start)
        torch._check(start < 8)
        llama.update_cache(k, self.keys, start)
        llama.update_cache(v, self.values, start)
        return llama.custom_sdpa(q, self.keys, self.values, start, None, 0.0, True)


def steps():
    return [(*(torch.randn(1, 2, heads, 4) for heads in (4, 2, 2)), torch.tensor([start])) for start in (0, 2, 4)]


def cases():
    image, suffix = one((1, 3, 6, 7)), version("executorch").partition("+")[0]
    int8 = {"quantize": xnnpack_pt2e(is_per_channel=True), "tolerance": 4e-2}
    by_name = {
        "indices_vulkan": ([(0, 4), (0, 6)], Indices, one((4, 4)), {}),
        "convolutions_vulkan": ([(0, 4)], Convolutions, image, {}),
        "convolutions_xnnpack": ([(0, 4)], Convolutions, image, int8),
        "padded_xnnpack": ([(0, 4)], Padded, image, {}),
        "channelslast_portable": (
            [(0, 4)],
            ChannelsLast,
            lambda: [(torch.randn(1, 3, 6, 7).contiguous(memory_format=torch.channels_last),)],
            {},
        ),
        "external_portable": ([(0, 6)], MLP, one((2, 16)), {"external": True}),
        "cached_vulkan": ([(0, 6), (1, 0)], Cached, steps, {}),
        "transposed_portable": ([(1, 0)], Transposed, one((3, 4)), {}),
        "clamps_vulkan": ([(1, 0)], Clamps, one((3, 4), (3, 4)), {}),
        "static_vulkan": ([(1, 0)], Convolutions, image, int8),
    }
    for name, (releases, model, calls, settings) in by_name.items():
        if RELEASE in releases:
            yield Case(f"{name}_{suffix}", model, calls, name.partition("_")[2], **settings)
