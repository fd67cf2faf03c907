"""Hold Ctrl-C and SIGTERM back until the fit can stop cleanly."""

import os
import signal
import sys
import threading
import time
from typing import Any

from treadle.engine.events import Events
from treadle.protocols import Callback, TrainerView

DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
# How long a signal waits for a validation to end, and for code that may be blocked.
VALIDATION_SECONDS = 1.0
BLOCKED_SECONDS = 3.0


class Interrupted(SystemExit, KeyboardInterrupt):
    """A Ctrl-C that `except KeyboardInterrupt` catches, and that else ends the script with 130."""


class Abandoned(BaseException):
    """A validation was given up between two batches."""


class Signals(Callback):
    """Handlers for the length of a fit. A handler that the user has set is left in place.

    Attributes:
        received: The signal that is waiting to be handled.
        waiting: Whether the loop is waiting for code that may never return: a loader, or the body
            of a `steps()` loop. After `BLOCKED_SECONDS` the signal is raised inside that code.
        forced: Whether a second Ctrl-C has come.
    """

    def __init__(self, events: Events) -> None:
        self.received: int | None = None
        self.waiting = self.forced = False
        self._events = events
        self._process = os.getpid()
        self._replaced: dict[int, Any] = {}
        self._since = 0.0
        self._reminded = self._raised = False
        self._over = threading.Event()
        self._reminder = threading.Thread(target=self._remind, daemon=True)

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, default in DEFAULTS.items():
                if signal.getsignal(number) is default:
                    self._replaced[number] = signal.signal(number, self._handle)

    def __exit__(self, kind: type[BaseException] | None, error: Any, traceback: object) -> None:
        self.waiting = False
        self._over.set()
        if self._reminder.is_alive():
            self._reminder.join()
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._replaced.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, handler)
        if self.received is None:
            return
        if kind is None:
            raise self.exit()
        if kind is GeneratorExit and not self._raised:
            # Python ignores whatever a dropped generator raises, so the signal is sent again.
            threading.Timer(0.05, signal.raise_signal, [self.received]).start()

    def exit(self) -> BaseException:
        """Return the exception that ends the script as the signal would have."""
        if self.received == signal.SIGTERM:
            return SystemExit(128 + signal.SIGTERM)
        # Only a prompt or a notebook has `ps1`. They take SystemExit for a wish to quit.
        return KeyboardInterrupt() if hasattr(sys, "ps1") else Interrupted(128 + signal.SIGINT)

    def after_batch(self, trainer: TrainerView) -> None:
        if trainer.state.stage == "valid" and time.monotonic() - self._since > VALIDATION_SECONDS:
            raise Abandoned

    def _handle(self, number: int, frame: object) -> None:
        if number not in DEFAULTS:
            return
        if os.getpid() != self._process:
            # A terminal sends Ctrl-C to a loader's workers too. They last until the fit ends.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif self.received is None:
            self._receive(number)
        elif self._reminded:
            self._reminded = False
            if self.waiting:
                self.waiting, self._raised = False, True
                raise self.exit()
        elif number == signal.SIGINT:
            self.forced = self._raised = True
            raise self.exit()

    def _receive(self, number: int) -> None:
        self.received, self._since = number, time.monotonic()
        if self._over.is_set():
            raise self.exit()
        self._events.use([*self._events.callbacks, self])
        self._spare_workers()
        if os.name == "posix":
            self._reminder.start()

    def _spare_workers(self) -> None:
        """A scheduler's SIGTERM kills a loader's workers too, which torch raises in mid-update."""
        if os.name == "posix" and callable(signal.getsignal(signal.SIGCHLD)):
            self._replaced[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, self._handle)

    def _remind(self) -> None:
        """Send the signal again while the loop waits: nothing else wakes a blocked call."""
        while not self._over.wait(BLOCKED_SECONDS):
            if self.waiting:
                self._reminded = True
                signal.pthread_kill(threading.main_thread().ident or 0, self.received or 0)
