"""The validation of one fit: its sets, their metrics, and the columns that they report."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from treadle.data import Source
from treadle.data.streams import is_one_shot
from treadle.engine.evaluation import column_prefix, evaluate
from treadle.engine.forward import Forward
from treadle.engine.parts import Parts
from treadle.engine.validation_sets import ValidationSet
from treadle.errors import DataError
from treadle.metrics import MetricSet


class Validation:
    """Opens a fit's validation sets, and scores them in order.

    Attributes:
        sources, metrics: Those of each set, by its name.
    """

    def __init__(
        self, parts: Parts, sets: dict[str, ValidationSet], batch_size: Any, train: Source
    ) -> None:
        self._parts, self._sets = parts, sets
        self.sources: dict[str, Source] = {}
        self.metrics: dict[str, MetricSet] = {}
        for name, each in sets.items():
            with naming_set(name):
                size = each.size(batch_size)
                self.sources[name] = parts.shard(each.data, "valid", size, like=train)
            metrics = parts.metrics if each.metrics is None else each.metrics
            self.metrics[name] = parts.metric_set(metrics)

    @property
    def main_loss(self) -> str | None:
        """The column of the first set's loss, or `None` without validation data."""
        return next((f"{column_prefix('valid', name)}loss" for name in self.sources), None)

    def require_reusable(self) -> None:
        """Refuse data that would be spent before its second use."""
        if any(is_one_shot(each.data) for each in self._sets.values()):
            raise DataError(
                "`valid` is a generator, which can be read only once, but is needed after every "
                "epoch. Pass something re-iterable, such as a list or a DataLoader."
            )

    def run(self, forward: Forward, passes: int) -> dict[str, Any]:
        """Return every set's results, by column name. `passes` is how many runs are planned."""
        results: dict[str, Any] = {}
        for name, source in self.sources.items():
            with naming_set(name):
                metrics = self.metrics[name]
                found = evaluate(self._parts, forward, source, metrics, "valid", passes, name)
            results |= {column_prefix("valid", name) + key: found[key] for key in found}
        return results


@contextmanager
def naming_set(name: str) -> Iterator[None]:
    """Add the validation set's name to any error in the block."""
    try:
        yield
    except Exception as error:
        if name:
            error.add_note(f"This is about the validation set {name!r}.")
        raise
