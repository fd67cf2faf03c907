"""A small forecaster after PatchTST (Nie et al., 2023).

Each channel is cut into patches and encoded on its own, by a transformer that all channels share.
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
        # Normalising inside the residual branches leaves a linear path from a patch to the head.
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


class PatchTST(nn.Module):
    """Forecasts `horizon` rows; or, with none, gives back its input's patches."""

    def __init__(self, length: int, horizon: int | None) -> None:
        super().__init__()
        self.encoder = Encoder(length)
        if horizon is None:
            self.head = nn.Sequential(nn.Linear(WIDTH, PATCH_LENGTH), nn.Flatten(2))
        else:
            features = self.encoder.position.numel()
            self.head = nn.Sequential(nn.Flatten(2), nn.Linear(features, horizon))

    def forward(self, series: Tensor) -> Tensor:
        return self.head(self.encoder(series)).mT


def forecaster(length: int, horizon: int) -> nn.Module:
    return td.RevIN(PatchTST(length, horizon))


def reconstructor(length: int) -> nn.Module:
    return td.RevIN(PatchTST(length, None))
