"""The base class of loggers that write files, which are truncated whenever the history is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from treadle.checkpoint.files import PathLike, as_path, replacing
from treadle.errors import SettingError
from treadle.loggers.logger import Logger
from treadle.protocols import TrainerView


class Record(NamedTuple):
    """One complete record of a file, and the names that it logs at its step."""

    step: int
    names: list[str]
    data: bytes


class FileLogger(Logger, ABC):
    """A logger whose files are sequences of records.

    Attributes:
        path: Where it writes. By default that is known once a trainer with a run has used it.
    """

    default_name: str
    path: Path

    def __init__(
        self, path: PathLike | None = None, *, interval: int = 50, log_every: int | None = None
    ) -> None:
        super().__init__(interval, log_every=log_every)
        self._given = None if path is None else as_path(path).absolute()
        if self._given:
            self.path = self._given
        self._loaded_path: str | None = None
        self._held: set[tuple[int, str]] = set()
        self._last = 0  # The highest step in the files.

    @abstractmethod
    def files(self) -> list[Path]:
        """List the files that such a logger has written at `path`."""

    @abstractmethod
    def records(self, data: bytes) -> Iterator[Record]:
        """Split a file's contents, leaving out a last record that a crash cut short."""

    def open(self, trainer: TrainerView) -> None:
        if self._given is None:
            if trainer.run_folder is None:
                raise SettingError(
                    f"{type(self).__name__} has nowhere to write. Pass it a path, or pass "
                    "run=... to the trainer."
                )
            self.path = trainer.run_folder.absolute() / self.default_name
        records = (record for file in self.files() for record in self.records(file.read_bytes()))
        self._held = {(step, name) for step, names, _ in records for name in names}
        self._last = max((step for step, _ in self._held), default=0)
        is_ours = trainer.resumed or self._loaded_path == str(self.path)
        if self._last > trainer.state.step and not is_ours:
            raise SettingError(
                f"{self.path} holds another run's logs, up to step {self._last}. Choose another "
                "path, remove it, or resume that run: td.Run(folder, resume=True)."
            )
        self._keep_up_to(self._last)

    def holds(self, step: int, name: str) -> bool:
        return (step, name) in self._held

    def rewind(self, step: int) -> None:
        if self._last > step:
            self._keep_up_to(step)
            self._held, self._last = {key for key in self._held if key[0] <= step}, step

    def append(self, file: Path, data: bytes, step: int) -> None:
        """Add all of `data`, which goes up to `step`, to a file; or none of it."""
        self._last = max(self._last, step)
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab", buffering=0) as opened:
            length = opened.tell()
            if opened.write(data) != len(data):
                opened.truncate(length)
                raise OSError(f"There is no room for more in {file}")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"path": str(getattr(self, "path", ""))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._loaded_path = state["path"]

    def _keep_up_to(self, step: int) -> None:
        for file in self.files():
            data = file.read_bytes()
            kept = b"".join(record.data for record in self.records(data) if record.step <= step)
            if len(kept) < len(data):
                with replacing(file) as partial:
                    partial.write_bytes(kept)
