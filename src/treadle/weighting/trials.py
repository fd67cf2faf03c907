"""Call a loss on a real batch and on its parts, undoing each call, for `rules` to compare."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.data.batch_ops import take
from treadle.data.counting import units_in
from treadle.internals.interception import AfterDraws, nodes_of
from treadle.nested import leaves
from treadle.undo import Undo
from treadle.weighting.counts import Counts
from treadle.weighting.terms import Terms, terms_of


class Call(NamedTuple):
    """The loss of some of a batch's samples, with its counts, gradients, nodes and terms."""

    samples: int
    loss: Tensor
    counts: Counts
    gradients: Sequence[Tensor]
    nodes: set[Any]
    terms: Terms


class Trials:
    """Calls `function` on a batch and its parts. A sample gets the same random numbers in each.

    Args:
        most: The most samples to use.
        undo: Restores what each call changes.
        inputs: The tensors whose gradients are compared.
        drop_activations: Whether to save no activations for backward, since they may not fit.

    Attributes:
        calls: Triples of the call on some samples and the calls on their two parts. It is empty
            if the function only works on a whole batch.
        pure: Whether no call changed any state or drew a random number.
        drew_apart: Whether some random numbers could not be matched to samples.
    """

    def __init__(
        self, function: Callable[[Any], Tensor], batch: Any, samples: int, most: int, undo: Undo,
        inputs: Sequence[Tensor] = (), drop_activations: bool = False,
    ) -> None:  # fmt: skip
        self._function, self._batch, self._samples = function, batch, samples
        self._undo, self._inputs, self._drop_activations = undo, inputs, drop_activations
        self._draws: list[Tensor | None] = []
        self.calls: list[tuple[Call, Call, Call]] = []
        self.pure, self.drew_apart = True, False

        rows = list(range(min(units_in(samples), most)))
        third = math.ceil(len(rows) / 3)
        # A lone sample is taken twice. On large parts alone, RMSE would look like a mean.
        cuts = [(rows[:third], rows[third:] or [0])] + [([0], [1])] * (len(rows) > 2)
        self._first: Call | None = None
        self._whole = cuts[0][0] + cuts[0][1]
        with warnings.catch_warnings(action="ignore"), suppress(Exception):
            whole = self._first = self._call(self._whole)
            for first, second in cuts:
                with suppress(Exception):  # The user's code need not work on so few samples.
                    both = whole if first + second == self._whole else self._call(first + second)
                    self.calls.append((both, self._call(first), self._call(second)))

    def by_position(self) -> bool | None:
        """Return whether the samples' order matters, or `None` if it cannot be changed."""
        if self._first is None:
            return None
        rows = self._whole
        moved = [*rows[1:-1], rows[0], rows[-1]] if len(rows) > 2 else rows[::-1]
        with warnings.catch_warnings(action="ignore"), suppress(Exception):
            same = self._call(moved).loss.isclose(self._first.loss, rtol=1e-3)
            return not (same or self.drew_apart)
        return True

    def constants(self) -> list[float]:
        """Return the batch's scalars, which are the same in its parts."""
        found = leaves(self._batch, (Tensor, int, float))
        return [float(each) for each in found if not isinstance(each, Tensor) or not each.ndim]

    def _call(self, rows: list[int]) -> Call:
        earlier = iter(self._draws)

        def on_draw(drawn: Any) -> None:
            if rows is self._whole:
                self._draws.append(drawn.clone() if isinstance(drawn, Tensor) else None)
            else:
                self.drew_apart |= not self._replay(drawn, next(earlier, None), rows)

        with self._undo.trial(), torch.inference_mode(False), torch.enable_grad():
            batch = take(self._batch, rows, self._samples)
            with (
                no_saved_activations() if self._drop_activations else nullcontext(),
                AfterDraws(on_draw),
                Counts(keep=True) as counts,
            ):
                loss = self._function(batch)
            self.drew_apart |= self._undo.drew(torch_too=False)
            self.pure = self.pure and not (self._undo.drew() or self._undo.changed())
            terms = terms_of(loss, counts)
            if self._inputs and loss.requires_grad:
                gradients = torch.autograd.grad(loss, self._inputs, materialize_grads=True)
            else:
                gradients = tuple(map(torch.zeros_like, self._inputs))
        return Call(len(rows), loss, counts, gradients, nodes_of(loss), terms)

    def _replay(self, drawn: Any, first: Tensor | None, rows: list[int]) -> bool:
        """Overwrite `drawn` with these rows of the first call's draw. Return whether it could."""
        if first is None or not isinstance(drawn, Tensor):
            return False
        count = len(self._whole)
        if first.dtype == torch.int64 and first.ndim and first.max() < count:
            return False  # They may be sample indices, as in a shuffle.
        if drawn.shape != first.shape and first.ndim and len(first) % count == 0:
            first = first.unflatten(0, (count, -1))[rows].flatten(0, 1)
        if drawn.shape == first.shape:
            drawn.copy_(first)
        return drawn.shape == first.shape


def no_saved_activations() -> AbstractContextManager[Any]:
    """Return a context in which autograd builds its graph but saves only scalars."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach() if tensor.numel() == 1 else None, _unpack
    )


def _unpack(saved: Tensor | None) -> Tensor:
    if saved is None:
        raise RuntimeError("This trial keeps no activations.")
    return saved
