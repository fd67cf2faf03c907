"""Evaluate on many ranks, each with a shard of every batch, as one process would."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from treadle.data import Source
from treadle.data.batch_ops import BatchAxisError
from treadle.process_group import Group
from treadle.protocols import Output
from treadle.weighting import gradient_cache
from treadle.weighting.gradient_cache import JOINED_BYTES, BatchOutputs
from treadle.weighting.weighted import DECLARED, CapturedOutput, WeightedTask


class DistributedEvaluation:
    """Has the ranks agree on the loss's rule, and scores whole batches if it does not split."""

    def __init__(
        self, task: WeightedTask, source: Source, group: Group, call_model: Callable[..., Any]
    ) -> None:
        self._task, self._source, self._group = task, source, group
        self._call_model = call_model  # The loss may read the model's weights.
        self._agreed = task.rule is DECLARED
        task.kept_bytes = 0 if self._agreed else JOINED_BYTES // group.world_size

    def of_whole_batch(self, output: Output, batch: Any) -> Output:
        """Return a shard's output, to be weighted with the others. All ranks call it together."""
        task = self._task
        if not self._agreed:
            task.agree(self._group.all_gather(task.rule))
            self._agreed = task.rule.settled
            task.kept_bytes *= not (self._agreed and task.rule.splits)
        if task.rule.splits:
            return output
        output = replace(output, weight=None, reduction="mean")
        if task.staged is None or task.rule.reads_activations:
            return output
        outputs, own = (
            output.captured if isinstance(output, CapturedOutput) else (None, output.loss)
        )
        piece = BatchOutputs(
            outputs, self._source.samples_in(batch) if self._source.counts(batch) else 0
        )
        try:
            whole = gradient_cache.joined(gradient_cache.gather([piece], self._group, own.device))
        except BatchAxisError:
            return output
        # Whatever an output transform added to the loss stays.
        scored = self._call_model(task.staged.score, whole)
        return replace(output, loss=output.loss - own + scored.loss, logs=output.logs | scored.logs)
