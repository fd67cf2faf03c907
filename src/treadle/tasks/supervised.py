"""The task behind `Trainer(model, loss)`: inputs go to the model, and its output to the loss."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.data.mixed import Mixed
from treadle.errors import DataError, ModelError, SettingError
from treadle.internals.tracing import is_tracing
from treadle.metrics.accumulator import Scores
from treadle.nested import leaves, map_leaves
from treadle.protocols import Output, Stateful
from treadle.tasks.any_loss import Loss, LossFunction
from treadle.tasks.inspection import ClassTargets, PredictionUses
from treadle.tasks.losses import ClassLoss, TorchLoss, wrap_loss
from treadle.weighting.weighted import LossTask, Outputs

TARGET_KEYS = ("labels", "label", "target", "targets", "y")
HALF_TYPES = (torch.float16, torch.bfloat16)
# The label that Hugging Face's models ignore.
IGNORED = -100
# A loss, the prediction that it scored, perhaps its weight, and the target.
Scored = tuple[Any, ...]


class Supervised(LossTask, Stateful):
    """A task that minimizes `loss(model(inputs), target)`.

    `td.Trainer(model, loss)` builds one. Pass your own in place of `loss` to set these options.

    Args:
        loss: A function or module. With `None`, the model returns its own loss, as Hugging Face's
            models do.
        n_inputs: How many items of a tuple batch are inputs; the rest are targets. By default all
            but the last.
        target: The key of the target in a dict batch. By default whichever of `labels`, `label`,
            `target`, `targets` and `y` it has.
        output: The part of the model's output that the loss and the metrics take: an index, a key
            or a function. By default a torch loss and the metrics take the first item of a tuple,
            or the `logits`; a loss of your own takes the whole output.
        weight: `weight(prediction, target)` returns what your own loss is a mean over, such as the
            number of unmasked tokens. Gradient accumulation and evaluation then weight each batch
            by it, and make no extra calls of the loss to check it.
        reduction: `"sum"` or `"mean"` declares which of the two your own loss is.
        scores: How classification metrics read the prediction: as `"logits"`, `"probabilities"`,
            or `"values"` that estimate the target. By default, as the loss is seen to use it.
        class_axis: 1 or -1: the prediction's class axis, for metrics, if both would fit the
            target. By default the one that the loss is seen to use.

    >>> task = Supervised(torch.nn.functional.l1_loss)
    >>> task(nn.Identity(), (torch.tensor([[1.0], [3.0]]), torch.tensor([0.0, 0.0]))).loss
    tensor(2.)
    """

    # It casts inputs for a half-precision model, so batches and targets can stay in float32.
    narrows_inputs = True

    def __init__(
        self,
        loss: LossFunction | None = None,
        *,
        n_inputs: int | None = None,
        target: str | None = None,
        output: int | str | Callable[[Any], Any] | None = None,
        weight: Callable[[Any, Any], Tensor | float] | None = None,
        reduction: str | None = None,
        scores: Scores | None = None,
        class_axis: int | None = None,
    ) -> None:
        if isinstance(loss, type):
            name = loss.__name__
            raise SettingError(f"loss is the class {name}. Pass an instance: {name}().")
        if isinstance(loss, torch.optim.Optimizer):
            raise SettingError(
                "loss is an optimizer. Pass td.Trainer(model, loss, optimizer=optimizer)."
            )
        if loss is not None and not callable(loss):
            raise SettingError(f"loss={loss!r} is not callable. Pass one such as F.cross_entropy.")
        if n_inputs is not None and (not isinstance(n_inputs, int) or n_inputs < 1):
            raise SettingError(f"n_inputs={n_inputs!r} must be a whole number, 1 or more.")
        if reduction not in (None, "mean", "sum"):
            raise SettingError(f"reduction={reduction!r} is unknown. Pass 'mean' or 'sum'.")
        self.loss = None if loss is None else wrap_loss(loss)
        self.declares = isinstance(self.loss, TorchLoss) or weight is not None or reduction == "sum"
        self.may_sum = reduction != "mean"
        self.n_inputs = n_inputs
        self.target = target
        self.output = output
        self.weight = weight
        self.reduction = reduction
        # Whether the result is the same, up to rounding, however the rows are batched.
        plain = type(self) is Supervised and output is None and weight is None and not reduction
        self.row_wise = plain and isinstance(self.loss, TorchLoss)
        self.scores = scores or (self.loss.scores if self.loss else None)
        self.class_axis = (
            1 if class_axis is None and isinstance(self.loss, ClassLoss) else class_axis
        )
        self._watches = self.scores is None or not isinstance(self.loss, TorchLoss)
        # A loss of the user's own gets float64 targets as they are, if it can take them.
        self.exact_targets = type(self) is Supervised and type(self.loss) is Loss
        # Whether the latest batch held its inputs in one tuple or dict, beside the target.
        self.grouped = False
        # Whether a model that returns its loss shifts the labels, as seen in its first eager call.
        self._shifts: bool | None = None
        self._input_type: torch.dtype | None = None

    @property
    def ignore_index(self) -> int | None:
        """The target value that the loss ignores. For a custom loss, known after its first call."""
        return self.loss.ignore_index if self.loss else IGNORED

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Prepare for a model of this dtype on this device, and move the loss's tensors there."""
        self._input_type = dtype if dtype in HALF_TYPES else None
        if self.loss is not None:
            self.loss.to(device, torch.promote_types(dtype, torch.float32))

    @property
    def in_stages(self) -> bool:
        return self.loss is not None and type(self).__call__ is Supervised.__call__

    def __call__(self, model: Any, batch: Any, /, **model_kwargs: Any) -> Output:
        if self.loss is not None:
            return super().__call__(model, batch, **model_kwargs)
        loss, prediction, target = self._inspected(self._model_loss, model, batch, model_kwargs)
        if self._shifts:
            prediction, target = _shifted(prediction, target, self.class_axis)
        weight = None if self.weight is None else self.weight(prediction, target)
        summed = self.reduction == "sum"
        return Output(loss, weight, "sum" if summed else "mean", prediction, target)

    def outputs(self, model: Any, batch: Any, /, **model_kwargs: Any) -> Outputs:
        inputs, target = self.split(batch)
        if target is None and isinstance(batch, Mapping) and isinstance(self.loss, TorchLoss):
            raise DataError(
                f"The batch has the keys {list(batch)}, and none is known as the target. Name it: "
                "td.Supervised(loss, target=...)."
            )
        if not isinstance(inputs, Tensor) and not is_tracing():
            self.grouped = isinstance(batch, tuple) and inputs is batch[0]
        result = self.call(model, inputs, model_kwargs)
        scored = result if self._takes_all else self._select(result)
        if self._input_type is not None or torch.is_autocast_enabled(_device_type(scored)):
            scored = map_leaves(lambda t: t.float() if t.dtype in HALF_TYPES else t, scored)
        return scored, target

    def score(self, outputs: Outputs) -> Output:
        assert self.loss is not None
        scored = outputs[0]
        loss, _, weight, target = self._inspected(self._score, *outputs)
        if self.weight is not None:
            weight = self.weight(scored, target)
        summed = self.reduction == "sum" if self.reduction else self.loss.summed
        return Output(loss, weight, "sum" if summed else "mean", *self.compared((scored, target)))

    def _inspected(self, function: Callable[..., Scored], *arguments: Any) -> Scored:
        """Call `function`, and learn `scores` and `class_axis` from its first eager call."""
        if not self._watches or is_tracing():
            return function(*arguments)
        with PredictionUses() as uses:
            result = function(*arguments)
        loss, prediction, *_, target = result
        prediction = prediction if self.loss is None else self._chosen(prediction, target)
        self.scores = self.scores or uses.scores(prediction)
        self.class_axis = self.class_axis or uses.class_axis(prediction)
        # The loss may have returned early on a batch of padding, so look again next time.
        unseen = self.scores is None or self.class_axis is None
        self._watches = unseen and bool(torch.as_tensor(loss == 0).all())
        return result

    def _score(self, scored: Any, target: Any) -> Scored:
        assert self.loss is not None
        if torch.is_autocast_enabled(device_type := _device_type(scored)):
            with torch.autocast(device_type, enabled=False):
                loss, weight, target = _score(self.loss, scored, target)
        else:
            loss, weight, target = _score(self.loss, scored, target)
        return loss, scored, weight, target

    def compared(self, outputs: Outputs) -> Outputs:
        prediction, target = outputs
        target = target.own if isinstance(target, Mixed) else target
        prediction = self._chosen(prediction, target)
        shifts = self.loss is not None and self.loss.shifts
        return _shifted(prediction, target, self.class_axis) if shifts else (prediction, target)

    def _chosen(self, scored: Any, target: Any) -> Any:
        return self._select(scored) if self._takes_all and isinstance(target, Tensor) else scored

    @property
    def _takes_all(self) -> bool:
        return self.output is None and not isinstance(self.loss, TorchLoss)

    def split(self, batch: Any) -> tuple[Any, Any]:
        """Return a batch's inputs (a tensor, a tuple or a dict) and its target, or `None`."""
        if type(batch) is tuple and len(batch) == 2 and self.n_inputs is None:
            return batch
        if isinstance(batch, (tuple, list)) and not isinstance(batch, nn.utils.rnn.PackedSequence):
            count = self.n_inputs or max(len(batch) - 1, 1)
            if count > len(batch):
                raise DataError(f"n_inputs={count}, but the batch has {len(batch)} items.")
            inputs, targets = tuple(batch[:count]), tuple(batch[count:])
            target = targets[0] if len(targets) == 1 else targets or None
            return inputs[0] if count == 1 else inputs, target
        if isinstance(batch, Mapping):
            keys = [key for key in ((self.target,) if self.target else TARGET_KEYS) if key in batch]
            if len(keys) > 1 and self.loss is not None:
                raise DataError(
                    f"Any of the keys {keys} could be the target. Name it: "
                    "td.Supervised(loss, target=...)."
                )
            if keys:
                return {key: batch[key] for key in batch if key != keys[0]}, batch[keys[0]]
        return batch, None

    def call(self, model: Any, inputs: Any, model_kwargs: Mapping[str, Any]) -> Any:
        """Return the model's output, passing a tuple as arguments and a dict as keywords."""
        if self._input_type is not None:
            narrow = self._input_type
            inputs = map_leaves(lambda t: t.to(narrow) if t.is_floating_point() else t, inputs)
        if isinstance(inputs, Tensor):
            return model(inputs, **model_kwargs)
        if isinstance(inputs, Mapping):
            return model(**inputs, **model_kwargs)
        # A list is one input, and so is the tuple into which a DataLoader collates strings.
        if type(inputs) is tuple and not all(type(item) is str for item in inputs):
            return model(*inputs, **model_kwargs)
        return model(inputs, **model_kwargs)

    def _select(self, result: Any) -> Any:
        if callable(self.output):
            return self.output(result)
        if self.output is not None:
            if isinstance(result, Tensor):  # Indexing it would pick a sample.
                raise ModelError(
                    f"output={self.output!r} names a part of the model's output, but that is one "
                    "tensor. Leave `output` out."
                )
            return result[self.output]
        if isinstance(result, Tensor):
            return result
        if isinstance(result, Mapping):
            return result.get("logits", result)
        return result[0] if isinstance(result, (tuple, list)) else getattr(result, "logits", result)

    def _model_loss(self, model: Any, batch: Any, model_kwargs: Mapping[str, Any]) -> Scored:
        target = self.split(batch)[1] if isinstance(batch, Mapping) else None
        seen = None
        if self._shifts is None and _is_sequences(target) and not is_tracing():
            with ClassTargets(cast(Tensor, target)) as seen:
                result = self.call(model, batch, model_kwargs)
        else:
            result = self.call(model, batch, model_kwargs)
        if isinstance(result, Mapping):
            loss, prediction = result.get("loss"), self._select(result)
        elif type(result) in (tuple, list):
            loss, prediction = result[0], result[1] if len(result) > 1 else None
        else:
            loss, prediction = getattr(result, "loss", result), getattr(result, "logits", None)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ModelError(
                "No loss was given, and the model does not return one. Pass one, as in "
                "td.Trainer(model, F.cross_entropy), or put the labels in the batch."
            )
        if seen is not None:
            self._shifts = seen.shifted
            if seen.shifted is None:  # No torch loss was seen, as with a fused kernel.
                self._shifts = _is_next_token_loss(loss, prediction, target)
        return loss, prediction, target

    def sample_losses(self, output: Output) -> Tensor | None:
        """Return each sample's loss in `output`, or `None` unless the loss is a torch built-in."""
        if self.loss is None:
            return None
        return self.loss.of_samples(output.prediction, output.target, output.reduction == "sum")

    def check(self, batch: Any) -> None:
        """Raise if the batch's target holds values that the loss cannot take."""
        if self.loss is not None:
            self.loss.check(self.split(batch)[1])

    def state_dict(self) -> dict[str, Any]:
        shown = {"scores": self.scores, "class_axis": self.class_axis}
        seen = {name: value for name, value in shown.items() if value is not None}
        if self.loss is None:
            return seen if self._shifts is None else seen | {"shifts": self._shifts}
        function = self.loss.function
        module = dict(function.state_dict()) if isinstance(function, nn.Module) else {}
        return seen | {"learnt": self.loss.learnt, "grouped": self.grouped, "module": module}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._shifts = state.get("shifts", self._shifts)
        self.scores = self.scores or state.get("scores")
        self.class_axis = self.class_axis or state.get("class_axis")
        if self.loss is not None and "learnt" in state:
            self.loss.learnt = dict(state["learnt"])
            self.grouped = state["grouped"]
            if isinstance(self.loss.function, nn.Module):
                self.loss.function.load_state_dict(state["module"], strict=False)

    def __repr__(self) -> str:
        function = self.loss.function if self.loss else None
        plain = getattr(function, "func", function)
        return f"Supervised({getattr(plain, '__name__', type(plain).__name__)})"


