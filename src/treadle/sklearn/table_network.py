"""`TableNetwork`, the estimators' default for a table.

Its embeddings of numbers are those of TabM (piecewise-linear; Gorishniy et al., 2025) and RealMLP
(periodic; Holzmüller et al., 2024). The constants were chosen as `benchmarks/tables.py` describes.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from treadle.optim import checks
from treadle.sklearn.modules import GAIN_SPEED
from treadle.sklearn.scaling import sample_of

# Under Adam, a constant factor on a parameter acts as a factor on its learning rate.
BIN_SPEED, FREQUENCY_SPEED = 0.05, 30
# A table with more columns of numbers than this gets no embedding of them.
MOST_EMBEDDED = 128


class NumberEmbedding(nn.Module):
    """Embeds each column as a piecewise-linear function of it, plus waves of learned frequencies.

    The bins resolve thresholds and single values. The waves resolve fine detail, as of a map.

    Args:
        numbers: Training rows, of shape `(rows, columns)`.
        size: The outputs for each column.
        detail: A factor on the waves, and on their initial frequencies.
        weights: The weight of each row.
    """

    starts: Tensor
    slopes: Tensor
    means: Tensor
    phases: Tensor

    def __init__(
        self, numbers: NDArray[Any], size: int, detail: float, weights: NDArray[Any] | None
    ) -> None:
        super().__init__()
        self.detail = detail
        sample, weights = sample_of(numbers, weights)
        table = sample.T.astype(np.float32)
        columns = len(table)
        bins, waves = _share(768, columns, 6, 48), _share(256, columns, 2, 16)
        starts, slopes, means = np.zeros((3, columns, bins, 1))
        for at, column in enumerate(table):
            # Quantiles of the distinct values, so that a frequent one does not use up the bins.
            cuts = np.quantile(np.unique(column), np.linspace(0, 1, bins + 1), method="nearest")
            for place, (low, high) in enumerate(pairwise(np.unique(cuts))):
                starts[at, place], slopes[at, place] = low, 1 / (high - low)
                filled = np.average(column.clip(low, high) - low, weights=weights)
                means[at, place] = filled / (high - low)
        for name, values in {"starts": starts, "slopes": slopes, "means": means}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.get_default_dtype()))
        self.register_buffer("phases", math.tau * torch.rand(columns, waves, 1))
        self.frequencies = nn.Parameter(detail * torch.randn(columns, waves, 1))
        self.bin_weights = nn.Parameter(torch.zeros(columns, size, bins))
        self.wave_weights = nn.Parameter(torch.empty(columns, size, waves).uniform_(-0.25, 0.25))

    def forward(self, numbers: Tensor) -> Tensor:
        columns = numbers.T[:, None].contiguous()  # (columns, 1, rows)
        bins = ((columns - self.starts) * self.slopes).clamp(0, 1) - self.means
        waves = torch.addcmul(self.phases, FREQUENCY_SPEED * self.frequencies, columns).cos()
        embedded = (BIN_SPEED * self.bin_weights) @ bins + (self.detail * self.wave_weights) @ waves
        return embedded.flatten(0, 1).T


class TableNetwork(nn.Module):
    """An ensemble of small MLPs, its heads, on shared embeddings of a table's columns.

    The wider the table, the smaller its embeddings and the fewer the heads, to bound the cost.

    Args:
        features: The training rows: scaled numbers, then a column of indices for each category.
        category_counts: The categories in each of those columns. Index -1 stands for any other.
        n_outputs: The size of the output layer.
        width: The units in each hidden layer of a head.
        depth: The number of hidden layers.
        dropout: The dropout probability after each hidden layer.
        detail: The strongest periodic embedding. It grows to that with the rows, from 0.1.
        heads: How many MLPs to average. By default 8, or as few as 2.
        row_weights: The weight of each row of `features`.

    >>> features = torch.tensor([[0.5, 0], [-0.5, 1], [0.0, -1]])
    >>> TableNetwork(features.numpy(), [2], 4, dropout=0.1, detail=0.3)(features).shape
    torch.Size([3, 4])
    """

    offsets: Tensor

    def __init__(
        self,
        features: NDArray[Any],
        category_counts: Sequence[int],
        n_outputs: int,
        *,
        width: int = 64,
        depth: int = 3,
        dropout: float,
        detail: float,
        heads: int | None = None,
        row_weights: NDArray[Any] | None = None,
    ) -> None:
        super().__init__()
        self.dropout = checks.number("dropout", dropout, high=1)
        self.n_numbers = inputs = features.shape[1] - len(category_counts)
        size = _share(160, features.shape[1], 2, 6)
        self.numbers = self.categories = None
        if 0 < self.n_numbers <= MOST_EMBEDDED:
            supported = max(math.sqrt(len(features)) / 400, 0.1)
            detail = min(supported, checks.number("detail", detail))
            self.numbers = NumberEmbedding(features[:, : self.n_numbers], size, detail, row_weights)
            inputs += size * self.n_numbers
        if category_counts:
            ends = torch.tensor([0, *(count + 1 for count in category_counts)]).cumsum(0)
            self.register_buffer("offsets", ends[:-1] + 1)
            self.categories = nn.Parameter(torch.zeros(int(ends[-1]), size))
            inputs += size * len(category_counts)

        heads = _share(2048, inputs + n_outputs, 2, 8) if heads is None else heads
        self.gain = nn.Parameter(torch.zeros(checks.count("heads", heads, low=1), 1, inputs))
        hidden = [checks.count("width", width, low=1)] * checks.count("depth", depth)
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in pairwise([inputs, *hidden, n_outputs]):
            bound = math.sqrt(3 / fan_in)
            self.weights.append(torch.empty(heads, fan_in, fan_out).uniform_(-bound, bound))
            self.biases.append(torch.empty(heads, 1, fan_out).uniform_(-bound, bound))

    def each_head(self, features: Tensor) -> Tensor:
        """Return the heads' outputs, of shape `(heads, rows, n_outputs)`."""
        parts = [features[:, : self.n_numbers]]
        if self.numbers is not None:
            parts.append(self.numbers(parts[0]))
        if self.categories is not None:
            indices = features[:, self.n_numbers :].long() + self.offsets
            parts.append(F.embedding(indices, self.categories).flatten(1))
        hidden = torch.cat(parts, 1) * (1 + GAIN_SPEED * self.gain)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if layer:
                hidden = F.silu(hidden)
            if layer and self.training and self.dropout:
                # Random numbers are slow, and the heads' units are unrelated, so one mask serves.
                hidden = hidden * F.dropout(torch.ones_like(hidden[0]), self.dropout)
            hidden = torch.baddbmm(bias, hidden, weight)
        return hidden

    def forward(self, features: Tensor) -> Tensor:
        return self.each_head(features).mean(0)


def _share(total: int, among: int, low: int, high: int) -> int:
    return min(max(total // among, low), high)
