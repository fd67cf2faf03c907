"""The base class of `EMA`, `SMA` and `Lookahead`, which keep a second copy of the weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from treadle.distributed.dtensor import local, sharded_like
from treadle.errors import SettingError
from treadle.internals.switching import in_eval_mode, in_train_mode
from treadle.internals.tracing import is_tracing
from treadle.model.sync_param_groups import Structure
from treadle.model.weights import same_samples, samples_of, tensors_of
from treadle.optim.optimizers import with_modes
from treadle.protocols import TrainerView, Transform


class WeightTracker(Transform):
    """Keeps a copy, in at least float32, of each tensor that `_tracked_tensors` returns.

    A frozen parameter has no copy until it is unfrozen, and a sharded parameter's copy is sharded
    too. The copies last from one fit to the next, unless the weights are replaced in between.
    """

    def __init__(self) -> None:
        self._model: nn.Module | None = None
        self._structure = Structure(nn.Module())
        self._count = torch.zeros((), dtype=torch.int64, device="cpu")
        self._shadows: dict[str, Tensor] = {}  # The copies.
        self._live: list[Tensor] = []  # The model's tensors, in the order of `_shadows`.
        self._waiting: list[Tensor] = []  # Frozen or lazy, and so not copied yet.
        self._left: dict[str, Tensor] = {}  # Samples of the weights as the last fit left them.

    def _tracked_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        """Return the tensors to track, by name."""
        return {name: p for name, p in model.named_parameters() if _is_trainable(p)}

    def _first_count(self, trainer: TrainerView) -> int:
        """Return the number that the count of updates starts from."""
        return 0

    def reset(self) -> None:
        """Discard the copies, so that the next fit starts again. Call it between fits."""
        self._model, self._count = None, torch.zeros_like(self._count)
        self._shadows, self._live, self._waiting, self._left = {}, [], [], {}

    def before_fit(self, trainer: TrainerView) -> None:
        if self._is_stale(trainer.model):
            self.reset()
        if not self._shadows:
            self._count.fill_(self._first_count(trainer))
        self._left = {}
        self._pair(trainer.model, self._tracked_tensors(trainer.model))

    def before_epoch(self, trainer: TrainerView) -> None:
        self._refresh(trainer.model)  # A callback may have frozen or unfrozen something.
        if trainer.state.step == 0:  # A task may have initialised the weights since `before_fit`.
            for shadow, live in zip(self._shadows.values(), self._live, strict=True):
                shadow.copy_(live.detach())

    def after_fit(self, trainer: TrainerView) -> None:
        if self._structure.changed():
            self._refresh(trainer.model)
        # A weight that train() or eval() changes cannot show whether it has been replaced.
        left = {} if with_modes(trainer.optimizer) else samples_of(trainer.model)
        for mode in (in_eval_mode, in_train_mode):
            with mode(trainer.model):
                now = samples_of(trainer.model)
            left = {name: old for name, old in left.items() if same_samples({name: old}, now)}
        self._left = left

    def track_unfrozen(self) -> bool:
        """Copy the parameters that have been unfrozen, and return whether there were any.

        The loop calls it before an update, which would overwrite the values that they had so far.
        """
        if self._model is None or not any(map(_is_trainable, self._waiting)):
            return False
        self._refresh(self._model)
        return True

    def _is_stale(self, model: nn.Module | None) -> bool:
        """Return whether the weights were replaced since the last fit, as by loading a file."""
        if not self._left or model is None:
            return False
        now = samples_of(model)
        return bool(now) and not same_samples(self._left, now)

    def _refresh(self, model: nn.Module) -> None:
        """Track the model as it now is. A parameter that replaces another gets a new copy."""
        own = dict(model.named_parameters())
        for name, live in list(zip(self._shadows, self._live, strict=True)):
            if own.get(name, live) is not live:
                del self._shadows[name]
        self._pair(model, self._tracked_tensors(model))

    def _pair(self, model: nn.Module, tracked: dict[str, Tensor]) -> None:
        """Pair each tensor with its copy, creating those that are missing."""
        shadows = {}
        for name, live in tracked.items():
            kept = self._shadows.get(name)
            if kept is not None and kept.shape != live.shape:
                raise SettingError(
                    f"{type(self).__name__}'s state has {name} of shape {tuple(kept.shape)}, but "
                    f"the model's is {tuple(live.shape)}. Call its reset(), or make a new one."
                )
            dtype = torch.promote_types(live.dtype, torch.float32)
            source = live.detach() if kept is None else sharded_like(kept, live)
            shadows[name] = source.to(live.device, dtype, copy=kept is None)
        self._model, self._shadows, self._live = model, shadows, list(tracked.values())
        self._structure = Structure(model)
        self._waiting = [p for name, p in model.named_parameters() if name not in tracked]
        self._count = self._count.to(next(model.parameters()).device)

    def _count_update(self, model: nn.Module, applied: Tensor | bool = True) -> Any:
        """Count an update, and return the count: a tensor while compiling, else an int."""
        self._count.add_(applied)
        if is_tracing():
            return self._count
        if any(map(_is_trainable, self._waiting)) or self._structure.changed():
            self._refresh(model)
        return self._count.item()

    def _lerp(self, weight: float) -> None:
        """Move every copy `weight` of the way to its live tensor, in one eager call."""
        shadows = list(self._shadows.values())
        targets = [
            live if live.dtype is shadow.dtype else live.to(shadow.dtype)
            for shadow, live in zip(shadows, self._live, strict=True)
        ]
        get_ema_multi_avg_fn(1 - weight)(list(map(local, shadows)), list(map(local, targets)), None)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "weights": dict(self._shadows), "left": dict(self._left)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weights: Mapping[str, Tensor] = state["weights"]
        if not weights:  # It was saved before any fit.
            self.reset()
            return
        self._count.copy_(state["count"])
        self._left = {name: sample.clone() for name, sample in state["left"].items()}
        held = self._shadows
        # In place where possible, since a compiled step holds these tensors.
        self._shadows = {
            name: held[name].copy_(sharded_like(weight, held[name]))
            if name in held and held[name].shape == weight.shape
            else weight.clone()
            for name, weight in weights.items()
        }
        if self._model is not None:  # What is frozen now may not be what was frozen then.
            own = tensors_of(self._model)
            self._pair(self._model, {name: own[name] for name in weights if name in own})


def _is_trainable(parameter: Tensor) -> bool:
    return parameter.requires_grad and not nn.parameter.is_lazy(parameter)
