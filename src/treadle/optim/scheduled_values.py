"""Write a curve's values to where they are used, and put back what was there."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from treadle.errors import SettingError
from treadle.optim import checks
from treadle.optim.groups import held_by
from treadle.optim.learning_rates import Group, set_base_lr
from treadle.optim.scalar import Scalar
from treadle.optim.schedule import Curve
from treadle.protocols import Stateful


class ScheduledValue(Stateful, ABC):
    """Sets one scheduled value for the length of a fit. Making one changes nothing.

    It holds the optimizer and never its groups, which `Optimizer.load_state_dict` replaces.
    """

    def __init__(self, optimizer: Optimizer, curve: Curve) -> None:
        self.optimizer = optimizer
        self.curve = curve

    @abstractmethod
    def apply(self, step: int, epoch: int) -> float:
        """Write the value for this update, and give it."""

    @abstractmethod
    def close(self) -> None:
        """Put back what was there before the fit."""


class ScheduledLR(ScheduledValue):
    """Drives the rates, and the momentum if the curve cycles it."""

    def __init__(self, optimizer: Optimizer, curve: Curve, rate: float) -> None:
        super().__init__(optimizer, curve)
        self._rate = rate
        self._peak = rate  # It differs from `_rate` once the rate is set by hand.
        self._by_hand: float | None = None
        self._by_hand_step: int | None = None
        self._momenta = [read_option(group, "momentum") for group in optimizer.param_groups]
        self._cycled = False

    def apply(self, step: int, epoch: int) -> float:
        multiple = self.curve.at(step, epoch)
        rate = self._peak * multiple if self._by_hand is None else self._follow_hand(step, multiple)
        self._write(rate)
        return rate

    def set_lr(self, rate: float) -> None:
        """Use `rate` for the next update, and scale the rest of the curve to match."""
        self._by_hand, self._by_hand_step = rate, None

    def close(self) -> None:
        set_base_lr(self.optimizer, self._rate)
        if self._cycled:
            for group, own in zip(self.optimizer.param_groups, self._momenta, strict=False):
                if own is not None:
                    write_option(group, "momentum", own)

    def state_dict(self) -> dict[str, Any]:
        return {
            "curve": self.curve.state_dict(),
            "rate": self._rate,
            "peak": self._peak,
            "by_hand": [self._by_hand, self._by_hand_step],
            "momenta": self._momenta,
            "cycled": self._cycled,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.curve.load_state_dict(state["curve"])
        self._rate, self._peak = state["rate"], state["peak"]
        self._by_hand, self._by_hand_step = state["by_hand"]
        self._momenta, self._cycled = list(state["momenta"]), state["cycled"]

    def _write(self, rate: float) -> None:
        groups = self.optimizer.param_groups
        for group in groups:
            group["lr"] = rate * group.get("lr_scale", 1.0)
        momentum = self.curve.momentum
        if momentum is not None:
            self._cycled = True
            for group, own in zip(groups, self._momenta, strict=False):
                if own:
                    write_option(group, "momentum", momentum)

    def _follow_hand(self, step: int, multiple: float) -> float:
        if self._by_hand is None or self._by_hand_step not in (None, step):
            self._by_hand = self._by_hand_step = None
            return self._peak * multiple
        self._by_hand_step = step
        if multiple:  # Where the curve is at zero, no scale can match it.
            self._peak = self._by_hand / multiple
        return self._by_hand


class ScheduledOption(ScheduledValue):
    """Drives an entry of the parameter groups. Each group's own value is its peak."""

    def __init__(self, optimizer: Optimizer, curve: Curve, key: str) -> None:
        super().__init__(optimizer, curve)
        self._key = key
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
                f"A schedule multiplies {key}, which is 0 in every group. Give its peak, as in "
                f"optimizer=td.Optimizer(..., {key}=0.1)."
            )

    def apply(self, step: int, epoch: int) -> float:
        multiple = self.curve.at(step, epoch)
        self._write(multiple)
        return self.peak * multiple

    @property
    def peak(self) -> float:
        """The largest of the groups' own values."""
        return max(filter(None, self._peaks))

    def close(self) -> None:
        self._write(1.0)

    def state_dict(self) -> dict[str, Any]:
        return {"curve": self.curve.state_dict(), "peaks": self._peaks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.curve.load_state_dict(state["curve"])
        self._peaks = list(state["peaks"])

    def _write(self, multiple: float) -> None:
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=False):
            if peak:
                write_option(group, self._key, peak * multiple)


class ScheduledScalar(ScheduledValue):
    """Drives a `Scalar`, whose own value is the peak."""

    def __init__(self, optimizer: Optimizer, curve: Curve, scalar: Scalar) -> None:
        super().__init__(optimizer, curve)
        if scalar.value == 0:
            raise SettingError(
                f"A schedule multiplies {scalar!r}, so it would stay 0. Make it with its peak "
                f"value, as in td.Scalar(1.0, name={scalar.name!r})."
            )
        self._scalar = scalar
        self.peak = scalar.value

    def match_model(self) -> None:
        """Give the tensor a type that neither rounds the model's maths nor promotes it."""
        dtypes = {parameter.dtype for parameter in held_by(self.optimizer)}
        double = dtypes & {torch.float64, torch.complex128}
        self._scalar.cast(torch.float64 if double else torch.float32)

    def apply(self, step: int, epoch: int) -> float:
        self._scalar.value = value = self.peak * self.curve.at(step, epoch)
        return value

    def close(self) -> None:
        self._scalar.value = self.peak

    def state_dict(self) -> dict[str, Any]:
        return {"curve": self.curve.state_dict(), "peak": self.peak, "value": self._scalar.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.curve.load_state_dict(state["curve"])
        self.peak, self._scalar.value = state["peak"], state["value"]


def read_option(group: Mapping[str, Any], key: str) -> float | None:
    """Give a group's number, if it has one. Adam's first beta counts as its momentum."""
    value = group["betas"][0] if key == "momentum" and "betas" in group else group.get(key)
    if isinstance(value, (int, float, torch.Tensor)) and not isinstance(value, bool):
        return float(value)
    return None


def write_option(group: Group, key: str, value: float) -> None:
    """Set what `read_option` reads."""
    if key == "momentum" and "betas" in group:
        group["betas"] = (value, *group["betas"][1:])
    else:
        group[key] = value
