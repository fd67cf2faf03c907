"""Bring the monitored values of `trainer.log` into the rows of the history."""

from collections.abc import Mapping
from typing import Any

from treadle.errors import SettingError
from treadle.metrics.logs import read_logs
from treadle.metrics.loss_meter import LossMeter
from treadle.optim.monitors import Monitors
from treadle.process_group import Group
from treadle.protocols import Stateful


class LoggedValues(Stateful):
    """The sum and count of each monitored value since it was last taken."""

    def __init__(self, monitors: Monitors, group: Group) -> None:
        self._monitors, self._group = monitors, group
        self._sums: dict[str, tuple[float, int]] = {}

    def add(self, name: str, value: Any) -> None:
        """Count a value that went to `trainer.log`, if it is monitored."""
        if name in self._monitors.logged:
            number = read_logs({name: value}).get(name)
            if not isinstance(number, float):
                raise SettingError(f"{name!r} is monitored, so log one number, not {value!r:.60}.")
            total, count = self._sums.get(name, (0.0, 0))
            self._sums[name] = total + number, count + 1
        elif isinstance(value, Mapping):
            for key, item in value.items():
                self.add(f"{name}/{key}", item)

    def take(self) -> dict[str, float]:
        """Return the means over all ranks, which so decide alike, and start afresh."""
        ranks, self._sums, meter = self._group.all_gather(self._sums), {}, LossMeter()
        for sums in ranks:
            for name, (total, count) in sums.items():
                meter.add(0.0, count, False, {name: total / count})
        return meter.logs

    def state_dict(self) -> dict[str, Any]:
        return dict(self._sums)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = dict(state)
