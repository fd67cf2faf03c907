"""PatchTST (Nie et al., 2023), in the size that the paper uses for ETTh1.

Each channel is cut into patches and encoded on its own, by a transformer that all channels share.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import treadle as td

LAYERS, WIDTH, HEADS, HIDDEN = 3, 16, 4, 128


class Layer(nn.Module):
    """A post-norm transformer layer, with BatchNorm in place of LayerNorm."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.project, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Dropout(dropout), nn.Linear(HIDDEN, WIDTH)
        )
        self.first_norm, self.second_norm = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.project(tokens).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = self.first_norm((tokens + self.dropout(self.merge(attended))).mT).mT
        return self.second_norm((tokens + self.dropout(self.feed_forward(tokens))).mT).mT


class Encoder(nn.Module):
    """Turns `(batch, length, channels)` into `(batch, channels, patches, WIDTH)`.

    Where patches overlap, the last value is repeated for one more stride, as in the paper.
    """

    def __init__(self, length: int, patch: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.padding = stride if stride < patch else 0
        self.patches, self.embed = td.Patches(patch, stride), nn.Linear(patch, WIDTH)
        count = self.patches.count(length + self.padding)
        self.position = nn.Parameter(torch.empty(count, WIDTH).uniform_(-0.02, 0.02))
        self.layers = nn.Sequential(nn.Dropout(dropout), *(Layer(dropout) for _ in range(LAYERS)))

    def forward(self, series: Tensor) -> Tensor:
        series = torch.cat([series, series[:, -1:].expand(-1, self.padding, -1)], 1)
        tokens = self.embed(self.patches(series)) + self.position
        return self.layers(tokens.flatten(0, 1)).reshape(tokens.shape)


class Forecaster(nn.Module):
    """Forecasts `horizon` rows from all patches' encodings."""

    def __init__(self, encoder: Encoder, horizon: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.position.numel(), horizon)

    def forward(self, series: Tensor) -> Tensor:
        return self.head(self.encoder(series).flatten(2)).mT


class Reconstructor(nn.Module):
    """Reconstructs each patch from its encoding. The oldest rows, in no patch, come out as zero."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(WIDTH, encoder.embed.in_features)

    def forward(self, series: Tensor) -> Tensor:
        rows = self.head(self.encoder(series)).flatten(2)
        return F.pad(rows, (series.shape[1] - rows.shape[2], 0)).mT
