"""Write, replace and remove checkpoints, each of which appears and disappears atomically."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.backend import LOCAL, Storage
from treadle.checkpoint.files import PathLike
from treadle.checkpoint.format.checkpoint import (
    CONTENTS,
    MANIFEST,
    OWN_FILES,
    STATE,
    aside,
    read_checkpoint,
)
from treadle.checkpoint.format.codec import encode
from treadle.checkpoint.format.layout import (
    FROZEN,
    SHARDS,
    STATE_TENSORS,
    WEIGHTS,
    Layout,
    lay_out,
)
from treadle.checkpoint.format.shards import ShardWriter
from treadle.checkpoint.format.tensor_files import whole_tensors, write_tensors
from treadle.errors import RunError
from treadle.process_group import Group

# How long rank 0 waits for the other ranks' shards after its own, and how often it looks.
PATIENCE_SECONDS = 1800.0
POLL_SECONDS = 0.005
REMOTE_POLL_SECONDS = 0.1


class Draft:
    """A checkpoint that is being written under a hidden name. All of `group` make it together.

    That is the only part of a save that training waits for. `commit` does the rest, on any thread
    and with no collective: each rank leaves a receipt with its shards' checksums, and rank 0
    publishes the manifest once it has them all.

    Args:
        frozen: The digest of the layout's frozen weights, which are a checkpoint of their own.

    Attributes:
        patience: The seconds to wait for a receipt. Another thread may lower it.
    """

    def __init__(
        self,
        path: Path,
        layout: Layout,
        info: Mapping[str, Any],
        group: Group,
        storage: Storage = LOCAL,
        frozen: str | None = None,
    ) -> None:
        self.path, self.patience = path.resolve(), PATIENCE_SECONDS
        self._rank, self._world_size, self._storage = group.rank, group.world_size, storage
        self._manifest = {"info": encode(dict(info), place=("info",))}
        self._manifest |= {FROZEN: frozen} if frozen else {}
        self._shards: ShardWriter | None = None
        self._folder = storage.here(group.broadcast(self._make_folder))
        # Which ranks cannot see rank 0's disk, and reach it through the storage.
        self._apart = group.all_gather(not self._folder.exists())
        with self._discarded_on_failure():
            on_every_rank(group, lambda: self._write(layout))

    def commit(self, *needs: Path, check: Callable[[], None] = lambda: None) -> None:
        """Store this rank's files. Rank 0 also stores `needs` and, unless `check` raises, ends."""
        with self._discarded_on_failure():
            paths = self._shards.finish() if self._shards else []
            paths += [] if self._rank else [self._folder / name for name in CONTENTS]
            fingerprints = {}
            for path in paths:
                name = path.relative_to(self._folder).as_posix()
                fingerprints[name] = files.fingerprint(path)
                self._store(path, self.path / name)
            if self._rank:
                receipt = self._receipt(self._rank)
                receipt.write_bytes(files.seal({"files": fingerprints}))
                with suppress(FileNotFoundError):  # Rank 0 has taken it already.
                    self._store(receipt, receipt)
                return
            for path in needs:
                with suppress(FileNotFoundError):
                    files.flush(path)
            if self._shards:
                fingerprints |= self._collect_receipts()
                files.flush(self._folder / SHARDS)
            manifest = self._manifest | {"files": fingerprints}
            files.write_document(self._folder / MANIFEST, "checkpoint", manifest)
            check()
            try:
                if self.path.exists():
                    self.path.rename(aside(self.path, "replaced"))
                self._storage.publish(self._folder, self.path)
            finally:
                _finish_replacing(self.path)

    def _store(self, path: Path, final: Path) -> None:
        if self._apart[self._rank]:
            self._storage.send(path, final)
        else:
            files.flush(path)

    def _make_folder(self) -> Path:
        folder = files.partial_path(self.path)
        with files.reporting("write the checkpoint", self.path):
            _make_way(self.path)
            folder.mkdir()
        return folder

    def _write(self, layout: Layout) -> None:
        weights = layout.tensors[WEIGHTS]
        with files.reporting("write the checkpoint", self.path):
            with whole_tensors(weights) as values:
                if not self._rank:
                    write_tensors(self._folder / WEIGHTS, weights, values)
            if not self._rank:
                write_tensors(self._folder / STATE_TENSORS, layout.tensors[STATE_TENSORS])
                text = json.dumps(layout.document, allow_nan=False)
                (self._folder / STATE).write_bytes(text.encode())
            if self._world_size > 1:
                if self._apart[self._rank]:
                    self._storage.join(self._folder)
                (self._folder / SHARDS).mkdir(exist_ok=True)
                self._shards = ShardWriter(
                    self._folder / SHARDS, layout.tensors[SHARDS], self._rank
                )

    def _receipt(self, rank: int) -> Path:
        return self._folder / SHARDS / f"rank-{rank}.json"

    def _collect_receipts(self) -> dict[str, dict[str, int]]:
        fingerprints, started = dict[str, dict[str, int]](), time.monotonic()
        for rank in range(1, self._world_size):
            path = self._receipt(rank)
            while not (path.exists() and files.is_sealed(path.read_bytes())):
                if time.monotonic() - started > self.patience:
                    raise RunError(
                        f"Rank {rank} has not finished its shards of {self.path}, so that "
                        "checkpoint is dropped. Look for that rank's error."
                    )
                time.sleep(REMOTE_POLL_SECONDS if self._apart[rank] else POLL_SECONDS)
                if self._apart[rank]:
                    self._storage.take(path)
            fingerprints |= json.loads(path.read_bytes())["files"]
            path.unlink()
        return fingerprints

    @contextmanager
    def _discarded_on_failure(self) -> Iterator[None]:
        with files.reporting("write the checkpoint", self.path):
            try:
                yield
            except BaseException:
                if not self._rank:
                    with suppress(OSError):  # The first failure is the one to report.
                        _discard(self._folder)
                raise


