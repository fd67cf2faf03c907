"""Make a parameter that the model no longer holds raise, so that no write or gradient is lost."""

from typing import Any

from torch import Tensor, nn

from treadle.errors import SettingError
from treadle.nested import leaves

_PROPERTIES = Tensor.shape, Tensor.ndim, Tensor.dtype, Tensor.device, Tensor.requires_grad
_HARMLESS = [Tensor.numel, Tensor.size, Tensor.dim, Tensor.element_size, Tensor.__repr__]
_HARMLESS += [getattr(each, "__get__") for each in _PROPERTIES]  # noqa: B009


class StaleParameter(nn.Parameter):
    """A parameter that sharding, or initialising a meta model, has replaced."""

    key: str

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _HARMLESS:
            return super().__torch_function__(function, types, args, kwargs or {})
        raise SettingError(
            f"Your code holds the parameter {leaves([args, kwargs], cls)[0].key} from before the "
            "trainer was made, but sharding or initialising the model has replaced it. Keep its "
            "module instead, and get the parameter from that each time that you use it."
        )


def mark_stale(parameter: Any, key: str) -> None:
    """Make every later use of `parameter`'s values an error that names it as `key`."""
    parameter.__class__, parameter.key = StaleParameter, key
