"""The names that a fit can monitor, with those that only its first row can confirm."""

import difflib
from collections.abc import Iterable, Mapping, Sequence

from treadle.errors import SettingError
from treadle.protocols import Direction


class Monitors(dict[str, Direction | None]):
    """A plan's `monitors`: each name with its better direction.

    The keys of a metric's dict, the terms of a loss and what goes to `trainer.log` are not known
    before training. A monitor of those is admitted, and must then appear in the first row.

    Args:
        reserved: Names of metrics. A monitor of one that is absent is a mistake, and not a log.

    Attributes:
        declared: The names that a task or callback has declared. A row may lack them.
        logged: The names whose values `trainer.log` supplies.
    """

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._reserved = set(reserved)
        self.declared: set[str] = set()
        self.logged: set[str] = set()
        self._awaited: set[str] = set()

    def add_stage(self, prefix: str, metrics: Mapping[str, Direction | None], task: object) -> None:
        """Add what training or a validation set reports: the loss, metrics and the task's own."""
        self[f"{prefix}loss"] = "min"
        self.update({prefix + name: way for name, way in metrics.items()})
        self.declare(getattr(task, "log_directions", {}), prefix)
        if prefix != "train_":
            self.declare(getattr(task, "metric_directions", {}), prefix)

    def declare(self, directions: Mapping[str, Direction | None], prefix: str = "") -> None:
        """Add the names that a task or callback says it will report."""
        for name, direction in directions.items():
            if direction not in ("min", "max", None):
                raise SettingError(
                    f"{name!r} is declared with the direction {direction!r}. Use 'min' or 'max'."
                )
            self[prefix + name] = direction
            self.declared.add(prefix + name)

    def admit(self, monitor: str, mode: Direction | None) -> None:
        """Note that `monitor` is in use, and add it if the fit may turn out to report it."""
        names = monitor, f"valid_{monitor}"
        known = [name for name in names if name in self]
        parts = [(name, whole) for name in names for whole in self if name.startswith(f"{whole}/")]
        if known:
            name = known[0]
        elif parts:
            name, whole = parts[0]
            self[name] = self[whole]
        elif mode and not self._is_mistaken(_bare(monitor)):
            self[name := monitor] = None
            self.logged.add(name)
        else:
            return
        self._awaited |= {name} - self.declared

    def _is_mistaken(self, name: str) -> bool:
        close = difflib.get_close_matches(name, [*map(_bare, self)], cutoff=0.8)
        return bool(close) or name in self._reserved

    def confirm(self, rows: Sequence[Mapping[str, float]]) -> None:
        """Raise for a monitor that no row holds, since it would wait for ever."""
        for name in sorted(self._awaited):
            if not any(name in row for row in reversed(rows)):
                rarely = (
                    " If trainer.log supplies it less often than every row, declare it in your "
                    f"callback: log_directions = {{{name!r}: 'min' or 'max'}}."
                )
                raise SettingError(
                    f"{name!r} is monitored, but the history has only {list(rows[-1])}. Pass one "
                    "of those as `monitor`." + (rarely if name in self.logged else "")
                )
        self._awaited.clear()


def _bare(name: str) -> str:
    """Return a name without its stage and its validation set."""
    return name.removeprefix("valid_").removeprefix("train_").rpartition("/")[2]
