"""`MetricSet`: update a group of metrics batch by batch, and compute them on the whole set."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from treadle.errors import DataError, ModelError
from treadle.metrics.accumulator import Accumulator, Chunk, OutputSpec, Scores
from treadle.metrics.chunks import merge_batches, plain
from treadle.metrics.model_metric import SampleMeans
from treadle.metrics.registry import build_metrics
from treadle.metrics.results import flatten_result
from treadle.nested import leaves, map_leaves
from treadle.protocols import Direction, Stateful

# Scoring a small batch costs more than training on it, so batches are buffered up to this many
# elements. A fixed overhead for each batch bounds the number of buffered tensors too.
_CHUNK_SIZE = 2**20
_BATCH_OVERHEAD = 2**10


class MetricSet(Stateful):
    """Metrics that are updated batch by batch and computed on the whole set.

    Args:
        metrics: A name, a preset, a torchmetrics object, a function `(prediction, target)` or a
            `ModelMetric`; a sequence of those; or a dict that names them.
        scores: What the predictions are: `"logits"`, `"probabilities"` or `"values"`. With `None`,
            a metric whose value depends on that raises.
        ignore_index: The target that classification metrics leave out; by default torch's -100.
        class_axis: 1 or -1, for scores in which either axis could hold the classes. This and the
            two before it may be functions, which are called when the batches are read.

    Attributes:
        names: The metrics' names. One of several numbers is computed as `name/key`.
        functions: Those of the `ModelMetric`s. `update_from_model` takes what they return.
        directions: Whether lower or higher is better for each, or `None` if that is not known.

    >>> import torch
    >>> metrics = MetricSet(["accuracy", "recall"], scores="logits")
    >>> metrics.update(torch.tensor([2.0, -1.0, 0.5]), torch.tensor([1, 0, 0]))
    >>> metrics.update(torch.tensor([0.25]), torch.tensor([1]))
    >>> metrics.compute()
    {'accuracy': 0.75, 'recall': 1.0}
    """

    def __init__(
        self,
        metrics: Any,
        *,
        scores: Scores | Callable[[], Scores | None] | None = None,
        ignore_index: int | Callable[[], int | None] | None = None,
        class_axis: int | Callable[[], int | None] | None = None,
    ) -> None:
        spec = OutputSpec(scores, ignore_index, class_axis)
        self._metrics = build_metrics(metrics, spec)
        self._sources = {metric.accumulator: metric.source for metric in self._metrics.values()}
        self._accumulators = [each for each, source in self._sources.items() if source is None]
        self.functions = list({id(f): f for f in self._sources.values() if f is not None}.values())
        self.names: list[str] = list(self._metrics)
        self.directions: dict[str, Direction | None] = {
            name: metric.direction for name, metric in self._metrics.items()
        }
        self._pending: list[Chunk] = []
        self._pending_size = 0
        self._fed: set[Accumulator] = set()
        self._missed: set[Accumulator] = set()  # Added on a resume, after some of the batches.

    def __bool__(self) -> bool:
        """Return whether any metric takes the task's prediction and target."""
        return bool(self._accumulators)

    def update(self, prediction: Any, target: Any) -> None:
        """Add one batch. Its tensors are read later, so they must not be changed in place."""
        if not self._accumulators:
            return
        if isinstance(prediction, Tensor) and isinstance(target, Tensor):
            size = prediction.numel()
            if not size:
                return
            if prediction.requires_grad or target.requires_grad:
                prediction, target = prediction.detach(), target.detach()
        elif prediction is None:
            raise DataError(
                f"The metrics {self.names} have no prediction to score. Let the task return "
                "`Output(loss, prediction=..., target=...)`."
            )
        else:
            prediction, target = map_leaves(Tensor.detach, (prediction, target))
            size = sum(tensor.numel() for tensor in leaves(prediction))
        self._pending.append((prediction, target))
        self._pending_size += size + _BATCH_OVERHEAD
        if self._pending_size >= _CHUNK_SIZE:
            self.flush()

    def update_from_model(self, results: Sequence[Any]) -> None:
        """Add what each of `functions` returned for one batch."""
        for function, result in zip(self.functions, results, strict=True):
            for accumulator in (each for each, own in self._sources.items() if own is function):
                if isinstance(accumulator, SampleMeans):
                    accumulator.add(result, None)
                elif isinstance(result, tuple) and len(result) == 2:
                    accumulator.add(*result)
                else:
                    raise ModelError(
                        f"A td.ModelMetric's function returned {result!r:.60}. Return the tuple "
                        "(prediction, target) for its metrics to score."
                    )
                self._fed.add(accumulator)

    def compute(self) -> dict[str, Any]:
        """Return the floats and matrices for all batches since `reset`; NaN if there were none."""
        self.flush()
        results: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            fed = metric.accumulator in self._fed - self._missed
            results |= flatten_result(name, metric.value(metric.accumulator) if fed else math.nan)
        return results

    def reset(self) -> None:
        """Forget every batch."""
        self._pending, self._pending_size, self._fed, self._missed = [], 0, set(), set()
        for accumulator in self._sources:
            accumulator.reset()

    def state_dict(self) -> dict[str, Any]:
        # Flushing here would regroup the sums, so saving would change their last bits.
        return {
            "names": list(self.names),
            "waiting": plain(merge_batches(self._pending)),
            "waiting_size": self._pending_size,
            "empty": not self._fed,
            "tallies": [accumulator.state_dict() for accumulator in self._accumulators],
            "missed": bool(self._missed),
            "places": {
                name: self._accumulators.index(metric.accumulator)
                for name, metric in self._metrics.items()
                if metric.source is None and metric.accumulator not in self._missed
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore each metric by its name. One that has missed batches is NaN until `reset`."""
        self.reset()
        tallies = state["tallies"]
        if "places" in state:
            places = {n: at for n, at in state["places"].items() if n in self._metrics}
            saved = {self._metrics[name].accumulator: tallies[at] for name, at in places.items()}
        elif list(state["names"]) == self.names:  # An older checkpoint has only their order.
            saved = dict(zip(self._accumulators, tallies, strict=True))
        else:
            saved = {}
        if not state["empty"] or state.get("missed"):  # Otherwise all batches are still buffered.
            self._missed = set(self._accumulators) - set(saved)
        self._pending = map_leaves(Tensor.clone, list(state["waiting"]))
        self._pending_size = state["waiting_size"]
        self._fed = set() if state["empty"] else set(self._accumulators)
        for accumulator, tally in saved.items():
            accumulator.load_state_dict(tally)

    def expect_batches(self) -> None:
        """Note that batches have gone by. If none is held, every metric has missed them."""
        if not self._fed and not self._pending:
            self._missed = set(self._accumulators)

    def flush(self) -> None:
        """Pass the buffered batches to the accumulators, which raise on unusable input."""
        chunks = merge_batches(self._pending)
        self._pending, self._pending_size = [], 0
        for prediction, target in chunks:
            self._fed.update(self._accumulators)
            for accumulator in self._accumulators:
                accumulator.add(prediction, target)
