"""Write a run folder: its description, its history and, in the background, its checkpoints."""

import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import wraps
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from treadle.checkpoint import files
from treadle.checkpoint.backend import LOCAL
from treadle.checkpoint.files import DamagedError
from treadle.checkpoint.format.checkpoint import Checkpoint, frozen_path, read_checkpoint
from treadle.checkpoint.format.codec import decode, encode
from treadle.checkpoint.format.history_log import HISTORY_FILES, HistoryLog
from treadle.checkpoint.format.layout import FROZEN, digest, lay_out, writers
from treadle.checkpoint.format.writer import Draft, on_every_rank, remove_checkpoint, sweep
from treadle.checkpoint.storage import retention
from treadle.checkpoint.storage.lock import WriterLock
from treadle.checkpoint.storage.reader import RUN_FILE, fetch_history, read_description
from treadle.checkpoint.storage.retention import CHECKPOINTS
from treadle.checkpoint.storage.run import Run
from treadle.errors import RunError, SettingError
from treadle.history import History
from treadle.process_group import Group

# After an error on some rank: how long rank 0 still waits for the others' shards.
GRACE_SECONDS = 5.0
Method = TypeVar("Method", bound=Callable[..., Any])


def on_rank_0(method: Method) -> Method:
    """Run a method on rank 0, and send its result or error to all, unless an error parted them."""

    @wraps(method)
    def call(self: "RunFolder", *arguments: Any) -> Any:
        def alone() -> Any:
            with self._group.alone():  # It may call other such methods.
                return method(self, *arguments)

        if self._group.broken:
            return None if self._group.rank else alone()
        return self._group.broadcast(alone)

    return cast(Method, call)


