"""The prediction step: from one batch to its prediction and target, for any task."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from treadle.engine.forward import Forward, returned
from treadle.predict.concat_outputs import PerSample
from treadle.tasks.supervised import Supervised


class Predictor:
    """Returns the prediction and the target of each batch.

    A task's own `predict(model, batch)` is used if it has one. Otherwise the model is called as
    in supervised training.

    Args:
        forward: The model, the task, the transforms and the fixed keyword arguments.
        all_inputs: Whether a tuple holds no target.
        with_targets: Whether targets are wanted.
    """

    def __init__(self, forward: Forward, all_inputs: bool, with_targets: bool) -> None:
        self._forward = forward
        self._all_inputs = all_inputs
        self._with_targets = with_targets
        task = forward.task
        self._supervised = task if isinstance(task, Supervised) else Supervised()
        self._own = getattr(task, "predict", None)
        # Transforms were written for training batches, so `None` holds the target's place.
        self._pads = self._supervised is task and self._supervised.loss is not None
        # Hugging Face makes a decoder's inputs from the labels.
        config = getattr(forward.model, "config", None)
        self._needs_labels = getattr(config, "is_encoder_decoder", False)

    def __call__(self, batch: Any) -> tuple[Any, Any]:
        forward, supervised = self._forward, self._supervised
        target = supervised.split(batch)[1] if self._with_targets else None
        if isinstance(batch, (tuple, Tensor)):
            bare = not isinstance(batch, tuple) or len(batch) == 1 or self._all_inputs
        else:  # In a dict of inputs, a key named like a target is an input all the same.
            bare = not isinstance(batch, Mapping) or (supervised.grouped and not self._with_targets)
        if padded := bare and self._pads:
            flat = type(batch) is tuple and not (supervised.grouped and len(batch) > 1)
            batch = (*batch, None) if flat else (batch, None)
        if forward.batch_transforms:
            batch = forward.transform(batch, False)

        if self._own is not None:
            prediction = self._own(forward.model, batch, **forward.model_kwargs)
        else:
            if self._needs_labels and isinstance(batch, Mapping):
                inputs: Any = batch
            elif bare:
                inputs = batch[:-1] if padded else batch
                inputs = inputs[0] if type(inputs) is tuple and len(inputs) == 1 else inputs
            else:
                inputs = supervised.split(batch)[0]
            prediction = supervised.call(forward.model, inputs, forward.model_kwargs)

        for transform in forward.prediction_transforms:
            prediction = returned(transform.on_prediction(prediction), transform, "prediction")
        samples = batch[0] if type(batch) is tuple else batch
        if type(samples) is list:  # Then a list of that length has an item for each sample.
            return _marked(prediction, len(samples)), _marked(target, len(samples))
        return prediction, target


def _marked(value: Any, samples: int) -> Any:
    return PerSample(value) if type(value) is list and len(value) == samples else value
