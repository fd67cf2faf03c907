"""Record which tensors were loaded or trained, so that no initialisation undoes that."""

from collections.abc import Iterable
from typing import Protocol
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from treadle.internals.loading import is_from_pretrained


class Counter(Protocol):
    """A trainer's count of its updates, which a `reset` takes back."""

    step: int


# By the module that holds them, which may become part of another model. Nothing is put on it.
_LOADED: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
_TRAINERS: WeakKeyDictionary[nn.Module, Counter] = WeakKeyDictionary()


def note_loaded(model: nn.Module, keys: Iterable[str]) -> None:
    """Record that these keys of the model's state dict have been loaded."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for key in keys:
        path, _, name = key.rpartition(".")
        if path in modules:
            _LOADED.setdefault(modules[path], set()).add(name)


def note_trainer(model: nn.Module, trainer: Counter) -> None:
    """Record who is about to train the model. What another has trained counts as loaded."""
    for module in model.modules():
        if (before := _TRAINERS.get(module, trainer)) is not trainer and before.step:
            _LOADED.setdefault(module, set()).update(_own_tensors(module))
        _TRAINERS[module] = trainer


def loaded_keys(model: nn.Module) -> list[str]:
    """Return the keys of the model's parameters and buffers that are known to have been loaded."""
    return [
        f"{path}.{name}".removeprefix(".")
        for path, module in model.named_modules()
        for name, tensor in _own_tensors(module).items()
        if name in _LOADED.get(module, ()) or is_from_pretrained(tensor)
    ]


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
