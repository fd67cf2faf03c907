"""Choose the device, and run in mixed precision.

The fp16 loss scale changes as `GradScaler`'s does: it starts at 65,536, halves at an overflow and
doubles after 2,000 updates without one. An overflow advances neither the weights nor the schedule,
and counts as `skipped`. A loss that is itself not finite is no overflow. Losses and metrics add up
in float32 or wider.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from treadle.errors import SettingError
from treadle.model.weights import floating_type
from treadle.protocols import Stateful

AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(device: str | torch.device, model: nn.Module) -> torch.device:
    """Resolve `"auto"`: the accelerator that the model is on, else the machine's, else the CPU."""
    if device == "auto":
        places = (p.device for p in model.parameters() if p.device.type not in ("cpu", "meta"))
        found = next(places, None) or torch.accelerator.current_accelerator(check_available=True)
        device = found if found and (found.type != "mps" or _suits_mps(model)) else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise SettingError(
            f"device={device!r} cannot be used here ({str(error).splitlines()[0]}). "
            "Pass 'auto' or 'cpu'."
        ) from error


def _suits_mps(model: nn.Module) -> bool:
    """Apple's GPUs have no float64, and no backend can all-reduce their tensors."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return False
    types = {tensor.dtype for tensor in (*model.parameters(), *model.buffers())}
    return not types & {torch.float64, torch.complex128}


class Precision(Stateful):
    """Autocast, and for fp16 the loss scale, which moves as `torch.amp.GradScaler`'s does.

    Attributes:
        scale: What the loss is multiplied by before it is differentiated; `None` outside fp16.
    """

    FIRST_SCALE = 2.0**16
    # Gradients that overflow even at this scale are infinite in their own right.
    LEAST_SCALE = 2.0**-8
    GROWTH_INTERVAL = 2000

    def __init__(self, name: str, model: nn.Module, device: torch.device) -> None:
        if name not in AUTOCAST_TYPES:
            raise SettingError(f"precision={name!r} is unknown. Pass 'fp32', 'bf16' or 'fp16'.")
        dtype = floating_type(model)
        if name != "fp32" and dtype != torch.float32 and (name, dtype) != ("bf16", torch.bfloat16):
            raise SettingError(
                f"precision={name!r} needs float32 weights, but the model's are {dtype}. "
                "Call model.float(), or leave precision out to train in the model's own type."
            )
        self.name = name
        self._type = AUTOCAST_TYPES[name]
        self.device = device
        self.scale = torch.tensor(self.FIRST_SCALE, device=device) if name == "fp16" else None
        self._healthy = 0

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context that the task runs in."""
        if self._type is None:
            return nullcontext()
        return torch.autocast(self.device.type, self._type)

    @property
    def steady_updates(self) -> float:
        """How many more updates without overflow it takes to raise the loss scale."""
        return math.inf if self.scale is None else self.GROWTH_INTERVAL - self._healthy

    def after_update(self) -> None:
        """Raise the scale after a long enough run without overflow."""
        if self.scale is not None:
            self._healthy += 1
            if self._healthy == self.GROWTH_INTERVAL:
                self._healthy = 0
                self.scale.mul_(2).clamp_(max=2.0**64)

    def lower_scale(self) -> bool:
        """Halve the loss scale, and return whether it may have caused the overflow."""
        if self.scale is None or self.scale <= self.LEAST_SCALE:
            return False
        self._healthy = 0
        self.scale.div_(2)
        return True

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scale is None else {"scale": self.scale, "healthy": self._healthy}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scale is not None and state:
            self.scale.copy_(state["scale"])
            self._healthy = state["healthy"]
