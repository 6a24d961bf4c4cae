"""Train a tiny transformer to sort ten digits, and export it for XNNPACK as sort.pte.

This needs torch and ExecuTorch. Running the result needs neither:

    devfw run examples/sort.pte --input examples/digits.npy
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

HERE = Path(__file__).parent
LENGTH, WIDTH, STEPS = 10, 32, 4000


class Sorter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits = nn.Embedding(10, WIDTH)
        self.places = nn.Parameter(torch.randn(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 10)

    def scores(self, digits: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.digits(digits) + self.places))

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        return self.scores(digits).argmax(-1)


def batch(size: int) -> torch.Tensor:
    """Rows with few distinct digits are rare by chance, so each row has its own odds."""
    odds = (torch.randn(size, 10) * torch.rand(size, 1) * 2).exp()
    return torch.multinomial(odds, LENGTH, replacement=True)


def train() -> Sorter:
    model = Sorter()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)
    for _ in range(STEPS):
        digits = batch(128)
        optimizer.zero_grad()
        F.cross_entropy(model.scores(digits).flatten(0, 1), digits.sort().values.flatten()).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def main() -> None:
    torch.manual_seed(0)
    model = train()
    fresh = batch(10_000)
    print(f"{(model(fresh) == fresh.sort().values).all(1).float().mean():.2%} of 10,000 new rows are sorted rightly")
    example = np.array([[3, 1, 4, 1, 5, 9, 2, 6, 5, 3]], np.int64)
    exported = torch.export.export(model, (torch.from_numpy(example),))
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    (HERE / "sort.pte").write_bytes(lowered.to_executorch().buffer)
    np.save(HERE / "digits.npy", example)


if __name__ == "__main__":
    main()
