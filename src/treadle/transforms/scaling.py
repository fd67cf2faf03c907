"""`Standardize`: scale inputs and targets by the training data's mean and standard deviation."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from treadle.errors import DataError, SettingError
from treadle.model.weights import floating_type
from treadle.nested import map_leaves
from treadle.protocols import Output, Task
from treadle.randomness import CPU
from treadle.transforms.batch_transform import BatchTransform
from treadle.transforms.scales import Moments, Scale, Scales, named

Choice = bool | Sequence[int | str]
SIDES = ("inputs", "target")


class Standardize(BatchTransform):
    """Scale inputs, and optionally targets, to zero mean and unit variance on the training data.

    The first fit measures the statistics, and checkpoints store them. Predictions and metrics are
    in the data's units, and the loss is in scaled units. The bare model expects scaled inputs:
    `wrap` returns one with the scaling built in.

    Args:
        inputs: Whether to scale the floating-point inputs (all of them, if none is floating); or
            a list of the positions or keys of those to scale.
        target: The same, for targets.
        axis: The feature axis, along which each index has its own statistics. `"auto"` is the last,
            or axis 1 for images (four or more dimensions). `None` is one mean for a whole tensor.
        refit: Whether every fit measures the statistics again.

    Measuring takes one pass over the training data, so a generator will not do. Sums are in float64
    and skip NaN, and a constant column is only centred. A two-dimensional batch goes by column,
    unless `axis` is `None`. float64 data is scaled before it is rounded, and predictions are
    float64 if the target is float64 or a wide integer. `target` is refused with torch's
    classification losses.

    Snapshots and `trainer.save` store the statistics too, and a trainer without the transform
    refuses to load them. `td.export` of a wrapped model takes raw values in the model's dtype.

    >>> import treadle as td
    >>> x = torch.linspace(1000, 1001, 64)[:, None]
    >>> scaling = Standardize(target=True)
    >>> trainer = td.Trainer(nn.Linear(1, 1), nn.MSELoss(), optimizer="sgd", callbacks=[scaling])
    >>> _ = trainer.fit((x, 2 * x), lr=0.5, progress=False)
    >>> trainer.predict(torch.tensor([[1002.0]])).round(1)
    array([[2004.]], dtype=float32)
    """

    essential = True
    takes_float64 = True  # A large mean must be subtracted before the values are rounded.

    def __init__(
        self,
        *,
        inputs: Choice = True,
        target: Choice = False,
        axis: int | Literal["auto"] | None = "auto",
        refit: bool = False,
    ) -> None:
        for name, choice in zip(SIDES, (inputs, target), strict=True):
            if not isinstance(choice, bool | list | tuple):
                raise SettingError(f"{name}={choice!r} must be True, False or a list of keys.")
        if not inputs and not target:
            raise SettingError("Standardize has nothing to scale. Pass inputs or target=True.")
        if axis not in ("auto", None) and (type(axis) is not int or axis == 0):
            raise SettingError(f"axis={axis!r} must be 'auto', None or an axis other than 0.")
        self.inputs = inputs
        self.target = target
        self.axis = axis
        self.refit = refit
        self._fitted: dict[str, Scales] = {}
        self._device, self._dtype = CPU, torch.float32

    def attach(self, model: nn.Module, task: Task) -> None:
        super().attach(model, task)
        if self.target and getattr(task, "scores", None) not in (None, "values"):
            raise SettingError("The loss takes classes, which cannot be scaled. Drop target=True.")
        self._device, self._dtype = next(model.parameters()).device, floating_type(model)
        if getattr(task, "narrows_inputs", False):
            self._dtype = torch.promote_types(self._dtype, torch.float32)
        self._use(self._fitted)

    def forget(self) -> None:
        """Discard the statistics, so that the next fit measures them."""
        self._fitted = {}

    def prepare(self, batches: Iterable[Any]) -> None:
        if self._fitted and not self.refit:
            return
        moments: dict[str, dict[str, Moments]] = {side: {} for side in SIDES}
        for batch in batches:
            for side, value in zip(SIDES, self._split(batch), strict=True):
                for name, tensor in self._selected(side, value).items():
                    moments[side].setdefault(name, Moments(self._axis_of(tensor))).add(tensor)
        self._use(
            {
                side: Scales({name: each.scale() for name, each in moments[side].items()})
                for side in SIDES
            }
        )

    def on_batch(self, batch: Any, training: bool) -> Any:
        inputs, target = self._split(batch)
        inputs = self._scales("inputs")(inputs)
        if target is not None:
            target = self._scales("target")(target)
        if self.target or not getattr(self._task, "exact_targets", False):
            target = _cast_floats(target, self._dtype)
        return self._join(batch, _cast_floats(inputs, self._dtype), target)

    def on_output(self, output: Output, training: bool) -> Output:
        if not self.target or output.prediction is None or output.target is None:
            return output
        scales = self._scales("target")
        prediction, target = scales.undo(output.prediction), scales.undo(output.target)
        return replace(output, prediction=prediction, target=target)

    def on_prediction(self, prediction: Any) -> Any:
        return self._scales("target").undo_in(prediction, getattr(self._task, "output", None))

    def wrap(self, model: nn.Module) -> nn.Module:
        """Return a module that runs `model` on raw inputs, and returns the data's units.

        It holds `model` itself and a copy of the statistics, and can be passed to `td.export`.
        """
        inputs, target = (copy.deepcopy(self._scales(side)) for side in SIDES)
        wrapped = Standardized(model, inputs, target, getattr(self._task, "output", None))
        return wrapped.to(next(model.parameters()).device)

    def state_dict(self) -> dict[str, Any]:
        # As arrays: the step would back up tensors for a rollback, and these never change.
        sides = {
            side: {
                name: (scale.mean.cpu().numpy(), scale.deviation.cpu().numpy())
                for name, scale in zip(scales.names, scales.scales, strict=True)
            }
            for side, scales in self._fitted.items()
        }
        return sides | {"essential": True} if sides else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for side in SIDES if state else ():
            if bool(state[side]) != bool(getattr(self, side)):
                raise SettingError(
                    f"The state is of a Standardize with {side}={bool(state[side])}. Pass that."
                )
        self._use(
            {
                side: Scales({name: Scale(*map(torch.tensor, pair)) for name, pair in held.items()})
                for side, held in state.items()
                if side in SIDES
            }
        )

    def _use(self, fitted: dict[str, Scales]) -> None:
        dtype = torch.float32 if self._device.type == "mps" else None  # MPS has no float64.
        self._fitted = {side: each.to(self._device, dtype) for side, each in fitted.items()}

    def _scales(self, side: str) -> Scales:
        if not self._fitted:
            raise SettingError(
                "Standardize has no statistics yet. Call fit, or load a checkpoint that has them; "
                "a file of weights alone has none."
            )
        return self._fitted[side]

    def _selected(self, side: str, value: Any) -> dict[str, Tensor]:
        choice = getattr(self, side)
        if not choice:
            return {}
        tensors = {name: tensor for name, tensor in named(value).items() if tensor.ndim}
        floating = [name for name, tensor in tensors.items() if tensor.is_floating_point()]
        names = (floating or list(tensors)) if choice is True else list(map(str, choice))
        if not names or any(name not in tensors for name in names):
            raise DataError(
                f"Standardize has {side}={choice!r}, but the batch has the tensors "
                f"{list(tensors)} there. Choose among those, by key or position."
            )
        return {name: tensors[name] for name in names}

    def _axis_of(self, tensor: Tensor) -> int | None:
        if self.axis is None or tensor.ndim == 1:
            return None
        if self.axis == "auto" or tensor.ndim == 2:
            return 1 if tensor.ndim > 3 else tensor.ndim - 1
        if not 0 < abs(self.axis) < tensor.ndim:
            raise DataError(
                f"axis={self.axis} is not a feature axis of a batch of shape "
                f"{tuple(tensor.shape)}. Choose another."
            )
        return self.axis % tensor.ndim


class Standardized(nn.Module):
    """A model with its scaling built in, as `Standardize.wrap` returns it."""

    def __init__(self, model: nn.Module, inputs: Scales, target: Scales, output: Any) -> None:
        super().__init__()
        self.model = model
        self.inputs = inputs
        self.target = target
        self.output = output
        self.training = model.training

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if arguments:
            arguments = self.inputs(arguments)
        else:
            keywords = self.inputs(keywords)
        arguments, keywords = _cast_floats((arguments, keywords), floating_type(self.model))
        return self.target.undo_in(self.model(*arguments, **keywords), self.output)


def _cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return map_leaves(lambda t: t.to(dtype) if t.is_floating_point() else t, value)
