"""Measure throughput over all ranks: samples or tokens a second, and peak GPU memory."""

import math
from typing import Any

import torch

from treadle.data import Source
from treadle.engine.parts import Parts
from treadle.errors import SettingError


class Throughput:
    """Counts what a fit has trained on since the latest row of its history.

    The time is that of loading data and of updates. A fit's first update is left out, as start-up.
    A task that names a `weight_unit`, such as "tokens", is measured by its losses' weights.
    """

    def __init__(self, parts: Parts, source: Source) -> None:
        self._parts, self._source = parts, source
        self._unit = getattr(parts.task, "weight_unit", None)
        if self._unit is not None and not (isinstance(self._unit, str) and self._unit):
            raise SettingError(
                f"The task's weight_unit is {self._unit!r:.60}. Make it a word, such as 'tokens'."
            )
        self._count = 0.0
        self._since: float | None = None

    def add(self, window: list[Any], weight: float) -> None:
        """Count an update: this rank's batches, or the `weight`, which is that of all ranks."""
        if self._since is None:
            self._since = self._seconds()
        elif self._unit is not None:
            self._count += weight
        else:
            for batch in window:
                if self._source.counts(batch):
                    self._count += self._source.samples_in(batch) or math.nan

    def measure(self, restart: bool = False) -> dict[str, float]:
        """Return what could be measured so far. All ranks call it together."""
        device, now = self._parts.device, self._seconds()
        peak = torch.cuda.max_memory_allocated(device) / 2**20 if device.type == "cuda" else 0.0
        own = self._count, 0.0 if self._since is None else now - self._since, peak
        counts, times, peaks = zip(*self._parts.strategy.data_group.all_gather(own), strict=True)
        count = sum(counts) if self._unit is None else self._count
        found = {}
        if count > 0 and max(times) > 0:  # NaN, if the samples of a batch cannot be counted.
            found[f"{self._unit or 'samples'}_per_second"] = count / max(times)
        if peak:
            found["peak_memory_mb"] = max(peaks)
        if restart and self._since is not None:
            self._count, self._since = 0.0, now
        return found

    def _seconds(self) -> float:
        seconds = self._parts.timing.state_dict()
        return seconds["data"] + seconds["step"]
