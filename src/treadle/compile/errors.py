"""The reasons for a fallback. They never reach the user as exceptions."""

from collections.abc import Sequence


class CannotCompile(Exception):
    """A function could not be compiled. None of it has run.

    Attributes:
        places: The files and lines of the calls that led to a graph break, the outermost first.
    """

    def __init__(self, reason: str = "", places: Sequence[tuple[str, int]] = ()) -> None:
        super().__init__(reason)
        self.places = places


class KeepsChanging(CannotCompile):
    """No single graph can hold it, as when each call would need a compile of its own."""


class BrokenCompiler(CannotCompile):
    """The machine's compiler cannot build any kernel, so no other graph is worth trying."""


class Mismatch(CannotCompile):
    """Compiled code failed its verification. Its results have been undone."""
