"""Record which of a model's tensors were loaded, so that no initialisation undoes that."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import nn

# By the module that holds them, which may become part of another model. Nothing is put on it.
_LOADED: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def note_loaded(model: nn.Module, keys: Iterable[str]) -> None:
    """Record that these keys of the model's state dict have been loaded."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for key in keys:
        path, _, name = key.rpartition(".")
        if path in modules:
            _LOADED.setdefault(modules[path], set()).add(name)


def loaded_keys(model: nn.Module) -> list[str]:
    """Return the keys of the model's parameters and buffers that treadle has loaded."""
    return [
        f"{path}.{name}".removeprefix(".")
        for path, module in model.named_modules()
        for name in _LOADED.get(module, ())
    ]
