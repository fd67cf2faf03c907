"""Packed sequences in operations that can be traced.

torch's own read each length in C++ or in Python. Here only the numbers of steps and of rows leave
a tensor, as sizes that depend on the data.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from treadle.compile.internals.substitutes import require, weights_of


def presence(batch_sizes: Tensor, samples: int) -> Tensor:
    """Return whether each sample has each step, as `(steps, samples, 1)`."""
    return torch.arange(samples)[:, None] < batch_sizes[:, None, None]


def padded(data: Tensor, batch_sizes: Tensor, samples: int, fill: float = 0.0) -> Tensor:
    """Spread packed rows over `(steps, samples, ...)`."""
    present = presence(batch_sizes, samples)[..., 0]
    rows = (batch_sizes.cumsum(0) - batch_sizes)[:, None] + torch.arange(samples)
    found = data[torch.where(present, rows, 0)]
    return found.masked_fill(~present[(..., *[None] * (data.ndim - 1))], fill)


def places(batch_sizes: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Return the step and the sample of each packed row."""
    ends, row = batch_sizes.cumsum(0), torch.arange(rows)
    step = torch.searchsorted(ends, row, right=True)
    return step, row - (ends - batch_sizes)[step]


def _pack(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> rnn.PackedSequence:
    input = input.transpose(0, 1) if batch_first else input
    lengths, order = (lengths if torch.is_tensor(lengths) else torch.tensor(lengths)).long(), None
    require(lengths.ndim == 1 and lengths.shape[0] == input.shape[1])
    if not enforce_sorted:
        lengths, order = torch.sort(lengths, descending=True)
    valid = (lengths[:-1] >= lengths[1:]).all() & (lengths[-1] > 0) & (lengths[0] <= len(input))
    steps = _size(lengths[0])
    # Later code may equate `steps` with an input's size, and Inductor then drops its assertions.
    rows = _size(lengths.sum() * (valid & (lengths[0] == steps)))
    batch_sizes: Any = (torch.arange(steps)[:, None] < lengths).sum(1)
    batch_sizes.samples = input.shape[1]  # Its first number, which the trace would not know.
    step, sample = places(batch_sizes, rows)
    data = input[step, sample if order is None else order[sample]]
    return rnn.PackedSequence(data, batch_sizes, order)


def _pad(
    sequence: rnn.PackedSequence, batch_first: bool = False, padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    data, batch_sizes, _, unsorted = sequence
    samples = _samples(sequence)
    if total_length is not None:
        require(total_length >= batch_sizes.shape[0])
        batch_sizes = batch_sizes.new_zeros(total_length).index_copy(
            0, torch.arange(batch_sizes.shape[0]), batch_sizes
        )
    output = padded(data, batch_sizes, samples, padding_value)
    lengths = presence(batch_sizes, samples).sum((0, 2))
    output = output.transpose(0, 1) if batch_first else output
    if unsorted is None:
        return output, lengths
    return output.index_select(0 if batch_first else 1, unsorted), lengths[unsorted]


def _forward(layer: nn.RNNBase, input: rnn.PackedSequence, hx: Any = None) -> Any:
    data, batch_sizes, order, unsorted = input
    weights, lstm = weights_of(layer), layer.mode == "LSTM"
    layer.check_input(data, batch_sizes)
    first = layer.num_layers * (1 + layer.bidirectional), _samples(input)
    widths = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + lstm]
    if hx is None:
        state = [data.new_zeros(*first, width) for width in widths]
    else:
        hx = layer.permute_hidden(hx, order)
        state = hx if lstm else [hx]
        for each, width in zip(state, widths, strict=True):
            for size, expected in zip(each.shape, (*first, width), strict=True):
                require(size == expected)
    output, *final = getattr(torch, layer.mode.lower())(
        data, batch_sizes, state if lstm else state[0], weights, layer.bias, layer.num_layers,
        layer.dropout, layer.training, layer.bidirectional,
    )  # fmt: skip
    hidden: Any = tuple(final) if lstm else final[0]
    hidden = layer.permute_hidden(hidden, unsorted)
    return rnn.PackedSequence(output, batch_sizes, order, unsorted), hidden


def _samples(sequence: rnn.PackedSequence) -> int:
    if sequence.sorted_indices is not None:
        return sequence.sorted_indices.shape[0]
    sizes: Any = sequence.batch_sizes
    return sizes.samples if hasattr(sizes, "samples") else _size(sizes[0])


def _size(count: Tensor) -> int:
    size: Any = count.item()
    require(size > 0)
    return size


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    rnn.pack_padded_sequence: _pack,
    rnn.pad_packed_sequence: _pad,
    **dict.fromkeys((nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward), _forward),
}
