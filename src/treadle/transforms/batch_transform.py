"""Reach the inputs and the target of a batch, as the task tells them apart."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from treadle.errors import DataError, ModelError
from treadle.protocols import Task, Transform


class BatchTransform(Transform):
    """A transform that treats inputs and targets differently.

    A task that has `split(batch)` decides which is which. For any other, the last item of a tuple
    is the target, and a lone tensor is the input.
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
        """Give `batch` in its own form, with these in place of its inputs and its target."""
        if isinstance(batch, Mapping):
            own = self._split(batch)[0]
            given = self._same_form(inputs, isinstance(inputs, Mapping))
            return {**given, **{key: target for key in batch if key not in own}}
        if not isinstance(batch, (tuple, list)):
            return inputs
        count = getattr(self._task, "n_inputs", None) or max(len(batch) - 1, 1)
        if count > 1:
            self._same_form(inputs, isinstance(inputs, (tuple, list)) and len(inputs) == count)
        rest = len(batch) - count
        items = [*(inputs if count > 1 else [inputs]), *(target if rest > 1 else [target] * rest)]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)

    def _same_form(self, inputs: Any, same: bool) -> Any:
        if not same:
            raise ModelError(
                f"{type(self).__name__} was given several inputs, and made a "
                f"{type(inputs).__name__} of them. Return them all, in the form that they came in."
            )
        return inputs
