"""Find which axis of a prediction holds the samples, where all batches had one size."""

from collections.abc import Callable
from typing import Any

from treadle.data import Source
from treadle.engine.eval_batch_size import is_row_wise
from treadle.engine.forward import Forward
from treadle.engine.parts import Parts
from treadle.errors import ModelError
from treadle.nested import map_leaves
from treadle.predict.concat_outputs import Concatenator
from treadle.undo import Undo


def find_samples(
    parts: Parts,
    forward: Forward,
    source: Source,
    predictor: Callable[..., Any],
    *concatenators: Concatenator,
) -> None:
    """After a pass, show the concatenators that are in doubt a batch with one sample more."""
    sizes = [concatenator.doubtful_size() for concatenator in concatenators]
    rows, batch = max(sizes), parts.status.batch
    if not rows or (source.stacks and is_row_wise(parts, forward)):
        return
    # A sharded model swaps its parameters as it runs, which must not be undone.
    roots = (
        []
        if not parts.strategy.whole_model
        else [*forward.user_code(), *forward.prediction_transforms]
    )
    undo = Undo(roots, parts.device)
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
            concatenator.compare(value, rows + 1)
