"""Read a run folder, also while it is being written."""

from pathlib import Path
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.backend import LOCAL, Storage
from treadle.checkpoint.files import RUN_FILE as RUN_FILE
from treadle.checkpoint.files import PathLike
from treadle.checkpoint.format.checkpoint import Checkpoint
from treadle.checkpoint.format.codec import decode
from treadle.checkpoint.format.history_log import HISTORY_FILES, read_history
from treadle.checkpoint.storage import retention
from treadle.checkpoint.storage.remote import TemporaryStorage, bucket_of
from treadle.errors import RunError
from treadle.history import History


def folder_of(run: PathLike) -> Path:
    """Return a run's folder as an absolute path."""
    wanted = "the folder that was given to Trainer(..., run='runs/name')"
    return files.as_path(run, "A run", wanted).resolve()


def read_description(run: Path) -> dict[str, Any]:
    """Return what the run's writer said of it: settings, versions, seed and model summary."""
    return decode(files.read_document(run / RUN_FILE, "run")["description"])


def fetch_history(run: Path, storage: Storage) -> Path:
    """Return `run`, once the history's files can be read there."""
    with files.reporting("read", run):
        for name in HISTORY_FILES:
            storage.fetch(run / name)
    return run


def history_at(run: Path, checkpoint: Checkpoint) -> History:
    """Return the history as it was at the moment that one of a run's checkpoints holds."""
    fetch_history(run, checkpoint.storage)
    return read_history(run, checkpoint.info["history"], info=checkpoint.info)


class StoredRun:
    """A read-only view of a run folder, from `Run.open`.

    `history` and `checkpoints` are read afresh each time, so they follow a run in progress.

    Attributes:
        path: The folder. For a URL it is a temporary one, with the files that have been read.
        location: The folder's path, or the URL without credentials.
        description: The settings, versions, seed and model summary.
        storage: Where its files come from.
    """

    def __init__(self, path: PathLike) -> None:
        self.storage: Storage = LOCAL
        if bucket := bucket_of(path):
            self.storage = remote = TemporaryStorage(bucket)
            self.path = remote.root
        else:
            self.path = folder_of(path)
        self.location = self.storage.locate(self.path)
        with files.reporting("read", self.path):
            if not self.storage.fetch(self.path / RUN_FILE).is_file():
                reason = f"it has no {RUN_FILE}" if self.path.exists() else "it does not exist"
                found = map(Path, bucket.files()) if bucket else self.path.glob(f"*/{RUN_FILE}")
                if inside := sorted(file.parent.name for file in found if file.name == RUN_FILE):
                    reason += f". Name a run inside it, such as {inside[0]!r}"
                raise RunError(f"{self.location} is not a run folder: {reason}.")
        self.description = read_description(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run.open({self.location!r})"

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that the run was trained with."""
        return self.description.get("settings", {})

    @property
    def config(self) -> dict[str, Any]:
        """The `config` that the run was given, in JSON's types."""
        return self.description.get("config") or {}

    @property
    def launches(self) -> list[dict[str, Any]]:
        """The `command`, git `commit` and `dirty` flag of the start, and of resumes that differ."""
        return self.description.get("launches", [])

    @property
    def history(self) -> History:
        """The history as far as it was written, which may be beyond the newest checkpoint."""
        checkpoints = retention.read_all(self.path, self.storage, warn=False)
        marker = checkpoints[-1].info["history"] if checkpoints else None
        return read_history(fetch_history(self.path, self.storage), marker, to_end=True)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints, oldest first."""
        return retention.read_all(self.path, self.storage)

    def checkpoint(self, which: str | int = "newest") -> Checkpoint:
        """Return the `"newest"` or `"best"` checkpoint, or the one with this name or step.

        If it is damaged, the next newest or best is returned, with a warning.
        """
        return retention.find(self.path, which, self.storage)

    def history_at(self, checkpoint: Checkpoint) -> History:
        """Return the history as it was when one of this run's checkpoints was saved."""
        return history_at(self.path, checkpoint)
