"""Switch modules between train and eval mode, when their own `train()` may move weights.

A LoRA layer adds its update to the base weight in eval mode, and an attention layer may cache its
biases there. So weights are replaced and exported in train mode, which is that of a new model.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from treadle.internals import all_modules
from treadle.internals.interception import BeforeWrites

ModeList = list[tuple[nn.Module, bool]]


def modes_of(*roots: nn.Module) -> ModeList:
    """Return every module with its mode, parents first."""
    return [(module, module.training) for root in roots for module in all_modules(root)]


def set_modes(modes: Iterable[tuple[nn.Module, bool]]) -> None:
    """Set the modes through each module's own `train()`. Parents must come first."""
    for module, training in modes:
        if module.training != training:
            module.train(training)


def overrides_train(module: nn.Module) -> bool:
    """Return whether a change of mode may do more than set the module's flag."""
    return type(module).train is not nn.Module.train


def switched(modes: ModeList) -> AbstractContextManager[object]:
    """Return a context with these modes. Afterwards modes and weights are exactly as before."""
    before = [(module, module.training) for module, _ in modes]
    if before == modes:
        return nullcontext()
    own = (module for module, _ in modes if overrides_train(module))
    tensors = {tensor for module in own for tensor in (*module.parameters(), *module.buffers())}
    return reversibly(partial(set_modes, modes), partial(set_modes, before), tensors)


def in_eval_mode(*roots: nn.Module) -> AbstractContextManager[object]:
    """Return a context in which all these modules are in eval mode."""
    modules = [module for root in roots for module in all_modules(root)]
    training = any(map(attrgetter("training"), modules))
    return switched([(module, False) for module in modules]) if training else nullcontext()


def in_train_mode(model: nn.Module) -> AbstractContextManager[object]:
    """Return a context in which the model's weights are in the form that they train in."""
    return switched([(module, True) for module, _ in modes_of(*_merged(model))])


def _merged(model: nn.Module) -> list[nn.Module]:
    return [m for m in all_modules(model) if not m.training and overrides_train(m)]


@contextmanager
def replacing_weights(model: nn.Module) -> Iterator[None]:
    """Let the block write weights of train mode, and then return to the present modes."""
    before = modes_of(*_merged(model))
    set_modes((module, True) for module, _ in before)
    try:
        yield
    finally:
        set_modes(before)


@contextmanager
def reversibly(
    switch: Callable[[], object], switch_back: Callable[[], object], tensors: Iterable[Tensor]
) -> Iterator[bool]:
    """Call `switch` before the block and `switch_back` after it, and leave no rounding error.

    `tensors` are those that the two may change. Only what `switch` writes to is copied. The
    context yields whether it changed any.
    """
    tensors = tuple(t for t in tensors if not (nn.parameter.is_lazy(t) or t.is_inference()))
    memory = [(t, t.data) for t in tensors if type(t.data) is Tensor and t.layout is torch.strided]
    overwritten: list[tuple[Tensor, Tensor]] = []
    writes = BeforeWrites(lambda tensor: overwritten.append((tensor.detach(), tensor.clone())))
    # A backward pass may be waiting, and would take the round trip for a change.
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(tensors):
        try:
            with writes if tensors else nullcontext():
                switch()
            replaced = any(not tensor.data.is_set_to(data) for tensor, data in memory)
            yield replaced or bool(overwritten)
        finally:
            switch_back()
            for tensor, data in memory:
                tensor.data = data
            for tensor, old in reversed(overwritten):
                tensor.data.copy_(old.detach())


def load_state(module: nn.Module, state: Mapping[str, Any], strict: bool = True) -> None:
    """Load a state as one of this version of the module.

    Without the versions, which no safetensors file holds, some layers reset part of the state.
    """
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(state, "_metadata", None) or getattr(
        module.state_dict(), "_metadata", None
    )
    module.load_state_dict(versioned, strict=strict)
    with in_train_mode(module):  # On the way back, a layer renews what it caches in eval mode.
        pass
