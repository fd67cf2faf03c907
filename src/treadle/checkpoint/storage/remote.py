"""Read a run or a checkpoint at a URL, by downloading each file when it is first needed."""

import hashlib
import os
import re
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from treadle.checkpoint import files
from treadle.checkpoint.backend import Storage
from treadle.checkpoint.files import RUN_FILE, DamagedError
from treadle.checkpoint.format.checkpoint import MANIFEST, OWN_FILES
from treadle.checkpoint.format.history_log import HISTORY_FILES
from treadle.checkpoint.format.layout import SHARDS
from treadle.checkpoint.storage.bucket import Bucket, is_safe
from treadle.paths import is_url

# In a local copy, the folder of the files that are on their way. In a store, that of the claims.
PRIVATE = ".treadle"
CHANGING = (RUN_FILE, *HISTORY_FILES)


class RemoteStorage(Storage):
    """The files of `bucket`, seen through the local folder `root`."""

    def __init__(self, bucket: Bucket, root: Path) -> None:
        self.bucket, self.root = bucket, root

    def list(self, folder: Path) -> list[Path]:
        name = self.name(folder)
        found = [self.root / each for each in self.bucket.files(name)]
        whole = [path.parent for path in found if path.name == MANIFEST]
        return [path for path in found + whole if path.parent == folder]

    def fetch(self, path: Path) -> Path:
        name = self.name(path)
        if name in CHANGING:
            if self.download(name) and (modified := self.bucket.modified(name)):
                os.utime(path, (modified, modified))
        elif not path.exists():
            self.download(name)
        return path

    def locate(self, path: Path) -> str:
        return self.bucket.url("" if path == self.root else self.name(path))

    def here(self, path: Path) -> Path:
        return self.root.joinpath(*path.parts[path.parts.index(self.root.name) + 1 :])

    def join(self, draft: Path) -> None:
        draft.mkdir(parents=True, exist_ok=True)

    def take(self, receipt: Path) -> None:
        if self.download(name := self.name(receipt)):
            self.bucket.delete(name)

    def name(self, path: Path) -> str:
        """Return the store's name for a local path, which may have come from a manifest."""
        if path.is_relative_to(self.root) and is_safe(n := path.relative_to(self.root).as_posix()):
            return n
        raise DamagedError(f"{self.bucket.location} names a file outside itself: {path.name!r}.")

    def download(self, name: str) -> bool:
        """Replace the local copy of a file atomically, and return whether the store has it."""
        path, partial = self.root / name, self.root / PRIVATE / f"{secrets.token_hex(8)}.partial"
        with files.reporting("write", path):
            partial.parent.mkdir(parents=True, exist_ok=True)
            try:
                if found := self.bucket.download(name, partial):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    partial.replace(path)
            finally:
                if partial.is_dir():
                    partial.rmdir()
                partial.unlink(missing_ok=True)
        return found


class TemporaryStorage(RemoteStorage):
    """A reader's view. Its folder is private, starts empty, and is deleted with this object."""

    def __init__(self, bucket: Bucket) -> None:
        folder = Path(tempfile.mkdtemp(prefix="treadle-")).resolve()
        super().__init__(bucket, folder / folder_name(bucket))
        weakref.finalize(self, _remove, folder, os.getpid())

    def __deepcopy__(self, memo: Any) -> "TemporaryStorage":
        return self  # A copy would not keep the folder alive.


def bucket_of(source: object) -> Bucket | None:
    """Return the bucket that a URL, a `Run` or a `StoredRun` stands for; `None` if it is local."""
    if isinstance(source, str):
        return Bucket(source) if is_url(source) else None
    storage = getattr(source, "storage", None) if isinstance(source, os.PathLike) else None
    return storage.bucket if isinstance(storage, RemoteStorage) else None


def folder_name(bucket: Bucket) -> str:
    """Return a name for a local copy that is the same on every host, and differs between URLs."""
    readable = re.sub(r"[^\w.=-]+", "_", bucket.location, flags=re.ASCII)[-80:].lstrip(".")
    return f"{readable}-{hashlib.sha256(bucket.location.encode()).hexdigest()[:12]}"


def cache_folder() -> Path:
    """Return the folder in which files are written before they are uploaded."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "treadle")
    return files.as_path(os.environ.get("TREADLE_CACHE") or default, "TREADLE_CACHE").resolve()


def make_private(folder: Path) -> None:
    """Create a folder that only its owner can enter. Another user's is an error."""
    with files.reporting("use the cache (TREADLE_CACHE chooses another)", folder):
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        if folder.is_symlink() or (os.name == "posix" and folder.stat().st_uid != os.getuid()):
            raise PermissionError("it is a link, or belongs to another user")
        folder.chmod(0o700)


def own_files(names: Iterable[str], folder: str) -> list[str]:
    """Return those of `names` that make up the checkpoint in `folder`, with its manifest first."""
    own = "|".join(
        [*map(re.escape, OWN_FILES), rf"{SHARDS}/(shard-.*\.safetensors|rank-\d+\.json)"]
    )
    found = (name for name in names if re.fullmatch(f"{re.escape(folder)}/({own})", name))
    return sorted(found, key=lambda name: not name.endswith(MANIFEST))


def delete_checkpoint(bucket: Bucket, folder: str) -> None:
    """Remove a checkpoint from a store. A user's files in its folder stay."""
    for name in own_files(bucket.files(folder), folder):
        bucket.delete(name)


def _remove(folder: Path, process: int) -> None:
    if os.getpid() == process:  # A loader's forked worker has the object too.
        shutil.rmtree(folder, ignore_errors=True)
