"""The base class of transforms that change a batch's inputs and target separately."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from treadle.errors import DataError, ModelError
from treadle.nested import sequence_like
from treadle.protocols import Task, Transform


class BatchTransform(Transform):
    """A transform that can split a batch into inputs and target, and rebuild it.

    A task that has `split(batch)` decides which is which. For any other, the last item of a tuple
    is the target, and a single tensor is the input.
    """

    _task: Any = None

    def attach(self, model: nn.Module, task: Task) -> None:
        self._task = task

    def _split(self, batch: Any) -> tuple[Any, Any]:
        if hasattr(self._task, "split"):
            return self._task.split(batch)
        if isinstance(batch, Mapping):
            raise DataError(
                f"{type(self).__name__} cannot tell which of the keys {list(batch)} are inputs. "
                "Pass data as (inputs, target), or give the task a method split(batch) that "
                "returns those two."
            )
        if not isinstance(batch, (tuple, list)):
            return batch, None
        if len(batch) == 1:
            return batch[0], None
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]

    def _join(self, batch: Any, inputs: Any, target: Any) -> Any:
        """Return a batch of the same structure as `batch`, with these inputs and target."""
        if not isinstance(batch, (Mapping, tuple, list)):
            return inputs
        if isinstance(batch, Mapping):
            own = self._split(batch)[0]
            if isinstance(inputs, Mapping):
                return {**inputs, **{key: target for key in batch if key not in own}}
        else:
            count = getattr(self._task, "n_inputs", None) or max(len(batch) - 1, 1)
            first, rest = inputs if count > 1 else [inputs], len(batch) - count
            if isinstance(first, (tuple, list)) and len(first) == count:
                return sequence_like(batch, [*first, *(target if rest > 1 else [target] * rest)])
        raise ModelError(
            f"{type(self).__name__} was given several inputs, and made a "
            f"{type(inputs).__name__} of them. Return them all, in the form that they came in."
        )
