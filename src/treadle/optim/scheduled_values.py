"""The values that a schedule can set: the learning rate, an optimizer option or a `Scalar`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from treadle.errors import SettingError
from treadle.optim import checks
from treadle.optim.learning_rates import Group, set_base_lr
from treadle.optim.scalar import Scalar
from treadle.optim.schedule import Curve
from treadle.protocols import Stateful


class ScheduledValue(Stateful, ABC):
    """A value that follows `curve` for one fit. Constructing one changes nothing.

    It must never hold the optimizer's groups, which `Optimizer.load_state_dict` replaces.
    """

    curve: Curve

    @abstractmethod
    def apply(self, step: int, epoch: int) -> float:
        """Set the value for this update, and return it."""

    @abstractmethod
    def close(self) -> None:
        """Restore the value from before the fit."""


class ScheduledLR(ScheduledValue):
    """The learning rate, and the momentum if the curve cycles it."""

    def __init__(self, optimizer: Optimizer, curve: Curve, lr: float) -> None:
        self.optimizer, self.curve = optimizer, curve
        self._initial_lr = self._peak = lr  # `set_lr` rescales the peak.
        self._manual_lr: float | None = None
        self._manual_step: int | None = None  # The update that used `_manual_lr`.
        self._momenta = [read_option(group, "momentum") for group in optimizer.param_groups]
        self._cycled = False

    def apply(self, step: int, epoch: int) -> float:
        factor = self.curve.at(step, epoch)
        if self._manual_step not in (None, step):
            self._manual_lr = self._manual_step = None
        if self._manual_lr is None:
            lr = self._peak * factor
        else:
            lr, self._manual_step = self._manual_lr, step
            if factor:  # Where the curve is at zero, no peak can match it.
                self._peak = lr / factor
        self._write(lr)
        return lr

    def set_lr(self, lr: float) -> None:
        """Use `lr` for the next update, and scale the rest of the curve to match."""
        self._manual_lr, self._manual_step = lr, None

    def close(self) -> None:
        set_base_lr(self.optimizer, self._initial_lr)
        for group, own in zip(self.optimizer.param_groups, self._momenta, strict=False):
            if self._cycled and own is not None:
                write_option(group, "momentum", own)

    def state_dict(self) -> dict[str, Any]:
        return {
            "curve": self.curve.state_dict(),
            "rate": self._initial_lr,
            "peak": self._peak,
            "by_hand": [self._manual_lr, self._manual_step],
            "momenta": self._momenta,
            "cycled": self._cycled,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.curve.load_state_dict(state["curve"])
        self._initial_lr, self._peak = state["rate"], state["peak"]
        self._manual_lr, self._manual_step = state["by_hand"]
        self._momenta, self._cycled = list(state["momenta"]), state["cycled"]

    def _write(self, lr: float) -> None:
        groups = self.optimizer.param_groups
        for group in groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)
        if (momentum := self.curve.momentum) is not None:
            self._cycled = True
            for group, own in zip(groups, self._momenta, strict=False):
                if own:
                    write_option(group, "momentum", momentum)


class ScheduledOption(ScheduledValue):
    """An option of the parameter groups, such as weight decay. Each group's value is its peak."""

    def __init__(self, optimizer: Optimizer, curve: Curve, key: str) -> None:
        self.optimizer, self.curve, self._key = optimizer, curve, key
        groups = optimizer.param_groups
        self._peaks = [read_option(group, key) for group in groups]
        if all(peak is None for peak in self._peaks):
            known = [k for k in (*groups[0], "momentum") if read_option(groups[0], k) is not None]
            raise SettingError(
                f"schedule has the key {key!r}, but {type(optimizer).__name__} has no such "
                f"number. {checks.choices(key, dict.fromkeys(known))} For a number that a task "
                "reads, the key is a td.Scalar."
            )
        if not any(self._peaks):
            raise SettingError(
                f"A schedule multiplies {key}, which is 0 in every group. Set its peak, as in "
                f"optimizer=td.Optimizer(..., {key}=0.1)."
            )

    @property
    def peak(self) -> float:
        """The largest of the groups' peaks."""
        return max(filter(None, self._peaks))

    def apply(self, step: int, epoch: int) -> float:
        self._write(factor := self.curve.at(step, epoch))
        return self.peak * factor

    def close(self) -> None:
        self._write(1.0)

    def state_dict(self) -> dict[str, Any]:
        return {"curve": self.curve.state_dict(), "peaks": self._peaks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.curve.load_state_dict(state["curve"])
        self._peaks = list(state["peaks"])

    def _write(self, factor: float) -> None:
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=False):
            if peak:
                write_option(group, self._key, peak * factor)


class ScheduledScalar(ScheduledValue):
    """A `Scalar`. Its value before the fit is the peak."""

    def __init__(self, curve: Curve, scalar: Scalar) -> None:
        if scalar.value == 0:
            raise SettingError(
                f"A schedule multiplies {scalar!r}, so it would stay 0. Create it with its peak "
                f"value, as in td.Scalar(1.0, name={scalar.name!r})."
            )
        self.curve, self.scalar, self.peak = curve, scalar, scalar.value

    def apply(self, step: int, epoch: int) -> float:
        self.scalar.value = value = self.peak * self.curve.at(step, epoch)
        return value

    def close(self) -> None:
        self.scalar.value = self.peak

    def state_dict(self) -> dict[str, Any]:
        return {"curve": self.curve.state_dict(), "peak": self.peak, "value": self.scalar.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.curve.load_state_dict(state["curve"])
        self.peak, self.scalar.value = state["peak"], state["value"]


def read_option(group: Mapping[str, Any], key: str) -> float | None:
    """Return a group's numeric option, if it has it. Adam's first beta counts as its momentum."""
    value = group["betas"][0] if key == "momentum" and "betas" in group else group.get(key)
    if isinstance(value, (int, float, torch.Tensor)) and not isinstance(value, bool):
        return float(value)
    return None


def write_option(group: Group, key: str, value: float) -> None:
    """Set the option that `read_option` reads."""
    if key == "momentum" and "betas" in group:
        group["betas"] = (value, *group["betas"][1:])
    else:
        group[key] = value
