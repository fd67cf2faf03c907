"""The one writer of a run folder."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from treadle.checkpoint import files
from treadle.checkpoint.format.checkpoint import Checkpoint, Draft, remove_checkpoint, sweep
from treadle.checkpoint.format.codec import decode, encode
from treadle.checkpoint.format.history_log import HISTORY_FILES, HistoryLog
from treadle.checkpoint.storage import retention
from treadle.checkpoint.storage.lock import WriterLock
from treadle.checkpoint.storage.reader import RUN_FILE, read_description
from treadle.checkpoint.storage.retention import CHECKPOINTS
from treadle.checkpoint.storage.run import Run
from treadle.errors import RunError, SettingError
from treadle.history import History


class RunFolder:
    """Create or reopen a run folder, and hold its lock until `close`.

    Args:
        run: The folder, whether to resume, and how many checkpoints to keep.
        description: For a new run: `settings`, versions, seed and model summary, without tensors.

    Attributes:
        path: The folder.
        resumed: Whether it held a run already.
        description: What `run.json` holds. On a resume, that is the earlier writer's.

    >>> import tempfile, torch
    >>> with tempfile.TemporaryDirectory() as path:
    ...     with RunFolder(Run(path), {"settings": {"lr": 0.1}}) as folder:
    ...         _ = folder.save({"bias": torch.ones(1)}, {"position": 7}, {"step": 7})
    ...     with RunFolder(Run(path, resume=True), {}) as folder:
    ...         folder.description, folder.newest().state()
    ({'settings': {'lr': 0.1}}, {'position': 7})
    """

    def __init__(self, run: Run, description: Mapping[str, Any]) -> None:
        self.path = run.path.resolve()
        self.description: dict[str, Any] = decode(encode(dict(description)))
        self._run = run
        self._log: HistoryLog | None = None
        self._known: list[Checkpoint] = []
        self._whole: Checkpoint | None = None
        self._damaged: list[Path] = []
        self._pending: Future[None] | None = None
        self._left: list[Path] | None = None  # The checkpoints as this writer left them.
        self._lock = WriterLock(self.path)
        self.open()

    def open(self) -> None:
        """Take the lock. After `close`, this goes on where the writer left off."""
        with files.reporting("open the run folder", self.path), ExitStack() as on_failure:
            files.make_folder(self.path)
            self._lock.acquire()
            on_failure.callback(self._lock.release)
            self.resumed = (self.path / RUN_FILE).exists()
            if self._left is not None and self._left != retention.checkpoint_paths(self.path):
                raise RunError(
                    f"{self.path} was changed by something else since this trainer last used it. "
                    "Make a new Trainer with run=Run(path, resume=True)."
                )
            if not self.resumed:
                self._create()
            elif self._left is None:
                self._reopen()
            for partial in files.partial_paths(self.path, RUN_FILE):
                partial.unlink()
            sweep(self.path / CHECKPOINTS)
            on_failure.pop_all()
        self._background = ThreadPoolExecutor(1, "treadle-save")

    @property
    def is_open(self) -> bool:
        """Return whether this writer holds the lock."""
        return self._lock.is_held

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def describe(self, changes: Mapping[str, Any]) -> None:
        """Set these top-level entries of the description, atomically."""
        self._require_open()
        encoded = encode({**self.description, **changes})
        with files.reporting("write", self.path / RUN_FILE):
            files.write_document(self.path / RUN_FILE, "run", {"description": encoded})
        self.description = decode(encoded)

    def newest(self) -> Checkpoint | None:
        """Return the newest checkpoint that is whole; `None` if none was saved.

        Each damaged one that it passes over brings a warning. If all are damaged, that is an error.
        The next `record` or `save` goes on from it, and nothing on disk changes until then.
        """
        self.wait()
        paths = retention.checkpoint_paths(self.path)[::-1]
        if not paths:
            return None
        checkpoint = retention.first_whole(paths, Checkpoint.verify)
        self._whole, self._damaged = checkpoint, paths[: paths.index(checkpoint.path)]
        return checkpoint

    def checkpoints(self) -> list[Checkpoint]:
        """List the checkpoints, oldest first, less those that `newest` found damaged."""
        self.wait()
        self._known = retention.read_all(self.path, warn=False, known=self._known)
        return [checkpoint for checkpoint in self._known if checkpoint.path not in self._damaged]

    def discard_if_empty(self) -> None:
        """Undo the making of a run that nothing was written to, so that the folder stays free."""
        if not self.resumed and self._log is None:
            self._require_open()
            with files.reporting("remove", self.path / RUN_FILE):
                (self.path / RUN_FILE).unlink(missing_ok=True)

    def record(self, history: History) -> None:
        """Bring the stored history in line with `history`, which may have grown or been cut."""
        self._open_log().record(history)

    def save(
        self,
        weights: Mapping[str, Any],
        state: Any,
        info: Mapping[str, Any],
        name: str | None = None,
    ) -> Path:
        """Add a checkpoint, tied to the history as last recorded, and give its folder's path.

        The tensors are free to change when this returns. The folder appears a little later, from
        a background thread, which then cleans up. `wait` waits for that, and a failure there is
        raised by the next `save`, `wait` or `close`.

        Args:
            weights: The plain model's `state_dict`, as it should be served.
            state: Whatever else a resume needs.
            info: Small facts. `step` is required. With a `score`, its `mode` (`"min"` or `"max"`)
                and its `monitor`, the checkpoint competes to be among the best.
            name: Keeps the checkpoint until the name is given to another.
        """
        if name is not None:
            check_name(name)
        if info.get("score") is not None and info.get("mode") not in ("min", "max"):
            raise SettingError(f'A score needs the mode "min" or "max", not {info.get("mode")!r}.')
        self.wait()
        info = {**info, "name": name, "history": self._open_log().marker}
        draft = Draft(retention.next_path(self.path, info["step"]), weights, state, info)
        if threading.main_thread().is_alive():
            self._pending = self._background.submit(self._commit, draft)
        else:  # Python is exiting, and starts no more threads.
            self._commit(draft)
        return draft.path

    @property
    def saving(self) -> bool:
        """Return whether a save is still under way, so that `save` and `wait` would block."""
        return self._pending is not None and not self._pending.done()

    def wait(self) -> None:
        """Wait until the latest save is on the disk, or raise its failure."""
        if self._pending is not None:
            failure = self._pending.exception()  # If this is interrupted, it is still pending.
            self._pending = None
            if failure is not None:
                raise failure

    def close(self) -> None:
        """Finish the latest save and let go of the folder. Closing twice is harmless."""
        try:
            self.wait()
        finally:
            self._background.shutdown()
            try:
                if self.is_open:
                    self._left = retention.checkpoint_paths(self.path)
            finally:
                self._lock.release()

    def _create(self) -> None:
        taken = [path for name in HISTORY_FILES if (path := self.path / name).exists()]
        if taken := taken + retention.checkpoint_paths(self.path):
            raise RunError(
                f"{taken[0]} is in the way: it belongs to something else, or to a run whose "
                f"{RUN_FILE} is missing. Move it, or choose another folder."
            )
        self.describe({})  # This one rename makes the folder a run; all else comes when needed.

    def _reopen(self) -> None:
        self.description = read_description(self.path)
        if not self._run.resume:
            raise already_holds_a_run(self.path)

    def _require_open(self) -> None:
        if not self.is_open:
            raise RunError(f"The run folder {self.path} was closed. Open it again to write to it.")
        self._check_lock()

    def _check_lock(self) -> None:
        with files.reporting("write to", self.path):
            self._lock.check()

    def _open_log(self) -> HistoryLog:
        self._require_open()
        if self._log is None:
            whole = self._whole or self.newest()
            self._log = HistoryLog(self.path, whole.info["history"] if whole else None)
        if self._damaged:
            # Out of the sequence, they cannot take a whole checkpoint's place among those kept.
            with files.reporting("set aside", self._damaged[-1]):
                while self._damaged:
                    path = self._damaged.pop()
                    path.rename(path.with_suffix(".damaged"))
        return self._log

    def _commit(self, draft: Draft) -> None:
        draft.commit(
            *(self.path / name for name in HISTORY_FILES), self.path, check=self._check_lock
        )
        with files.reporting("clean up", draft.path.parent):
            self._known = retention.read_all(self.path, warn=False, known=self._known)
            for checkpoint in retention.expendable(self._known, self._run.keep, self._run.best):
                remove_checkpoint(checkpoint.path)


def check_name(name: object) -> None:
    """Refuse what cannot name a checkpoint."""
    if not isinstance(name, str) or name in ("newest", "best", ""):
        raise SettingError(
            f'A checkpoint\'s name must be text other than "newest" or "best", not {name!r}.'
        )


def already_holds_a_run(path: Path) -> RunError:
    """Return the refusal to write over a run."""
    return RunError(
        f"{path} already holds a run. Go on with it by passing run=Run(path, resume=True), or "
        "choose another folder."
    )
