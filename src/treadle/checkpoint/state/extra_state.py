"""Save a model's non-persistent buffers and private generators, which `state_dict` omits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle.generators import Generator, generators_of, get_state, set_state
from treadle.internals import buffer_slots, unsaved_buffer_names
from treadle.protocols import Stateful


class ExtraState(Stateful):
    """The part `"unlisted"` of a checkpoint. It is saved whether or not a fit has changed it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def _buffers(self) -> Iterator[tuple[str, dict[str, Tensor | None], str]]:
        for path, module in self._model.named_modules():
            for name in sorted(unsaved_buffer_names(module)):
                yield f"{path}.{name}", buffer_slots(module), name

    def _generators(self) -> dict[str, Generator]:
        modules = self._model.named_modules()
        return {f"{path}.{n}": g for path, m in modules for n, g in generators_of(m).items()}

    def state_dict(self) -> dict[str, Any]:
        held = {key: slots.get(name) for key, slots, name in self._buffers()}
        return {
            "buffers": {key: t if t is None else t.detach() for key, t in held.items()},
            "generators": {key: get_state(each) for key, each in self._generators().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state.get("buffers", {})
        device = next(self._model.parameters(), torch.empty(0)).device
        for key, slots, name in self._buffers():
            if key not in saved:
                continue
            own, value = slots.get(name), saved[key]
            if own is None or value is None:
                slots[name] = value if value is None else value.to(device, copy=True)
            # One of another size is a cache that has grown, along with attributes that stay.
            elif own.shape == value.shape and not torch.equal(own, value.to(own)):
                slots[name] = value.to(own, copy=True)
        for key, generator in self._generators().items():
            if key in state["generators"]:
                set_state(generator, state["generators"][key])
