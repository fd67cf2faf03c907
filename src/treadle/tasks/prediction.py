"""From a batch to a prediction, for any task."""

from collections.abc import Mapping
from typing import Any

from treadle.engine.forward import Forward
from treadle.errors import ModelError
from treadle.tasks.supervised import Supervised


class Predictor:
    """Gives the prediction and the target of each batch.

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

    def __call__(self, batch: Any) -> tuple[Any, Any]:
        forward, supervised = self._forward, self._supervised
        target = supervised.split(batch)[1] if self._with_targets else None
        if isinstance(batch, Mapping):
            # In a dict of inputs, a key named like a target is an input all the same.
            bare = supervised.grouped and not self._with_targets
        else:
            bare = self._all_inputs or not isinstance(batch, tuple) or len(batch) == 1
        # Transforms were written for training batches, so `None` holds the target's place.
        padded = bare and supervised is forward.task and supervised.loss is not None
        if padded:
            flat = type(batch) is tuple and not (supervised.grouped and len(batch) > 1)
            batch = (*batch, None) if flat else (batch, None)
        prediction = self._predict(forward.transform(batch, False), bare, padded)
        for transform in forward.prediction_transforms:
            prediction = transform.on_prediction(prediction)
            if prediction is None:
                name = type(transform).__name__
                raise ModelError(f"{name}.on_prediction gave None. Return the prediction.")
        return prediction, target

    def _predict(self, batch: Any, bare: bool, padded: bool) -> Any:
        forward, supervised = self._forward, self._supervised
        if hasattr(forward.task, "predict"):
            return forward.task.predict(forward.model, batch, **forward.model_kwargs)
        config = getattr(forward.model, "config", None)
        if isinstance(batch, Mapping) and getattr(config, "is_encoder_decoder", False):
            inputs: Any = batch  # Hugging Face makes the decoder's inputs from the labels.
        elif bare:
            inputs = batch[:-1] if padded else batch
            inputs = inputs[0] if type(inputs) is tuple and len(inputs) == 1 else inputs
        else:
            inputs = supervised.split(batch)[0]
        return supervised.call(forward.model, inputs, forward.model_kwargs)
