"""How graphs are compiled for each device. `<device type>.py` holds that device's `BACKEND`."""

import importlib
import importlib.util
from functools import cache

import torch

from treadle.compile.backends.inductor import InductorBackend


@cache
def backend_for(device_type: str) -> InductorBackend:
    """Return the backend of a device for which `device_obstacle` finds nothing."""
    return importlib.import_module(f"{__name__}.{device_type}").BACKEND


def device_obstacle(device: torch.device) -> str | None:
    """Return why nothing can be compiled for this device, if so."""
    if importlib.util.find_spec(f"{__name__}.{device.type}") is None:
        return f"treadle does not compile for {device.type} devices"
    return backend_for(device.type).obstacle()
