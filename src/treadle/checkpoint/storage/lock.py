"""Keep a run folder to one writer, also on a file system that several hosts share.

The operating system's lock is enough on one host. A network file system may refuse it, grant it
once on each host, or keep it for a host that has died. So each writer also has a claim: a file
that it rewrites while it lives. A claim that stays the same is removed, and its writer, should it
wake up, finds that before it writes again. No two hosts' clocks are compared.
"""

import errno
import itertools
import logging
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from treadle.checkpoint import files
from treadle.errors import RunError

LOCK_FILE = ".treadle.lock"
BEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0
WAITING = "treadle: waiting up to %.0f s to see whether the last writer of %s is alive"
log = logging.getLogger("treadle")


class WriterLock:
    """The right to write to one folder."""

    def __init__(self, folder: Path, location: str | None = None) -> None:
        from filelock import FileLock

        self._folder, self._location = folder, location or folder
        # filelock closes the descriptor in forked children, so a loader's workers, which outlive
        # a killed parent by some seconds, do not hold the lock.
        self._native = FileLock(
            folder / LOCK_FILE, timeout=0, thread_local=False, fallback_to_soft=False
        )
        self._claim: Path | None = None
        self._released = threading.Event()

    @property
    def is_held(self) -> bool:
        """Return whether `acquire` has succeeded, and `release` has not followed."""
        return self._claim is not None

    def acquire(self) -> None:
        """Take the lock, or raise a `RunError` if a living writer has it."""
        try:
            self._acquire()
        except BaseException:
            self.release()
            raise

    def check(self) -> None:
        """Raise a `RunError` if another writer has taken over. Call it before each write."""
        if self._claim is None or _read(self._claim) is None:
            raise RunError(
                f"{self._folder} was removed, or taken over by another process while this one was "
                "suspended, so this one writes no more. Continue with run=Run(path, resume=True)."
            )

    def release(self) -> None:
        """Release the lock, if it is held."""
        claim, self._claim = self._claim, None
        self._released.set()
        try:
            if claim is not None:
                with suppress(OSError):  # One that stays will fall silent.
                    claim.unlink()
        finally:
            self._native.release()

    def _acquire(self) -> None:
        locked = self._lock_natively()
        here = f"{socket.gethostname()} locked\n".encode()
        if locked is False:
            claims = self._claims().values()
            if not claims or any(text.startswith(here) for text in claims):
                raise in_use(self._location)
        # Written before the others are listed, so of two that come together one sees the other.
        self._claim = claim = self._folder / f".treadle.{secrets.token_hex(8)}.writer"
        heading = here if locked else f"{socket.gethostname()} unlocked\n".encode()
        claim.write_bytes(heading)
        self._released = threading.Event()
        arguments = claim, len(heading), self._released
        with suppress(RuntimeError):  # Python is exiting, and starts no more threads.
            threading.Thread(target=_beat, args=arguments, name="treadle-lock", daemon=True).start()

        others = self._claims()
        # A writer that held the lock of this very host is dead, or it would hold it still.
        self._outwait({p: t for p, t in others.items() if not (locked and t.startswith(here))})
        for path in others:
            path.unlink(missing_ok=True)
        if locked is False:  # It is kept for a dead host. A new file has a new lock.
            (self._folder / LOCK_FILE).unlink(missing_ok=True)
            if self._lock_natively() is False:
                raise in_use(self._location)

    def _lock_natively(self) -> bool | None:
        """Return whether the operating system granted its lock, or `None` if it has none here."""
        from filelock import Timeout

        try:
            self._native.acquire()
        except Timeout:
            return False
        except OSError as error:
            if error.errno not in (errno.ENOLCK, *files.UNSUPPORTED):
                raise
            return None
        return True

    def _claims(self) -> dict[Path, bytes]:
        paths = set(self._folder.glob(".treadle.*.writer")) - {self._claim}
        return {path: text for path in paths if (text := _read(path)) is not None}

    def _outwait(self, claims: dict[Path, bytes]) -> None:
        """Return once these claims are gone or have stayed the same for long enough."""
        if claims:
            log.warning(WAITING, SILENCE_SECONDS, self._folder)
        deadline = time.monotonic() + SILENCE_SECONDS
        while claims and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            found = {path: text for path in claims if (text := _read(path)) is not None}
            if any(text != claims[path] for path, text in found.items()):
                raise in_use(self._location)
            claims = found


def in_use(location: object) -> RunError:
    """Return the error for a run that has a living writer."""
    return RunError(
        f"{location} is in use by another process or trainer. Wait for that run to "
        "end, or choose another folder. Run.open(path) can read it meanwhile."
    )


def is_locked(folder: Path) -> bool:
    """Return whether a writer on this host holds the folder."""
    lock = WriterLock(folder)
    try:
        return lock._lock_natively() is False
    finally:
        lock.release()


def _read(claim: Path) -> bytes | None:
    """Read a claim, if it is there. NFS asks the server at each `open`, but not at each `stat`."""
    try:
        return claim.read_bytes()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        raise


def _beat(claim: Path, offset: int, released: threading.Event) -> None:
    for count in itertools.count():
        if released.wait(BEAT_SECONDS):
            return
        # This mode never creates the file, so a claim that was removed stays removed.
        with suppress(OSError), claim.open("r+b") as file:
            file.seek(offset)
            file.write(b"%d\n" % count)
