"""Save to a URL and load from one: a single file, a folder of weights or a checkpoint."""

import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from treadle.checkpoint import files
from treadle.checkpoint.backend import LOCAL, Storage
from treadle.checkpoint.files import RUN_FILE, PathLike
from treadle.checkpoint.format.checkpoint import MANIFEST, STATE, Checkpoint, aside, read_checkpoint
from treadle.checkpoint.format.writer import on_every_rank
from treadle.checkpoint.storage.bucket import Bucket, is_safe
from treadle.checkpoint.storage.reader import StoredRun
from treadle.checkpoint.storage.remote import (
    RemoteStorage,
    TemporaryStorage,
    bucket_of,
    cache_folder,
    delete_checkpoint,
    make_private,
    own_files,
)
from treadle.checkpoint.storage.retention import CHECKPOINTS
from treadle.errors import RunError, SettingError
from treadle.process_group import Group

T = TypeVar("T")


class Download:
    """A local path whose files are kept for as long as this object is."""

    def __init__(self, path: Path, storage: TemporaryStorage) -> None:
        self.path, self._storage = path, storage

    def __fspath__(self) -> str:
        return str(self.path)


def downloaded(source: T) -> T | Checkpoint | Download:
    """Return the checkpoint or the local files that a URL stands for, and else `source` itself."""
    if (bucket := bucket_of(source)) is None:
        return source
    if not isinstance(source, str) or bucket.is_file(RUN_FILE):
        return StoredRun(source).checkpoint()  # type: ignore[arg-type]
    parent, name = _split(bucket)
    if parent.name == CHECKPOINTS:  # Its history and frozen weights are in its run.
        storage = TemporaryStorage(parent.parent())
        storage.fetch(storage.root / RUN_FILE)
        path = storage.root / CHECKPOINTS / name
    else:
        storage = TemporaryStorage(parent)
        path = storage.root / name
    if parent.is_file(name):
        _fetch_with_parts(storage, path)
        return Download(path, storage)
    for folder in (path, aside(path, "replaced")):
        if storage.fetch(folder / MANIFEST).exists():
            return read_checkpoint(folder, storage)
    names = [each for each in bucket.files() if "/" not in each]
    if STATE in names:
        raise RunError(f"{bucket.location} is not a whole checkpoint: it has no {MANIFEST}.")
    weights = [n for n in names if ".safetensors" in n] or [n for n in names if ".bin" in n]
    if not weights:
        raise RunError(f"{bucket.location} does not exist, or holds no run, checkpoint or weights.")
    for each in {*weights, *(n for n in names if n.endswith("config.json"))}:
        storage.fetch(path / each)
    return Download(path, storage)


def _fetch_with_parts(storage: RemoteStorage, path: Path) -> None:
    """Download a file and, if it is a Hugging Face index, the files that it names."""
    storage.fetch(path)
    if path.name.endswith(".index.json"):
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # Its reader says why.
            for name in set(json.loads(path.read_bytes())["weight_map"].values()):
                storage.fetch(path.with_name(name))


class Outbox(RemoteStorage):
    """Where a save is written before it is uploaded.

    Attributes:
        held: By name, the shards of a rank that cannot see rank 0's folder.
    """

    def __init__(self, bucket: Bucket, root: Path) -> None:
        super().__init__(bucket, root)
        self.held: dict[str, Path] = {}

    def send(self, path: Path, final: Path) -> None:
        if path == final:  # A receipt.
            self.bucket.upload(path, self.name(final))
        else:  # An earlier checkpoint's files must be kept first.
            self.held[self.name(final)] = path


@contextmanager
def uploading(target: PathLike, group: Group | None = None) -> Iterator[tuple[Path, Storage]]:
    """Yield the local path to write, and its storage. For a URL, upload what was written there.

    All ranks of `group` enter this together. If the upload fails, the local files are kept.
    """
    group = group or Group()
    if (bucket := bucket_of(target)) is None:
        yield files.as_path(target), LOCAL
        return
    parent, name = _split(bucket)
    root = cache_folder() / group.broadcast(lambda: f"save-{secrets.token_hex(8)}")
    make_private(root)
    outbox, written = Outbox(parent, root), False
    try:
        yield root / name, outbox
        written = True
        _upload(outbox, name, group)
    except BaseException as error:
        if not written:
            shutil.rmtree(root, ignore_errors=True)
        elif isinstance(error, RunError):
            raise RunError(f"{error} Nothing is lost: it was saved in {root / name}.") from None
        raise
    shutil.rmtree(root, ignore_errors=True)


def _upload(outbox: Outbox, name: str, group: Group) -> None:
    bucket, manifest = outbox.bucket, f"{name}/{MANIFEST}"
    is_checkpoint = group.broadcast((outbox.root / manifest).exists)
    old = aside(Path(name), "replaced").name

    def upload_own() -> None:
        paths = [] if group.rank else filter(Path.is_file, outbox.root.rglob("*"))
        own = outbox.held | {outbox.name(path): path for path in paths}
        # A file goes after any that it refers to, as an ONNX model does to its weights.
        for each in sorted(own.keys() - {manifest}, reverse=True):
            bucket.upload(own[each], each)

    def make_way() -> None:
        stored = bucket.files(name)
        if bucket.is_file(name) or (stored and not {manifest, f"{name}/{STATE}"} & stored.keys()):
            raise RunError(
                f"{bucket.url(name)} exists and is not a checkpoint that can be replaced. Save "
                "under another name."
            )
        if manifest in stored:  # A store cannot rename, so a copy stands in until the end.
            delete_checkpoint(bucket, old)
            for each in reversed(own_files(stored, name)):
                bucket.copy(each, old + each.removeprefix(name))
        delete_checkpoint(bucket, name)
        # This marks the folder as a checkpoint's, should the upload be cut short.
        bucket.write(f"{name}/{STATE}", b"")

    def publish() -> None:
        bucket.upload(outbox.root / manifest, manifest)
        delete_checkpoint(bucket, old)

    if is_checkpoint:
        group.broadcast(make_way)
    on_every_rank(group, upload_own)
    if is_checkpoint:
        group.broadcast(publish)


def _split(bucket: Bucket) -> tuple[Bucket, str]:
    if not is_safe(bucket.name):
        raise SettingError(f"{bucket.location} names no file or folder. Add a name to it.")
    return bucket.parent(), bucket.name
