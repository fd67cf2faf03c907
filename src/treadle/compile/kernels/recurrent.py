"""`nn.LSTM`, `nn.GRU` and `nn.RNN` as loops over a compiled cell, for compiled steps on a CPU.

torch would unroll the sequence, so that a compile grows with its length. Here the loop over time
holds only what depends on the step before: one matmul and the gates. The input projection and each
weight's gradient are single matmuls over all steps. Some LSTMs are left to oneDNN.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.compile.kernels import onednn_lstm, packed_sequences
from treadle.compile.kernels.scan import Stepped, scan, step

aten = torch.ops.aten


def _layers(
    cell: str,
    inputs: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool = False,
    batch_sizes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Decompose `aten.lstm`, `aten.gru`, `aten.rnn_tanh` or `aten.rnn_relu`."""
    exact = inputs.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")
    if not (exact and inputs.is_cpu):
        raise NotImplementedError("a recurrent layer compiles only in float32 or float64, on a CPU")
    initial = [initial] if isinstance(initial, Tensor) else initial
    directions = 1 + bidirectional
    share = len(weights) // (layers * directions)
    x = inputs.transpose(0, 1) if batch_first else inputs
    finals, present = [], None
    for layer in range(layers):
        x = F.dropout(x, dropout) if layer and dropout and training else x.contiguous()
        if batch_sizes is not None:
            present = packed_sequences.presence(batch_sizes, initial[0].shape[1])
            x = packed_sequences.padded(x, batch_sizes, initial[0].shape[1])
        outputs = []
        for direction in range(directions):
            at = layer * directions + direction
            of_input, of_hidden, *more = weights[at * share : (at + 1) * share]
            bias = more.pop(0) if biased else None
            if biased and cell != "gru":  # A GRU's reset gate scales its second bias.
                bias = bias + more.pop(0)  # type: ignore[operator]
            state = [each[at] for each in initial]
            usual = cell == "lstm" and biased and not more and present is None
            if usual and onednn_lstm.is_quicker(x, of_hidden):
                given = x, of_input, of_hidden, bias, *state
                output, *final = onednn_lstm.Layer.apply(bool(direction), *given)
            else:
                output, *final = _Recurrence.apply(
                    cell, bool(direction), present, F.linear(x, of_input, bias), of_hidden,
                    more[0] if more else None, *state,
                )  # fmt: skip
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
        if batch_sizes is not None:
            x = x[packed_sequences.places(batch_sizes, inputs.shape[0])]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


def _packed(cell: str, data: Tensor, batch_sizes: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return _layers(cell, data, *others, batch_sizes=batch_sizes)  # type: ignore[misc]


_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
OVERRIDES: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, cell).input: partial(_layers, cell) for cell in _CELLS},
    **{getattr(aten, cell).data: partial(_packed, cell) for cell in _CELLS},
}


