"""A run folder that many processes use, and only rank 0 writes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from treadle.checkpoint.format.checkpoint import Checkpoint
from treadle.checkpoint.storage.folder import RunFolder
from treadle.checkpoint.storage.run import Run
from treadle.history import History
from treadle.process_group import Group

T = TypeVar("T")


class SharedFolder:
    """Has the methods of a `RunFolder`, which all processes must call together.

    Each gets rank 0's result or its error, and so all decide alike. Once an error has
    parted them, rank 0 finishes alone.
    """

    def __init__(self, run: Run, description: Mapping[str, Any], group: Group) -> None:
        self._group = group
        self.path = run.path.resolve()

        def create() -> None:
            self._folder = RunFolder(run, description)

        group.broadcast(create)
        self.is_open = True

    def _ask(self, question: Callable[[RunFolder], T]) -> Any:
        if not self._group.broken:
            return self._group.broadcast(lambda: question(self._folder))
        return None if self._group.rank else question(self._folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.is_open = False
        self._ask(RunFolder.close)

    @property
    def description(self) -> dict[str, Any]:
        return self._ask(lambda folder: folder.description)

    @property
    def saving(self) -> bool:
        return self._ask(lambda folder: folder.saving)

    def open(self) -> None:
        self._ask(RunFolder.open)
        self.is_open = True

    def describe(self, changes: Mapping[str, Any]) -> None:
        self._ask(lambda folder: folder.describe(changes))

    def newest(self) -> Checkpoint | None:
        return self._ask(RunFolder.newest)

    def checkpoints(self) -> list[Checkpoint]:
        return self._ask(RunFolder.checkpoints)

    def discard_if_empty(self) -> None:
        self._ask(RunFolder.discard_if_empty)

    def record(self, history: History) -> None:
        self._ask(lambda folder: folder.record(history))

    def save(
        self,
        weights: Mapping[str, Any],
        state: Any,
        info: Mapping[str, Any],
        name: str | None = None,
    ) -> Path:
        return self._ask(lambda folder: folder.save(weights, state, info, name))

    def wait(self) -> None:
        self._ask(RunFolder.wait)


Folder = RunFolder | SharedFolder


def open_folder(run: Run, description: Mapping[str, Any], group: Group) -> Folder:
    """Create or reopen a run folder for all the processes of `group`."""
    return (
        RunFolder(run, description)
        if group.world_size == 1
        else SharedFolder(run, description, group)
    )
