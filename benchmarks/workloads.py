"""The models and data that the benchmarks train."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH_SIZE = 64
THREE = ("mlp", "cnn", "transformer")

Data = tuple[Tensor, Tensor] | list[tuple[Tensor, Tensor]]  # Whole columns, or batches.


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2)
    )


def cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


class PatchTransformer(nn.Module):
    """Forecasts 96 values from 41 patches of 16."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.embed = nn.Linear(16, 16)
        self.position = nn.Parameter(0.02 * torch.randn(41, 16))
        layer = nn.TransformerEncoderLayer(16, 4, 128, dropout, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.head = nn.Linear(41 * 16, 96)

    def forward(self, patches: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(patches) + self.position).flatten(1))


def classes(shape: tuple[int, ...], count: int, rows: int) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(rows, *shape)
    return inputs, (inputs.flatten(1) @ torch.randn(inputs[0].numel(), count)).argmax(1)


def series(rows: int) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, 41, 16), torch.randn(rows, 96)


def batch_count(data: Data) -> int:
    return len(data) if isinstance(data, list) else len(data[0]) // BATCH_SIZE


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor]
    data: Callable[[], Data]


WORKLOADS = {
    "mlp": Workload(mlp, F.cross_entropy, partial(classes, (32,), 2, 32_000)),
    "cnn": Workload(cnn, F.cross_entropy, partial(classes, (1, 28, 28), 10, 1_920)),
    "transformer": Workload(partial(PatchTransformer, 0.3), F.mse_loss, partial(series, 640)),
    "transformer-no-dropout": Workload(
        partial(PatchTransformer, 0.0), F.mse_loss, partial(series, 640)
    ),
}
