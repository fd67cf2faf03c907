"""oneDNN's LSTM layer, which eager mode uses, as one operation of a compiled step.

It leaves a workspace for its backward pass, whose size no trace can know. So the graph holds a view
of its first byte, which keeps the rest alive.
"""

from typing import Any

import torch
from torch import Tensor

from treadle.compile.internals.compiler import usual_size
from treadle.compile.kernels import matmul, scan

aten = torch.ops.aten
# Up to so many multiplications in a step, a compiled loop gains by its lower overhead.
SMALL_STEP = 2**18
_LSTM = 2  # oneDNN's number for this kind of cell.


def is_quicker(inputs: Tensor, of_hidden: Tensor) -> bool:
    """Return whether it beats a compiled loop.

    A loop gains only with the matmul template, and leaves steps of middling size to one thread.
    """
    work = usual_size(inputs.shape[1] * of_hidden.numel())
    able = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
    trains = inputs.dtype == torch.float32 and torch.is_grad_enabled() and of_hidden.requires_grad
    loop_wins = matmul.blas_is_slow() and not SMALL_STEP < work <= scan.SERIAL
    return able and trains and not loop_wins


class Layer(torch.autograd.Function):
    """One direction of one layer, from its inputs, two weights, summed bias and two states."""

    @staticmethod
    def forward(ctx: Any, reverse: bool, *given: Tensor) -> tuple[Tensor, ...]:
        ctx.reverse, dense = reverse, [each.contiguous() for each in given]
        *results, workspace = torch.ops.treadle.lstm(dense, reverse)
        ctx.save_for_backward(workspace, *dense, *results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("a recurrent layer's second derivative does not compile")
        workspace, *saved = ctx.saved_tensors
        of_dense = [each.contiguous() for each in of_results]
        given = saved[:-3], saved[-3:], of_dense, workspace, ctx.reverse
        return None, *torch.ops.treadle.lstm_backward(*given)


def _operands(given: list[Tensor]) -> list[Tensor]:
    """torch takes two biases, and adds them."""
    *first, bias, hidden, cell = (each.detach().contiguous() for each in given)
    return [*first, bias, torch.zeros_like(bias), hidden, cell]


def _run(given: list[Tensor], reverse: bool) -> tuple[Tensor, ...]:
    settings: Any = reverse, [], _LSTM, given[-1].shape[1], 1, True, False, False, True
    with torch.enable_grad():  # Or it leaves no workspace.
        return aten.mkldnn_rnn_layer(*_operands(given), *settings)


def _forward(given: list[Tensor], reverse: bool) -> list[Tensor]:
    *results, workspace = _run(given, reverse)
    return [*results, workspace[:1]]


def _results(given: list[Tensor], reverse: bool) -> list[Tensor]:
    inputs, state = given[0], given[-1].shape
    results = map(inputs.new_empty, [(inputs.shape[0], *state), state, state])
    return [*results, inputs.new_empty(1, dtype=torch.uint8)]


def _backward(
    given: list[Tensor], results: list[Tensor], of_results: list[Tensor], first: Tensor,
    reverse: bool,
) -> list[Tensor]:  # fmt: skip
    size = first.untyped_storage().nbytes()
    # A hook on saved tensors may have copied the one byte.
    workspace = first.as_strided([size], [1]) if size > 1 else _run(given, reverse)[-1]
    settings: Any = reverse, _LSTM, given[-1].shape[1], 1, True, True, False, [], False
    dense = [each.contiguous() for each in results + of_results]
    found = aten.mkldnn_rnn_layer_backward(*_operands(given), *dense, *settings, workspace)
    return [*found[:4], *found[5:]]


def _gradients(given: list[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in given]


def _define(name: str, kernel: Any, example: Any) -> None:
    """The checks that `custom_op` makes at each call would cost more than the step saves."""
    torch.library.define(name, torch.library.infer_schema(kernel, mutates_args=()))
    torch.library.impl(name, "cpu", kernel)
    torch.library.register_fake(name, example)


_define("treadle::lstm", _forward, _results)
_define("treadle::lstm_backward", _backward, _gradients)
