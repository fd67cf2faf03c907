"""The counters and latest results that outlive a fit, and the position within one."""

import math
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from treadle.data.columns import Columns
from treadle.protocols import Stage, State, Stateful

_SAVED = ("step", "epoch", "passes", "loss", "lr", "metrics", "stop_reason", "initialised")


@dataclass
class Status(Stateful):
    """What the engine writes and `trainer.state` shows.

    `passes` counts the epochs begun, and picks the order of the next one: a fit that ends in
    mid-epoch must not leave the next fit the same first batches.
    """

    step: int = 0
    epoch: int = 0
    passes: int = 0
    loss: float = math.nan
    lr: float = math.nan
    metrics: dict[str, float] = field(default_factory=dict)
    columns: Columns = field(default_factory=dict)  # Those of the tables last trained on.
    initialised: bool = False  # The weights are past the point for a task's `prepare`.
    later_stage: bool = False  # The next fit follows another of the same `fine_tune`.
    stage: Stage | None = None
    batch: Any = None
    output: Any = None
    stop_reason: str | None = None
    error: BaseException | None = None
    throughput: dict[str, float] = field(default_factory=dict)

    def view(self) -> State:
        """Return a read-only record of this moment."""
        return State(
            self.step, self.epoch, self.loss, self.lr, MappingProxyType(self.metrics),
            self.stage, self.batch, self.output, self.stop_reason, self.error,
            MappingProxyType(self.throughput),
        )  # fmt: skip

    def state_dict(self) -> dict[str, Any]:
        columns = {"columns": tuple(self.columns.values()), "column_places": tuple(self.columns)}
        return {name: getattr(self, name) for name in _SAVED} | columns

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _SAVED:
            setattr(self, name, state[name])
        places = state.get("column_places", map(str, range(len(state["columns"]))))
        self.columns = dict(zip(places, map(tuple, state["columns"]), strict=True))


@dataclass
class Position:
    """How far a fit has come. With it, the loop can be entered again between any two updates."""

    unprepared: bool = False  # The start-up pass is yet to be made.
    in_epoch: bool = False
    batches: int = 0  # Taken in this epoch.
    ending: bool = False  # `end_epoch` was called.
    idle_epochs: int = 0
    # Since the latest row of the history:
    unreported: bool = False
    logged: bool = False  # Loggers have had the next row's training results.
    updates: int = 0
    skipped: int = 0
    seconds: float = 0.0

    def start_row(self) -> None:
        """Begin to count towards the next row."""
        self.unreported = self.logged = False
        self.updates, self.skipped, self.seconds = 0, 0, 0.0
