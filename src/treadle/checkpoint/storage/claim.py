"""Keep a remote run to one writer, in a store that has no locks.

Each writer adds a claim, numbered one above the last, and rewrites it while it lives. The highest
claim holds the run. One that stays the same is taken over, and its writer, should it wake up,
finds that before it uploads again. No two hosts' clocks are compared.
"""

import itertools
import logging
import re
import secrets
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from treadle.checkpoint.storage import lock
from treadle.checkpoint.storage.bucket import Bucket
from treadle.checkpoint.storage.remote import PRIVATE
from treadle.errors import RunError

NAME = re.compile(rf"{re.escape(PRIVATE)}/([0-9]{{9}})-[0-9a-f]{{16}}\.writer")
RELEASED = b"released"
log = logging.getLogger("treadle")


def claims(names: Iterable[str]) -> list[str]:
    """Return the claims among a store's files, with the latest last."""
    return sorted(filter(NAME.fullmatch, names))


class Claim:
    """The right to write to `bucket`, after the writer whose claim is `previous`."""

    def __init__(self, bucket: Bucket, previous: str | None) -> None:
        self._bucket = bucket
        self.name = f"{PRIVATE}/{_number(previous) + 1:09d}-{secrets.token_hex(8)}.writer"
        self._released = threading.Event()
        self._beats = threading.Thread(target=self._beat, name="treadle-claim", daemon=True)

    def acquire(self) -> None:
        """Store the claim, or raise a `RunError` if another writer came at the same time."""
        # Written before the others are listed, so of two that come together one sees the other.
        self._bucket.write(self.name, b"0")
        others = [name for name in claims(self._bucket.files(PRIVATE)) if name != self.name]
        if any(_number(name) >= _number(self.name) for name in others):
            self._bucket.delete(self.name)
            raise lock.in_use(self._bucket.location)
        for name in others:
            self._bucket.delete(name)
        with suppress(RuntimeError):  # Python is exiting, and starts no more threads.
            self._beats.start()

    def check(self) -> None:
        """Raise a `RunError` if another writer has taken over."""
        found = claims(self._bucket.files(PRIVATE))
        if self.name not in found or _number(found[-1]) > _number(self.name):
            raise RunError(
                f"{self._bucket.location} was removed, or taken over by another process while "
                "this one was cut off from it, so this one uploads no more."
            )

    def release(self, *, tell: bool) -> None:
        """Stop rewriting the claim and, if `tell`, spare the next writer the wait."""
        self._released.set()
        if tell:
            if self._beats.is_alive():
                self._beats.join()
            with suppress(RunError):  # It falls silent instead.
                self._bucket.write(self.name, RELEASED)

    def _beat(self) -> None:
        for count in itertools.count(1):
            if self._released.wait(2 * lock.BEAT_SECONDS):
                return
            with suppress(RunError):  # The uploads report a store that is out of reach.
                if self._bucket.read(self.name) is None:  # A removed claim stays removed.
                    return
                self._bucket.write(self.name, b"%d" % count)


def outwait(bucket: Bucket, claim: str) -> None:
    """Return once `claim` is released or has stayed the same for long enough. Else raise."""
    if (first := bucket.read(claim)) == RELEASED:
        return
    log.warning(lock.WAITING, lock.SILENCE_SECONDS, bucket.location)
    deadline = time.monotonic() + lock.SILENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(lock.BEAT_SECONDS / 4)
        if (found := bucket.read(claim)) == RELEASED:
            return
        if found != first:
            raise lock.in_use(bucket.location)


def _number(claim: str | None) -> int:
    match = NAME.fullmatch(claim or "")
    return int(match[1]) if match else 0
