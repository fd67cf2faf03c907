"""`Trainer.export`: trace the prediction step, with its transforms and its evaluation weights."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from treadle.checkpoint.export import FreeLengths, write_program
from treadle.checkpoint.files import PathLike
from treadle.checkpoint.store import Place, Store
from treadle.data.sharded import unmarked
from treadle.engine.eval_mode import evaluating
from treadle.engine.parts import Parts
from treadle.errors import DataError
from treadle.nested import leaves
from treadle.predict.predictor import Predictor
from treadle.tasks.supervised import Supervised
from treadle.undo import Undo


def export(
    parts: Parts,
    store: Store,
    example: Any,
    path: PathLike,
    free_lengths: FreeLengths,
    model_kwargs: Mapping[str, Any] | None,
    at: Place | None,
) -> Path | str:
    """Write a program that returns what `predict` does. All ranks call it together."""
    parts.strategy.require_whole_model("export")
    batch = parts.open(example, "example", "auto").peek()
    if not leaves(batch):
        raise DataError("A program takes tensors, but `example` holds none. Tokenize it first.")
    forward = parts.forward(model_kwargs)
    all_inputs = isinstance(unmarked(example), tuple)
    if not all_inputs and _has_unused_target(parts, batch):
        batch, all_inputs = cast(Supervised, parts.task).split(batch)[0], True
    predictor = Predictor(forward, all_inputs, False)
    step = _PredictionStep(parts.model, forward.cast(predictor), batch)
    inputs = tuple(batch) if isinstance(batch, tuple | list) else batch
    with store.weights_from(at), evaluating(parts, None):
        # A transform that remembers its latest batch would be left with a traced one.
        undo = Undo([forward.task, *forward.batch_transforms, *forward.prediction_transforms])
        try:
            return parts.group.broadcast(lambda: write_program(step, inputs, path, free_lengths))
        finally:
            undo.restore()


def _has_unused_target(parts: Parts, batch: Any) -> bool:
    """Return whether `predict` splits a target off this batch, which the program must not need."""
    task = parts.task
    if not isinstance(task, Supervised) or hasattr(task, "predict"):
        return False
    if isinstance(batch, Mapping):  # An encoder-decoder makes its decoder's inputs from the labels.
        config = getattr(parts.model, "config", None)
        return not (task.grouped or getattr(config, "is_encoder_decoder", False))
    return isinstance(batch, tuple) and len(batch) > 1


class _PredictionStep(nn.Module):
    """Takes a batch's items as arguments, and returns its prediction in plain containers."""

    def __init__(self, model: nn.Module, predictor: Callable[[Any], Any], example: Any) -> None:
        super().__init__()
        self.model, self._predictor = model, predictor
        self._kind = type(example)
        forward: Any = partial(self._predict)
        if isinstance(example, Mapping):  # torch cannot give dynamic sizes to `**keywords`.
            forward.__signature__ = Signature(
                [Parameter(k, Parameter.KEYWORD_ONLY) for k in example]
            )
        self.forward = forward

    def _predict(self, *arguments: Any, **keywords: Any) -> Any:
        if issubclass(self._kind, Tensor):
            batch = arguments[0]
        else:
            batch = keywords or (list(arguments) if self._kind is list else arguments)
        return _plain(self._predictor(batch)[0])


def _plain(value: Any) -> Any:
    """Replace library classes, which loading would import, and drop objects such as a cache."""
    kept = Tensor, Mapping, tuple, list, int, float
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if isinstance(item, kept)}
    if isinstance(value, tuple | list):
        items = [_plain(item) if isinstance(item, kept) else None for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
