"""`ModelMetric`: a metric that calls the model itself, as scoring generated text does."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from treadle.errors import ModelError, SettingError
from treadle.metrics.accumulator import Accumulator, Scores


@dataclass(frozen=True)
class ModelMetric:
    """A metric of `function(model, batch)`, for `metrics=`, such as ROUGE on generated text.

    The function gets each batch of a validation or of `evaluate`, as the task does: in eval mode,
    on any averaged weights, without gradients, and from the same RNG state each time. The value is
    that of the whole set, on any number of ranks. Training batches are never scored with it.

    Args:
        function: Returns `(prediction, target)` for `metrics`. Without `metrics` it returns a
            number for each sample (or token), or a dict of such, and their mean is reported under
            the function's name.
        metrics: What scores those pairs: anything that `td.Trainer(metrics=...)` takes.
        higher_is_better: The direction for monitors. By default, that of each of `metrics`.
        scores: For classification metrics: whether the prediction holds `"logits"` or
            `"probabilities"`.

    The function runs after the transforms and under autocast, and is never compiled. Its RNG state
    is its own, so adding it changes no other result. Under FSDP every rank runs every shard, since
    ranks must call the model equally often.

    It gets the same columns of a Hugging Face dataset as the task. For reference texts, decode the
    `labels`, or have your collate function return them under a key that is no column's name. The
    model gets that key too, and those from transformers ignore it.

    >>> import torch, treadle as td
    >>> def flipped(model, batch):
    ...     x, y = batch
    ...     return model(x.flip(1)), y
    >>> def largest(model, batch):
    ...     return model(batch[0]).amax(1)
    >>> metrics = ["accuracy", {"flipped": ModelMetric(flipped, "accuracy")}, ModelMetric(largest)]
    >>> trainer = td.Trainer(torch.nn.PReLU(), metrics=metrics)
    >>> trainer.evaluate((torch.eye(2), torch.arange(2)))
    {'accuracy': 1.0, 'flipped': 0.0, 'largest': 1.0}
    """

    function: Callable[[Any, Any], Any]
    metrics: Any = None
    _: KW_ONLY
    higher_is_better: bool | None = None
    scores: Scores | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise SettingError(
                f"ModelMetric takes a function (model, batch), but got {self.function!r:.60}."
            )


class SampleMeans(Accumulator):
    """The mean of a `ModelMetric`'s own numbers, or of each entry of its dicts."""

    def add(self, prediction: Any, target: Any) -> None:
        named = prediction if isinstance(prediction, Mapping) else {"": prediction}
        for name, values in named.items():
            try:
                numbers = torch.as_tensor(values, dtype=torch.float64, device="cpu")
            except (TypeError, ValueError, RuntimeError):
                numbers = None
            # A batch's mean would need its weight, and a tuple is a pair that lacks its metric.
            if numbers is None or numbers.ndim == 0 or isinstance(values, tuple):
                raise ModelError(
                    f"A td.ModelMetric's function returned {values!r:.60}. Return a tensor or list "
                    "with a number for each sample; or return (prediction, target), and pass what "
                    "scores them: td.ModelMetric(function, metrics)."
                )
            total, count = self.state.get(name, (0.0, 0))
            self.state[name] = total + numbers.sum(), count + numbers.numel()

    def means(self) -> Any:
        means = {name: total / count for name, (total, count) in self.state.items()}
        return means.get("", means)
