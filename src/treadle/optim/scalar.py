"""`Scalar`: a hyperparameter that a task reads and a schedule can set."""

import math
import weakref
from typing import Any, ClassVar

import torch

from treadle.optim import checks
from treadle.protocols import Stateful


class Scalar(Stateful):
    """A number, such as a KL weight or a temperature, that can change without a recompilation.

    To schedule it, use it as a key: `fit(..., schedule={beta: td.Linear(0, 1)})`.

    Args:
        value: Its value, which is also the peak of its schedule.
        name: Its column in the history.
        dtype: The dtype of `tensor`. A fit that schedules it changes that to float64 for a float64
            model, and to float32 for any other.

    Attributes:
        tensor: The value as a 0-dim tensor, updated in place. Read this in a task.

    >>> beta = Scalar(1.0, name="beta")
    >>> beta.value = 0.5
    >>> beta.tensor * torch.tensor(3.0)
    tensor(1.5000)
    """

    # Lets the search for a fit's Scalars end once it has found all that there are.
    instances: ClassVar["weakref.WeakSet[Scalar]"] = weakref.WeakSet()

    def __init__(
        self, value: float = 1.0, name: str = "scalar", *, dtype: torch.dtype | None = None
    ) -> None:
        self.name = name
        self.tensor = torch.zeros((), dtype=dtype, device="cpu")  # Works with any device.
        self.value = checks.number(name, value, low=-math.inf)
        self.instances.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.instances.add(self)  # Copies and pickles skip `__init__`.

    def __repr__(self) -> str:
        return f"Scalar({self.value}, name={self.name!r})"

    @property
    def value(self) -> float:
        """The value as a Python float. Setting it changes `tensor` too."""
        return self._value

    @value.setter
    def value(self, value: float) -> None:
        self._value = float(value)
        self.tensor.fill_(self._value)

    def present_value(self) -> float:
        """Return `value`, or what `tensor` holds if that was written to directly."""
        unchanged = self.tensor == self.tensor.new_tensor(self._value)
        return self._value if unchanged else float(self.tensor)

    def cast(self, dtype: torch.dtype) -> None:
        """Change the dtype of `tensor`, which stays the same object."""
        if dtype != self.tensor.dtype:
            self.tensor.data = self.tensor.new_tensor(self._value, dtype=dtype)

    def state_dict(self) -> dict[str, Any]:
        return {"value": self._value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value = state["value"]
