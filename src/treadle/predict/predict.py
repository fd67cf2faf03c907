"""Run the model on a whole set, leaving it as it was."""

from collections.abc import Callable
from typing import Any

from treadle.data import Source
from treadle.data.async_to_host import AsyncToHost
from treadle.engine.eval_batch_size import is_row_wise
from treadle.engine.eval_mode import evaluating
from treadle.engine.evaluation import in_stage, run_pass
from treadle.engine.forward import Forward
from treadle.engine.parts import Parts
from treadle.predict.concat_outputs import Concatenator
from treadle.predict.sample_axis import find_samples


def predict(
    parts: Parts,
    forward: Forward,
    source: Source,
    predictor: Callable[[Any], tuple[Any, Any]],
    seed: int,
) -> tuple[Any, Any]:
    """Give the predictions and the targets that `predictor` finds in each batch, in NumPy."""
    predictions, targets, group = Concatenator(), Concatenator(), parts.group

    def collect(batch: Any, found: tuple[Any, Any]) -> Any:
        to_host.add(source.samples_in(batch) or 0, *found)  # Unknown: join along the first axis.
        return found[0]

    def keep(rows: int, prediction: Any, target: Any) -> None:
        predictions.add(prediction, rows)
        if target is not None:
            targets.add(target, rows)

    # Seeding takes as long as a small model does for one row.
    may_draw = not (source.in_memory and is_row_wise(parts, forward))
    with (
        group.together(),
        in_stage(parts, "predict"),
        evaluating(parts, group.rank_seed(seed) if may_draw else None),
    ):
        with source.pooled(keep) as pool:
            to_host = AsyncToHost(pool, parts.device, group.world_size > 1)
            run_pass(parts, forward, source, forward.cast(predictor), collect)
            to_host.flush()
        find_samples(parts, forward, source, predictor, predictions, targets)
    return predictions.join(), targets.join() if len(targets) == len(predictions) else None