def _score(loss: Loss, prediction: Any, target: Any) -> tuple[Tensor, Any, Any]:
    return target.score(loss, prediction) if isinstance(target, Mixed) else loss(prediction, target)


def _is_sequences(target: Any) -> bool:
    return isinstance(target, Tensor) and target.ndim == 2 and not target.is_floating_point()


def _shifted(prediction: Any, target: Any, class_axis: int | None) -> Outputs:
    """Pair the scores at each position with the next token, as the loss does."""
    if not (_is_sequences(target) and isinstance(prediction, Tensor) and prediction.ndim == 3):
        return prediction, target
    if prediction.shape[:2] == target.shape and class_axis != 1:
        return prediction[:, :-1], target[:, 1:]
    if prediction.shape[::2] == target.shape:
        return prediction[..., :-1], target[:, 1:]
    one_short = target.shape[1] - 1 in prediction.shape[1:]  # The model left out the last token.
    return prediction, target[:, 1:] if one_short else target


@torch.no_grad()
def _is_next_token_loss(loss: Tensor, prediction: Any, target: Any) -> bool:
    if not isinstance(prediction, Tensor) or prediction.shape[:-1] != target.shape:
        return False
    if not ((target == IGNORED) | ((target >= 0) & (target < prediction.shape[-1]))).all():
        return False
    scores, target = prediction.float().mT, target.long()
    own = F.cross_entropy(scores, target)
    following = F.cross_entropy(scores[..., :-1], target[:, 1:])
    return bool(torch.isclose(following, loss.float()) and not torch.isclose(own, loss.float()))


def _device_type(value: Any) -> str:
    tensors = [value] if isinstance(value, Tensor) else leaves(value)
    return "cpu" if not tensors or tensors[0].is_cpu else tensors[0].device.type
