"""A dispatch mode that overrides some ATen operators, in one thread and for one block."""

from collections.abc import Callable, Mapping
from typing import Any

from treadle.internals.interception import _Mode


class Replacing(_Mode):
    """Calls `ours[operation]`, and the operation itself if that returns `NotImplemented`."""

    def __init__(self, ours: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._ours = ours

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = self._ours[func](*args, **kwargs) if func in self._ours else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result
