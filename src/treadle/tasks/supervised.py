"""The task behind `Trainer(model, loss)`: inputs go to the model, and its output to the loss."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from treadle.data.mixed import Mixed
from treadle.errors import DataError, ModelError, SettingError
from treadle.internals.tracing import is_tracing
from treadle.metrics.accumulator import Scores
from treadle.nested import leaves, map_leaves
from treadle.protocols import Output, Stateful
from treadle.randomness import RandomState
from treadle.tasks.any_loss import Loss, LossFunction, is_zero
from treadle.tasks.inspection import ClassTargets, PredictionUses
from treadle.tasks.losses import ClassLoss, TorchLoss, wrap_loss
from treadle.tasks.model_outputs import (
    IGNORED,
    Part,
    is_next_token_loss,
    is_sequences,
    select,
    shifted,
    takes,
)
from treadle.tasks.unshifted_labels import check_shifted
from treadle.weighting.weighted import LossTask, Outputs, as_output, is_terms, with_terms_summed

TARGET_KEYS = ("labels", "label", "target", "targets", "y")
HALF_TYPES = (torch.float16, torch.bfloat16)
# A loss, the prediction that it scored, perhaps its weight, and the target.
Scored = tuple[Any, ...]


class Supervised(LossTask, Stateful):
    """A task that minimizes `loss(model(inputs), target)`.

    `td.Trainer(model, loss)` builds one. Pass your own in place of `loss` to set these options.

    Args:
        loss: A function or module, which returns a tensor or a dict of terms to sum. With `None`,
            the model returns its own loss, as Hugging Face's and detection models do.
        n_inputs: How many items of a tuple batch are inputs; the rest are targets. By default all
            but the last.
        target: The key of the target in a dict batch. By default whichever of `labels`, `label`,
            `target`, `targets` and `y` it has.
        output: The part of the model's output that the loss and the metrics take: an index, a key
            or a function. By default a torch loss and the metrics take the first item of a tuple,
            or the `logits`; a loss of your own takes the whole output.
        metric_output: The part that the metrics take, if it is another than the loss's: an index,
            a key or a function.
        weight: `weight(prediction, target)` returns what your own loss is a mean over, such as the
            number of unmasked tokens. Gradient accumulation and evaluation then weight each batch
            by it, and make no extra calls of the loss to check it.
        reduction: `"sum"` or `"mean"` declares which of the two your own loss is.
        scores: How classification metrics read the prediction: as `"logits"`, `"probabilities"`,
            or `"values"` that estimate the target. By default, as the loss is seen to use it.
        class_axis: 1 or -1: the prediction's class axis, for metrics, if both would fit the
            target. By default the one that the loss is seen to use.

    If the loss calls `cross_entropy`, metrics leave out its `ignore_index`; if it scores each place
    on the next token, so do they. If the trainer has no loss and the model returns none in eval
    mode, as a detection model does, validation calls it on the inputs alone and reports only
    metrics.

    A cross-entropy of a causal model against its own input ids would teach it to copy, so it is an
    error that points to `td.CausalLM`. Autoencoders, masked models and models that shift their own
    input are told apart by a trial, and train. Under FSDP this is not checked.

    >>> task = Supervised(torch.nn.functional.l1_loss)
    >>> task(nn.Identity(), (torch.tensor([[1.0], [3.0]]), torch.tensor([0.0, 0.0]))).loss
    tensor(2.)
    """

    # It casts inputs for a half-precision model, so batches and targets can stay in float32.
    narrows_inputs = True
    # Defaults, since a pickled estimator's task may lack these, as may one that was restored to a
    # state from before it learnt them.
    class_axis: int | None = None
    _metric_output: Part | None = None
    _labels_checked = False
    # Whether a model without a loss gets the inputs alone in eval mode. Its first call shows it.
    _inputs_only: bool | None = None

    def __init__(
        self,
        loss: LossFunction | None = None,
        *,
        n_inputs: int | None = None,
        target: str | None = None,
        output: Part | None = None,
        metric_output: Part | None = None,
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
        self.output, self._metric_output = output, metric_output
        self.weight = weight
        self.reduction = reduction
        # Whether the result is the same, up to rounding, however the rows are batched.
        plain = type(self) is Supervised and output is None and weight is None and not reduction
        # What the loss takes its input for says nothing about another part of the output.
        known = self.loss if metric_output is None else None
        self.row_wise = plain and isinstance(known, TorchLoss)
        self.scores = scores or (known.scores if known else None)
        self.class_axis = 1 if class_axis is None and isinstance(known, ClassLoss) else class_axis
        self._watches = self.scores is None or not isinstance(known, TorchLoss)
        # A loss of the user's own gets float64 targets as they are, if it can take them.
        self.exact_targets = type(self) is Supervised and type(self.loss) is Loss
        # Whether the latest batch held its inputs in one tuple or dict, beside the target.
        self.grouped = False
        # Whether a model that returns its loss shifts the labels, as seen in its first eager call.
        self._shifts: bool | None = None
        self._input_type: torch.dtype | None = None

    @property
    def batch_keys(self) -> tuple[str, ...]:
        """The keys of a dict batch that the task may read. It passes all others to the model."""
        return (self.target,) if self.target else TARGET_KEYS if self.loss else ("labels",)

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
            prediction, target = shifted(prediction, target, self.class_axis)
        weight = None
        if self.weight is not None and loss is not None:
            weight = self.weight(prediction, self.split(batch)[1])
        summed = self.reduction == "sum"
        output = Output(loss, weight, "sum" if summed else "mean", prediction, target)
        return cast(Output, with_terms_summed(output))

    def outputs(self, model: Any, batch: Any, /, **model_kwargs: Any) -> Outputs:
        inputs, target = self.split(batch)
        if target is None and isinstance(batch, Mapping) and isinstance(self.loss, TorchLoss):
            raise DataError(
                f"The batch has the keys {list(batch)}, and none is known as the target. Name it: "
                "td.Supervised(loss, target=...)."
            )
        if not isinstance(inputs, Tensor) and not is_tracing():
            self.grouped = isinstance(batch, tuple) and inputs is batch[0]
        if not self._labels_checked and not is_tracing():
            self._check_labels(model, inputs, target, model_kwargs)
        result = self.call(model, inputs, model_kwargs)
        scored = self._for_loss(result)
        if self._metric_output is not None:
            scored = scored, self._for_metrics(result)
        if self._input_type is not None or torch.is_autocast_enabled(_device_type(scored)):
            scored = map_leaves(lambda t: t.float() if t.dtype in HALF_TYPES else t, scored)
        return scored, target

    def _check_labels(self, model: Any, inputs: Any, target: Any, model_kwargs: Any) -> None:
        if self.loss is not None and type(self.loss) in (Loss, ClassLoss):
            loss = self.loss.function

            def run(changed: Any) -> None:
                loss(self._for_loss(self.call(model, changed, model_kwargs)), target.long())

            check_shifted(model, inputs, target, run, [loss, self.output, model_kwargs])
        self._labels_checked = True

    def score(self, outputs: Outputs) -> Output:
        assert self.loss is not None
        scored = outputs[0]
        loss, _, weight, target = self._inspected(self._score, *outputs)
        if self.weight is not None:
            weight = self.weight(scored if self._metric_output is None else scored[0], target)
        summed = self.reduction == "sum" if self.reduction else self.loss.summed
        output = Output(loss, weight, "sum" if summed else "mean", *self.compared((scored, target)))
        return cast(Output, with_terms_summed(output))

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
        self._watches = unseen and is_zero(loss)
        return result

    def _score(self, scored: Any, target: Any) -> Scored:
        assert self.loss is not None
        own = scored if self._metric_output is None else scored[0]
        if torch.is_autocast_enabled(device_type := _device_type(own)):
            with torch.autocast(device_type, enabled=False):
                loss, weight, target = _score(self.loss, own, target)
        else:
            loss, weight, target = _score(self.loss, own, target)
        return loss, scored, weight, target

    def compared(self, outputs: Outputs) -> Outputs:
        prediction, target = outputs
        target = target.own if isinstance(target, Mixed) else target
        prediction = self._chosen(prediction, target)
        shifts = self.loss is not None and self.loss.shifts
        return shifted(prediction, target, self.class_axis) if shifts else (prediction, target)

    def _chosen(self, scored: Any, target: Any) -> Any:
        if self._metric_output is not None:
            return scored[1]
        whole = not (self._takes_all and isinstance(target, Tensor))
        return scored if whole else select(scored, None)

    def _for_loss(self, result: Any) -> Any:
        return result if self._takes_all else select(result, self.output)

    def _for_metrics(self, result: Any) -> Any:
        if self._metric_output is None:
            return select(result, self.output)
        return select(result, self._metric_output, "metric_output")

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

    def _model_loss(self, model: Any, batch: Any, model_kwargs: Mapping[str, Any]) -> Scored:
        """Return the model's own loss. Outside training it may have none."""
        if getattr(model, "training", True):
            scored = self._own_loss(model, batch, model_kwargs)
            if scored[0] is None:
                raise ModelError(
                    "No loss was given, and the model does not return one. Pass one, as in "
                    "td.Trainer(model, F.cross_entropy), or put the labels in the batch."
                )
            return scored
        inputs, target = self.split(batch)
        if isinstance(batch, (tuple, list)) and target is not None:  # Each item is one argument.
            inputs = tuple(batch[: self.n_inputs or -1])
        if self._inputs_only is None and target is not None and not is_tracing():
            separable = takes(model, inputs, model_kwargs)
            if separable and takes(model, batch, model_kwargs):
                random = RandomState(next(iter(leaves(batch)), torch.empty(0)).device)
                if (scored := self._own_loss(model, batch, model_kwargs))[0] is not None:
                    self._inputs_only = False
                    return scored
                random.restore()  # What it predicts with the target in hand is not to be scored.
            self._inputs_only = separable
        if not self._inputs_only or target is None:
            return self._own_loss(model, batch, model_kwargs)
        result = self.call(model, inputs, model_kwargs)
        chosen = self.output is not None or self._metric_output is not None
        whole = not (chosen or isinstance(target, Tensor))  # Such as a list of detections.
        return None, result if whole else self._for_metrics(result), target

    def _own_loss(self, model: Any, batch: Any, model_kwargs: Mapping[str, Any]) -> Scored:
        target = self.split(batch)[1] if isinstance(batch, Mapping) else None
        seen = None
        if self._shifts is None and is_sequences(target) and not is_tracing():
            with ClassTargets(cast(Tensor, target)) as seen:
                result = self.call(model, batch, model_kwargs)
        else:
            result = self.call(model, batch, model_kwargs)
        if is_terms(result) and not any(term.ndim for term in result.values()):
            return result, None, target
        if isinstance(result, Mapping):
            loss, prediction = result.get("loss"), select(result, self.output)
        elif type(result) in (tuple, list):
            loss, prediction = result[0], result[1] if len(result) > 1 else None
        else:
            loss, prediction = getattr(result, "loss", result), getattr(result, "logits", None)
        if not (is_terms(loss) or (isinstance(loss, Tensor) and loss.numel() == 1)):
            return None, None, target
        if seen is not None:
            self._shifts = seen.shifted
            if seen.shifted is None:  # No torch loss was seen, as with a fused kernel.
                total = as_output(loss).loss
                self._shifts = is_next_token_loss(total, prediction, target)
        return (
            loss,
            prediction if self._metric_output is None else self._for_metrics(result),
            target,
        )

    def sample_losses(self, output: Output) -> Tensor | None:
        """Return each sample's loss in `output`, or `None` unless the loss is a torch built-in."""
        if self.loss is None or self._metric_output is not None:
            return None
        return self.loss.of_samples(output.prediction, output.target, output.reduction == "sum")

    def check(self, batch: Any) -> None:
        """Raise if the batch's target holds values that the loss cannot take."""
        if self.loss is not None:
            self.loss.check(self.split(batch)[1])

    def state_dict(self) -> dict[str, Any]:
        shown: dict[str, Any] = {"scores": self.scores, "class_axis": self.class_axis}
        shown |= {"inputs_only": self._inputs_only, "labels_checked": self._labels_checked}
        seen = {name: value for name, value in shown.items() if value is not None}
        if self.loss is None:
            return seen if self._shifts is None else seen | {"shifts": self._shifts}
        function = self.loss.function
        module = dict(function.state_dict()) if isinstance(function, nn.Module) else {}
        return seen | {"learnt": self.loss.learnt, "grouped": self.grouped, "module": module}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._shifts = state.get("shifts", self._shifts)
        self._inputs_only = state.get("inputs_only")
        self._labels_checked = state.get("labels_checked", True)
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


def _score(loss: Loss, prediction: Any, target: Any) -> tuple[Any, Any, Any]:
    if not isinstance(target, Mixed):
        return loss(prediction, target)
    names: list[str] = []

    def stacked(prediction: Any, target: Any) -> tuple[Any, Any, Any]:
        value, weight, used = loss(prediction, target)
        if isinstance(value, Mapping):
            names[:], value = list(value), torch.stack([t.reshape(()) for t in value.values()])
        return value, weight, used

    value, weight, used = target.score(stacked, prediction)
    return dict(zip(names, value.unbind(), strict=True)) if names else value, weight, used


def _device_type(value: Any) -> str:
    tensors = [value] if isinstance(value, Tensor) else leaves(value)
    return "cpu" if not tensors or tensors[0].is_cpu else tensors[0].device.type