class _Recurrence(torch.autograd.Function):
    """One direction of one layer, from its projected inputs, `(steps, samples, gates)`.

    `extra` is a GRU's hidden bias or an LSTM's projection, if there is one. `present` masks the
    steps that a packed sequence lacks.
    """

    @staticmethod
    def forward(
        ctx: Any, cell: str, reverse: bool, present: Tensor | None, inputs: Tensor, weight: Tensor,
        extra: Any, *state: Any,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ctx.cell, ctx.reverse = cell, reverse
        constants = [each.t().contiguous() for each in (weight, extra) if each is not None]
        final, (output, *saved) = scan(cell, state, [inputs], constants, reverse, present)
        ctx.save_for_backward(present, weight, extra, *saved)
        return output, *final

    @staticmethod
    def backward(ctx: Any, of_output: Tensor, *of_final: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("a recurrent layer's second derivative does not compile")
        present, weight, extra, before, *saved = ctx.saved_tensors
        projects = ctx.cell == "lstm" and extra is not None
        constants = [weight, extra] if projects else [weight]
        sequences = [of_output, before, *saved]
        of_state, (of_gates, *more) = scan(
            f"{ctx.cell}_backward", of_final, sequences, constants, not ctx.reverse, present
        )
        of_inputs, of_extra = more[0] if ctx.cell == "gru" else of_gates, None
        if projects:
            of_extra = _weight_gradient(*more)
        elif extra is not None:
            of_extra = of_gates.sum((0, 1))
        return None, None, None, of_inputs, _weight_gradient(of_gates, before), of_extra, *of_state


def _weight_gradient(of_outputs: Tensor, inputs: Tensor) -> Tensor:
    return of_outputs.flatten(0, 1).T @ inputs.flatten(0, 1)


# A forward step emits its output, the hidden state before it, and what else its backward step
# reads. That one emits first the gradient of `hidden @ weight`. It computes the gates again, which
# takes less time than to write and read them.


def _lstm_gates(cell: Tensor, summed: Tensor) -> tuple[Tensor, ...]:
    i, f, g, o = summed.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return i, f, g, o, cell, cell.tanh()


@step
def lstm(hidden: Tensor, cell: Tensor, inputs: Tensor, weight: Tensor, *project: Tensor) -> Stepped:
    summed = inputs + hidden @ weight
    *_, o, new_cell, squashed = _lstm_gates(cell, summed)
    output = (o * squashed) @ project[0] if project else o * squashed
    return [output, new_cell], [output, hidden, cell, summed]


@step
def lstm_backward(of_hidden: Tensor, of_cell: Tensor, of_output: Tensor, *given: Tensor) -> Stepped:
    _, cell, summed, weight, *project = given
    i, f, g, o, _, squashed = _lstm_gates(cell, summed)
    of_output = of_hidden + of_output
    of_gated = of_output @ project[0] if project else of_output
    of_cell = of_cell + of_gated * o * (1 - squashed * squashed)
    parts = [
        of_cell * g * (i * (1 - i)),
        of_cell * cell * (f * (1 - f)),
        of_cell * i * (1 - g * g),
        of_gated * squashed * (o * (1 - o)),
    ]
    of_gates = torch.cat(parts, 1)
    return [of_gates @ weight, of_cell * f], [of_gates, of_output, o * squashed]


@step
def gru(hidden: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Stepped:
    r, z, n = inputs.chunk(3, 1)
    to_r, to_z, to_n = (hidden @ weight if bias is None else hidden @ weight + bias).chunk(3, 1)
    r, z = (r + to_r).sigmoid(), (z + to_z).sigmoid()
    n = (n + r * to_n).tanh()
    output = (hidden - n) * z + n
    return [output], [output, hidden, r, z, n, to_n]


@step
def gru_backward(of_hidden: Tensor, of_output: Tensor, *given: Tensor) -> Stepped:
    hidden, r, z, n, to_n, weight = given
    of_output = of_hidden + of_output
    of_n = of_output * (1 - z) * (1 - n * n)
    of_r, of_z = of_n * to_n * (r * (1 - r)), of_output * (hidden - n) * (z * (1 - z))
    of_gates = torch.cat([of_r, of_z, of_n * r], 1)
    return [of_gates @ weight + of_output * z], [of_gates, torch.cat([of_r, of_z, of_n], 1)]


@step
def rnn_tanh(hidden: Tensor, inputs: Tensor, weight: Tensor) -> Stepped:
    output = (inputs + hidden @ weight).tanh()
    return [output], [output, hidden, 1 - output * output]


@step
def rnn_tanh_backward(of_hidden: Tensor, of_output: Tensor, *given: Tensor) -> Stepped:
    _, slope, weight = given
    of_gates = (of_hidden + of_output) * slope
    return [of_gates @ weight], [of_gates]


@step
def rnn_relu(hidden: Tensor, inputs: Tensor, weight: Tensor) -> Stepped:
    output = (inputs + hidden @ weight).relu()
    return [output], [output, hidden, output <= 0]


@step
def rnn_relu_backward(of_hidden: Tensor, of_output: Tensor, *given: Tensor) -> Stepped:
    _, off, weight = given
    of_gates = (of_hidden + of_output).masked_fill(off, 0)
    return [of_gates @ weight], [of_gates]
