"""Open the data and choose the weights for `Trainer.evaluate` and `Trainer.predict`."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from treadle.checkpoint.store import Place, Store
from treadle.data.sharded import unmarked
from treadle.engine import evaluation
from treadle.engine.parts import Parts
from treadle.engine.validation import naming_set
from treadle.engine.validation_sets import evaluation_sets
from treadle.errors import DataError, SettingError
from treadle.predict.predict import predict as run_predictor
from treadle.predict.predictor import Predictor


def evaluate(
    parts: Parts,
    store: Store,
    data: Any,
    batch_size: Any,
    metrics: Any,
    model_kwargs: Mapping[str, Any] | None,
    at: Place | None,
    stage: Literal["evaluate", "test"],
    per_sample: bool,
) -> dict[str, Any]:
    """Return the loss and the metrics on `data`, and record those of a test in the run."""
    if stage not in ("evaluate", "test"):
        raise SettingError(f"stage={stage!r} is unknown. Pass 'test', or leave it out.")
    results: dict[str, Any] = {}
    for name, each in evaluation_sets(data, parts.status.metrics).items():
        wanted = next((m for m in (each.metrics, metrics) if m is not None), parts.metrics)
        with naming_set(name):
            chosen = parts.metric_set(wanted)
            size = batch_size if each.data is data else each.size(batch_size)
            with parts.group.together():
                source = parts.shard(each.data, "data", size, scored=True)
            if per_sample:
                source.require_order("loss", "")
            forward = parts.forward(model_kwargs, stage)
            forward.per_sample = per_sample
            with store.weights_from(at):
                found = evaluation.evaluate(parts, forward, source, chosen, stage, set_name=name)
        results |= {f"{name}/{key}" if name else key: value for key, value in found.items()}
    if stage == "test" and store.checkpointer is not None:
        stored = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in results.items()}
        store.checkpointer.record_test(parts, at, stored)
    return results


def predict(
    parts: Parts,
    store: Store,
    data: Any,
    batch_size: Any,
    with_targets: bool,
    model_kwargs: Mapping[str, Any] | None,
    at: Place | None,
    next_seed: Callable[[], int],
) -> Any:
    """Return the predictions for `data`, and with `with_targets` its targets too."""
    with parts.group.together():
        source = parts.shard(data, "data", batch_size, scored=with_targets)
    if not with_targets:
        source.require_order("prediction", ", or ask for with_targets=True")
    forward = parts.forward(model_kwargs)
    all_inputs = isinstance(unmarked(data), tuple) and not with_targets
    predictor = Predictor(forward, all_inputs, with_targets)
    seed = next_seed()  # Only now, so that a refused call uses up no draws.
    with store.weights_from(at):
        predictions, targets = run_predictor(parts, forward, source, predictor, seed)
    if with_targets and targets is None:
        raise DataError("with_targets=True, but `data` has no target. Pass (inputs, target).")
    return (predictions, targets) if with_targets else predictions