class RunFolder:
    """Create or reopen a run folder, and hold its lock until `close`.

    All ranks of `group` call each method together. Rank 0 writes everything but the others' shards.

    Args:
        run: The folder, whether to resume, and how many checkpoints to keep.
        description: For a new run: `settings`, versions, seed and model summary, without tensors.

    >>> import tempfile, torch
    >>> with tempfile.TemporaryDirectory() as path:
    ...     with RunFolder(Run(path), {"settings": {"lr": 0.1}}) as folder:
    ...         _ = folder.save({"bias": torch.ones(1)}, {"position": 7}, {"step": 7})
    ...     with RunFolder(Run(path, resume=True), {}) as folder:
    ...         folder.description(), folder.newest().state()
    ({'settings': {'lr': 0.1}}, {'position': 7})
    """

    def __init__(
        self, run: Run, description: Mapping[str, Any], group: Group | None = None
    ) -> None:
        self.path = run.path.resolve()
        self._run, self._storage, self._group = run, run.storage, group or Group()
        self._description: dict[str, Any] = decode(encode(dict(description)))
        self._log: HistoryLog | None = None
        self._known: list[Checkpoint] = []
        self._whole: Checkpoint | None = None
        self._damaged: list[Path] = []
        self._drafts: list[Draft] = []
        self._pending: Future[None] | None = None
        self._verified: set[Path] = set()  # Folders of frozen weights.
        self._left: list[Path] | None = None  # The checkpoints as this writer left them.
        self._lock = WriterLock(self.path, run.location)
        self.open()

    def open(self) -> None:
        """Take the lock. After `close`, this continues where the writer left off."""
        self._acquire()
        try:
            if not self._group.broken:  # Other hosts have caches of their own.
                on_every_rank(self._group, self._storage.refresh if self._group.rank else list)
        except BaseException:
            self._release()
            raise
        self.is_open = True
        self._background = ThreadPoolExecutor(1, "treadle-save")

    def close(self) -> None:
        """Finish the latest save and release the lock. Closing twice is harmless."""
        try:
            self.flush()
        finally:
            self.is_open = False
            self._lose_patience(GRACE_SECONDS)
            self._background.shutdown()
            try:
                if self._lock.is_held:
                    self._left = self._paths()
            finally:
                self._release()
        if not self._group.broken:
            self._group.all_gather(None)  # A barrier: any rank may open the folder next.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @on_rank_0
    def description(self) -> dict[str, Any]:
        """Return what `run.json` holds. On a resume, that is the earlier writer's."""
        return self._description

    @on_rank_0
    def describe(self, changes: Mapping[str, Any]) -> None:
        """Set these top-level entries of the description, atomically."""
        self._check_lock()
        encoded = encode({**self._description, **changes})
        with files.reporting("write", self.path / RUN_FILE):
            fields = {"description": encoded}
            files.write_document(self.path / RUN_FILE, "run", fields, self._storage.publish)
        self._description = decode(encoded)

    def newest(self) -> Checkpoint | None:
        """Return the newest checkpoint that is intact; `None` if none was saved.

        Each damaged one that is skipped brings a warning. If all are damaged, that is an error.
        The next `record` or `save` continues from it, and nothing on disk changes until then.
        """
        checkpoint = self._newest()
        return checkpoint and checkpoint.through(self._storage)

    @on_rank_0
    def _newest(self) -> Checkpoint | None:
        self.wait()
        if not (paths := self._paths()[::-1]):
            return None
        checkpoint = retention.first_intact(paths, self._storage)
        self._whole, self._damaged = checkpoint, paths[: paths.index(checkpoint.path)]
        if checkpoint.frozen:
            self._verified.add(frozen_path(self.path, checkpoint.frozen))
        return checkpoint.through(LOCAL)

    def checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints, oldest first, less those that `newest` found damaged."""
        self.wait()
        return [each.through(self._storage) for each in self._usable() or ()]

    @on_rank_0
    def discard_if_empty(self) -> None:
        """Undo the making of a run that nothing was written to, so that the folder stays free."""
        if not self._resumed and self._log is None:
            self._check_lock()
            with files.reporting("remove", self.path / RUN_FILE):
                (self.path / RUN_FILE).unlink(missing_ok=True)

    @on_rank_0
    def record(self, history: History) -> None:
        """Bring the stored history in line with `history`, which may have grown or been cut."""
        self._open_log().record(history)

    def save(
        self,
        weights: Mapping[str, Any],
        state: Any,
        info: Mapping[str, Any],
        name: str | None = None,
        frozen: Collection[str] = (),
    ) -> Path:
        """Add a checkpoint, tied to the history as last recorded, and return its folder's path.

        The tensors are free to change when this returns. The folder appears a little later, from
        a background thread, which then cleans up. `wait` waits for that, and a failure there is
        raised by the next `save`, `wait` or `close`.

        Args:
            weights: The plain model's `state_dict`, as evaluation uses it.
            state: Whatever else a resume needs.
            info: Small facts. `step` is required. With a `score`, its `mode` (`"min"` or `"max"`)
                and its `monitor`, the checkpoint competes to be among the best.
            name: Keeps the checkpoint until the name is given to another.
            frozen: Keys of `weights` that are stored once for as long as their values stay equal.
        """
        if name is not None:
            check_name(name)
        if info.get("score") is not None and info.get("mode") not in ("min", "max"):
            raise SettingError(f'A score needs the mode "min" or "max", not {info.get("mode")!r}.')
        self.wait()
        write = RunFolder._write
        if writers(weights, self._group).world_size == 1:
            write = on_rank_0(write)
        path = write(self, weights, state, {**info, "name": name}, frozen)
        self._check_uploads()  # Only now, so that the local copy has this checkpoint.
        return path

    @property
    def saving(self) -> bool:
        """Whether a save is still under way, so that `save` and `wait` would block."""
        pending = self._pending
        busy = pending is not None and not pending.done()
        failed = pending is not None and not busy and pending.exception() is not None
        ranks = self._group.all_gather((busy, failed))
        return any(busy for busy, _ in ranks) and not any(failed for _, failed in ranks)

    def wait(self) -> None:
        """Wait until the latest save is stored, or raise its failure."""
        group = self._group
        if group.broken:
            self._lose_patience(GRACE_SECONDS)
            with suppress(RunError):  # The error that parted the ranks is the one to report.
                self._join()
            return
        try:  # Rank 0 would wait in vain for the shards of a rank that has failed.
            on_every_rank(group, self._join if group.rank else lambda: None)
        except RunError:
            self._lose_patience(0)
            with suppress(RunError):
                self._join()
            raise
        group.broadcast(self._join)

    def flush(self) -> None:
        """Like `wait`, and for a remote run wait until all is uploaded, or raise that failure."""
        try:
            self.wait()
        except RunError:
            with suppress(RunError):  # The earlier checkpoints are still worth having.
                self._upload()
            raise
        self._upload()

    @on_rank_0
    def _upload(self) -> None:
        if self._lock.is_held:
            self._storage.flush()

    @on_rank_0
    def _check_uploads(self) -> None:
        self._storage.check()

    def _release(self) -> None:
        try:
            if self._lock.is_held or self._group.rank:
                self._storage.close()
        finally:
            self._lock.release()

    def _join(self) -> None:
        if self._pending is not None:
            failure = self._pending.exception()  # If this is interrupted, it is still pending.
            self._pending, self._drafts = None, []
            if failure is not None:
                raise failure

    def _lose_patience(self, seconds: float) -> None:
        for draft in self._drafts:
            draft.patience = seconds

    def _write(
        self, weights: Mapping[str, Any], state: Any, info: dict[str, Any], frozen: Collection[str]
    ) -> Path:
        group, storage = self._group, self._storage
        path, marker = self._next_checkpoint(info["step"])
        path = storage.here(path)
        layout, drafts, name = lay_out(weights, state, group, frozen), [], None
        if base := layout.tensors[FROZEN]:
            name = digest(base, group)
            if not self._has_frozen(folder := frozen_path(self.path, name)):
                drafts.append(Draft(folder, lay_out(base, None, group), {}, group, storage))
        drafts.append(Draft(path, layout, info | {"history": marker}, group, storage, name))
        self._drafts = drafts
        if threading.main_thread().is_alive():
            self._pending = self._background.submit(self._commit, drafts)
        else:  # Python is exiting, and starts no more threads.
            self._commit(drafts)
        return path

    @on_rank_0
    def _next_checkpoint(self, step: int) -> tuple[Path, Any]:
        marker = self._open_log().marker
        return retention.next_path(self.path, step, self._storage), marker

    @on_rank_0
    def _has_frozen(self, folder: Path) -> bool:
        """Return whether these frozen weights are stored intact. A damaged copy is removed."""
        try:
            stored = read_checkpoint(folder, self._storage)
            if folder not in self._verified:
                stored.verify()
        except DamagedError:
            with files.reporting("remove", folder):
                if folder.exists():
                    remove_checkpoint(folder, self._storage)
            return False
        self._verified.add(folder)
        return True

    def _commit(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            draft.commit(*(self.path / name for name in HISTORY_FILES), check=self._before_publish)
        if self._group.rank:
            return
        with files.reporting("clean up", self.path):
            stored = self._read_all()
            gone = retention.expendable(stored, self._run.keep, self._run.best)
            kept = [checkpoint for checkpoint in stored if checkpoint not in gone]
            unused = retention.unused_frozen(self.path, kept, self._storage)
            for path in [checkpoint.path for checkpoint in gone] + unused:
                remove_checkpoint(path, self._storage)
            self._verified.difference_update(unused)

    def _before_publish(self) -> None:
        files.flush(self.path)  # The history's files may be new.
        self._check_lock()

    @on_rank_0
    def _acquire(self) -> None:
        with files.reporting("open the run folder", self.path), ExitStack() as on_failure:
            files.make_folder(self.path)
            self._lock.acquire()
            on_failure.callback(self._release)
            self._storage.open()
            self._resumed = self._storage.fetch(self.path / RUN_FILE).exists()
            if self._left is not None and self._left != self._paths():
                raise RunError(
                    f"{self._run.location} was changed by something else since this trainer last "
                    "used it. Make a new Trainer with run=Run(path, resume=True)."
                )
            if not self._resumed:
                self._create()
            elif self._left is None:
                self._description = read_description(self.path)
                if not self._run.resume:
                    raise already_holds_a_run(self._run.location)
            for partial in files.partial_paths(self.path, RUN_FILE):
                partial.unlink()
            sweep(self.path / CHECKPOINTS)
            sweep(self.path / FROZEN)
            on_failure.pop_all()

    def _create(self) -> None:
        taken = [path for name in HISTORY_FILES if (path := self.path / name).exists()]
        if taken := taken + self._paths():
            raise RunError(
                f"{self._storage.locate(taken[0])} is in the way: it belongs to something else, or "
                f"to a run whose {RUN_FILE} is missing. Move it, or choose another folder."
            )
        self.describe({})  # This one rename makes the folder a run; all else comes when needed.

    def _paths(self) -> list[Path]:
        return retention.checkpoint_paths(self.path, self._storage)

    def _read_all(self) -> list[Checkpoint]:
        self._known = retention.read_all(self.path, self._storage, warn=False, known=self._known)
        return self._known

    @on_rank_0
    def _usable(self) -> list[Checkpoint]:
        return [each.through(LOCAL) for each in self._read_all() if each.path not in self._damaged]

    def _check_lock(self) -> None:
        if not self._lock.is_held:
            raise RunError(f"The run folder {self.path} was closed. Open it again to write to it.")
        with files.reporting("write to", self.path):
            self._lock.check()

    def _open_log(self) -> HistoryLog:
        self._check_lock()
        if self._log is None:
            whole = self._whole or self.newest()
            marker = whole.info["history"] if whole else None
            self._log = HistoryLog(fetch_history(self.path, self._storage), marker)
        # Out of the sequence, they cannot take an intact checkpoint's place among those kept.
        while self._damaged:
            path = self._damaged.pop()
            with files.reporting("set aside", path):
                self._storage.remove(path, path.with_suffix(".damaged"))
        return self._log


def check_name(name: object) -> None:
    """Raise unless `name` can name a checkpoint."""
    if not isinstance(name, str) or name in ("newest", "best", ""):
        raise SettingError(
            f'A checkpoint\'s name must be text other than "newest" or "best", not {name!r}.'
        )


def already_holds_a_run(location: str) -> RunError:
    """Return the error for an attempt to write over a run."""
    return RunError(
        f"{location} already holds a run. Resume it by passing run=Run(path, resume=True), or "
        "choose another folder."
    )
