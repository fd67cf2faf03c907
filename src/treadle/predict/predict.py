"""The prediction loop: run the model on every batch and collect its outputs."""

from collections.abc import Callable
from typing import Any

from treadle.data import Source
from treadle.data.async_to_host import AsyncToHost
from treadle.engine.eval_batch_size import is_row_wise
from treadle.engine.eval_mode import evaluating
from treadle.engine.evaluation import in_stage, run_pass
from treadle.engine.forward import Forward
from treadle.engine.parts import Parts
from treadle.errors import ModelError
from treadle.nested import map_leaves
from treadle.predict.concat_outputs import Concatenator
from treadle.undo import Undo


def predict(
    parts: Parts,
    forward: Forward,
    source: Source,
    predictor: Callable[[Any], tuple[Any, Any]],
    seed: int,
) -> tuple[Any, Any]:
    """Return the predictions and targets of all batches, concatenated as NumPy arrays."""
    predictions, targets, group = Concatenator(), Concatenator(), parts.group

    def collect(batch: Any, found: tuple[Any, Any]) -> Any:
        to_host.add(source.samples_in(batch) or 0, *found)  # If unknown, concatenate on axis 0.
        return found[0]

    def keep(rows: int, prediction: Any, target: Any) -> None:
        predictions.add(prediction, rows)
        if target is not None:
            targets.add(target, rows)

    # Seeding the RNGs takes as long as a small model's forward pass on one row.
    may_draw = not (source.in_memory and is_row_wise(parts, forward))
    with (
        group.together(),
        in_stage(parts, "predict"),
        evaluating(parts, parts.strategy.data_group.rank_seed(seed) if may_draw else None),
    ):
        with source.pooled(keep) as pool:
            to_host = AsyncToHost(pool, parts.device, group.world_size > 1)
            run_pass(parts, forward, source, forward.cast(predictor), collect)
            to_host.flush()
        _find_batch_axis(parts, forward, source, predictor, predictions, targets)
    return predictions.join(), targets.join() if len(targets) == len(predictions) else None


def _find_batch_axis(
    parts: Parts,
    forward: Forward,
    source: Source,
    predictor: Callable[..., Any],
    *concatenators: Concatenator,
) -> None:
    """If equal batch sizes left the batch axis ambiguous, run a batch with one more sample."""
    sizes = [concatenator.ambiguous_batch_size() for concatenator in concatenators]
    rows, batch = max(sizes), parts.status.batch
    if not rows or (source.stacks and is_row_wise(parts, forward)):
        return
    # A sharded model swaps its parameters as it runs, which must not be undone.
    roots = [*forward.user_code(), *forward.prediction_transforms]
    undo = Undo(roots if parts.strategy.whole_model else [], parts.device)
    try:
        if not undo.complete:
            raise ModelError("the model holds state that an extra call would change for good")
        with undo.trial():
            larger = source.resized(batch, source.samples_in(batch) or rows, rows + 1)
            found = parts.strategy.call_model(forward.cast(predictor), larger)
            found = map_leaves(lambda tensor: tensor.detach().to("cpu", copy=True), found)
    except Exception as error:
        if rows == 1:  # Along the first axis, single samples still follow one another.
            return
        raise ModelError(
            f"Every batch has {rows} samples, and several axes of the result could hold them. A "
            f"batch of {rows + 1} would show which, but failed ({error!s:.200}). Choose a batch "
            "size that leaves a smaller last batch, or call predict for one batch at a time."
        ) from error
    for concatenator, size, value in zip(concatenators, sizes, found, strict=True):
        if size:
            concatenator.add_probe(value, rows + 1)