def write_checkpoint(
    path: PathLike,
    weights: Mapping[str, Any],
    state: Any,
    info: Mapping[str, Any],
    group: Group | None = None,
    storage: Storage = LOCAL,
) -> None:
    """Write a checkpoint that needs no run, or replace the one at `path`, and wait for the disk.

    Args:
        path: The folder to make. Anything there but a checkpoint or an empty folder is refused.
        weights: The plain model's `state_dict`, as evaluation uses it.
        state: Whatever else is to be kept. A tensor that is also in `weights` is written once.
        info: Small facts without tensors, which can be read without loading the rest.
        group: If tensors are sharded: their ranks, which all call this together.
        storage: What links ranks that share no disk.

    >>> import tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_checkpoint(folder, {"bias": torch.ones(2)}, {"seen": (1, 2)}, {"step": 5})
    ...     checkpoint = read_checkpoint(folder)
    ...     checkpoint.info, checkpoint.weights(), checkpoint.state()
    ({'step': 5}, {'bias': tensor([1., 1.])}, {'seen': (1, 2)})
    """
    group = group or Group()
    layout = lay_out(weights, state, group, plain_weights=True)
    draft = Draft(files.as_path(path), layout, info, group, storage)
    on_every_rank(group, draft.commit if group.rank else lambda: None)
    group.broadcast(draft.commit)


def on_every_rank(group: Group, function: Callable[[], object]) -> None:
    """Call `function` on all ranks, and raise on all of them if it fails on any."""
    try:
        function()
    except RunError as error:
        group.all_gather(error)
        raise
    failures: list[RunError | None] = group.all_gather(None)
    for failure in filter(None, failures):
        raise failure


def remove_checkpoint(path: Path, storage: Storage = LOCAL) -> None:
    """Remove a checkpoint atomically. A user's files in its folder stay where they are."""
    storage.remove(path, aside(path, "removed"))
    _finish_removing(aside(path, "removed"))


def sweep(folder: Path) -> None:
    """Clean up after a writer that was killed while it wrote or removed checkpoints in `folder`."""
    for partial in files.partial_paths(folder):
        _discard(partial)
    for removed in (*folder.glob(".*-step-*.removed"), *folder.glob(".weights-*.removed")):
        _finish_removing(removed)


def _make_way(path: Path) -> None:
    files.make_folder(path.parent)
    _finish_replacing(path)
    if path.exists() and Path.cwd().is_relative_to(path):
        raise RunError(f"{path} holds the working directory. Give the checkpoint its own folder.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        try:
            read_checkpoint(path)
        except RunError as error:
            raise RunError(
                f"{path} exists and is not a checkpoint that can be replaced. {error} "
                "Save under another name."
            ) from error
    for partial in files.partial_paths(path.parent, path.name):
        _discard(partial)


def _finish_replacing(path: Path) -> None:
    """Put the old checkpoint back if the new one never arrived; otherwise drop it."""
    old = aside(path, "replaced")
    if not old.exists():
        return
    if not path.exists():
        old.rename(path)
        return
    _delete_own_files(old)
    for other in _others(old):
        (path / other).parent.mkdir(exist_ok=True)
        (old / other).rename(path / other)
    if any(old.iterdir()):  # Its name is needed again.
        old = old.rename(files.partial_path(path))
    _discard(old)


def _finish_removing(removed: Path) -> None:
    _delete_own_files(removed)
    if _others(removed):
        removed.rename(removed.with_name(removed.stem.removeprefix(".")))
    else:
        _discard(removed)


def _discard(partial: Path) -> None:
    _delete_own_files(partial)
    if not any(partial.glob(".nfs*")) and not (partial / SHARDS).exists():
        partial.rmdir()  # Otherwise a later sweep removes it.


def _others(folder: Path) -> list[Path]:
    """List a folder's files, less the deleted ones that NFS keeps while a reader has them open."""
    paths = [*folder.iterdir(), *folder.glob(f"{SHARDS}/*")]
    kept = (p for p in paths if p != folder / SHARDS or not p.is_dir())
    return [path.relative_to(folder) for path in kept if not path.name.startswith(".nfs")]


def _delete_own_files(folder: Path) -> None:
    paths = [*(folder / name for name in OWN_FILES), *files.partial_paths(folder, MANIFEST)]
    for pattern in ("shard-*-model-*-of-*.safetensors", "rank-*.json"):
        paths += (folder / SHARDS).glob(pattern)
    for path in paths:
        path.unlink(missing_ok=True)
    with suppress(OSError):  # There is none, or something else is in it.
        (folder / SHARDS).rmdir()
