"""Non-maximum suppression. The op is defined here with torchvision's name and schema, by its plain algorithm."""

import functools

import pytest
import torch

import devfw
from tests.pytorch.checks import assert_same


def greedy(boxes, scores, threshold):
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    left, kept = scores.argsort(descending=True, stable=True), []
    while len(left):
        best, left = left[0], left[1:]
        kept.append(best.item())
        sides = torch.minimum(boxes[best, 2:], boxes[left, 2:]) - torch.maximum(boxes[best, :2], boxes[left, :2])
        common = sides.clamp(min=0).prod(1)
        left = left[~(common / (areas[best] + areas[left] - common) > threshold)]
    return torch.tensor(kept, dtype=torch.int64)


@pytest.fixture(scope="module", autouse=True)
def _op():
    if hasattr(torch.ops.torchvision, "nms"):
        yield
        return
    library = torch.library.Library("torchvision", "FRAGMENT")
    library.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    library.impl("nms", greedy, "CPU")

    @torch.library.register_fake("torchvision::nms", lib=library)
    def _(boxes, *_):
        return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)

    yield


def nms(boxes, scores):
    return torch.ops.torchvision.nms(boxes, scores, 0.4)


def detect(boxes, scores, classes):
    """A detector's last step: a threshold, and then `batched_nms`, which moves the boxes of each class apart."""
    likely = scores > 0.5
    offsets = classes.to(boxes) * (boxes.max() + 1)
    boxes, scores = boxes[likely], scores[likely]
    kept = nms(boxes + offsets[likely, None], scores)
    return boxes[kept], scores[kept]


def scattered(count, reach):
    generator = torch.Generator().manual_seed(count)
    corners, sides = torch.rand(2, count, 2, generator=generator)
    scores = torch.rand(count, generator=generator).round(decimals=2)  # Many are equal.
    return torch.cat([corners * reach, corners * reach + 5 + sides * 10], 1), scores


def chain(count):
    """Each box overlaps the next alone, so that its fate depends on every box before it."""
    steps = torch.arange(count)[:, None] * torch.tensor([1.0, 0, 1, 0])
    return steps + torch.tensor([0, 0, 3, 1.0]), -torch.arange(count).float()


@functools.cache
def program():
    count = torch.export.Dim("count", min=0)
    return devfw.export(nms, scattered(3000, 150), dynamic_shapes=({0: count}, {0: count}))


INPUTS = {
    "thousands": scattered(3000, 150),
    "crowded": scattered(257, 10),
    "chain": chain(257),
    "without area": (torch.ones(257, 4), torch.ones(257)),
    "one": scattered(1, 1),
    "none": scattered(0, 1),
}


def test_the_boxes_kept_are_those_of_the_plain_algorithm(device):
    with devfw.compile(program(), device=device, strict=True) as model:
        for boxes, scores in INPUTS.values():
            assert_same(model(boxes, scores), greedy(boxes, scores, 0.4))


def test_boxes_that_a_mask_chose(device):
    (boxes, scores), classes = scattered(40, 10), torch.arange(40) % 3
    with devfw.compile(detect, (boxes, scores, classes), device=device, strict=True) as model:
        for shift in (0, -1):
            assert_same(model(boxes, scores + shift, classes), detect(boxes, scores + shift, classes))
