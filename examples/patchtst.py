"""A small forecaster after PatchTST (Nie et al., 2023).

Each channel is cut into patches and encoded on its own, by a transformer that all channels share.
Unlike the paper's, the forecasting head reads each patch beside its encoding, since so narrow an
encoder drops detail in pretraining that a forecast needs.
"""

import torch
from torch import Tensor, nn

import treadle as td

PATCH_LENGTH = 16
WIDTH = 16
HEADS = 4
HIDDEN = 32
LAYERS = 1
DROPOUT = 0.2


class Encoder(nn.Module):
    """Turns `(batch, time, channels)` into `(batch, channels, patches, WIDTH)`."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.patches = td.Patches(PATCH_LENGTH)
        self.embed = nn.Linear(PATCH_LENGTH, WIDTH)
        self.position = nn.Parameter(0.02 * torch.randn(self.patches.count(length), WIDTH))
        self.dropout = nn.Dropout(DROPOUT)
        options = {"batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, DROPOUT, "gelu", **options)
                for _ in range(LAYERS)
            )
        )

    def forward(self, series: Tensor) -> Tensor:
        tokens = self.dropout(self.embed(self.patches(series)) + self.position)
        return self.layers(tokens.flatten(0, 1)).reshape(tokens.shape)


class Forecaster(nn.Module):
    """Forecasts `horizon` rows from `length`."""

    def __init__(self, length: int, horizon: int) -> None:
        super().__init__()
        self.encoder = Encoder(length)
        self.head = nn.Linear(len(self.encoder.position) * (WIDTH + PATCH_LENGTH), horizon)

    def forward(self, series: Tensor) -> Tensor:
        features = torch.cat([self.encoder(series), self.encoder.patches(series)], 3)
        return self.head(features.flatten(2)).mT


class Reconstructor(nn.Module):
    """Reconstructs each patch of its input from that patch's encoding."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.encoder = Encoder(length)
        self.head = nn.Linear(WIDTH, PATCH_LENGTH)

    def forward(self, series: Tensor) -> Tensor:
        return self.head(self.encoder(series)).flatten(2).mT


def forecaster(length: int, horizon: int) -> nn.Module:
    return td.RevIN(Forecaster(length, horizon))


def reconstructor(length: int) -> nn.Module:
    return td.RevIN(Reconstructor(length))
