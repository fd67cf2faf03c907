"""The reasons for a fallback. They never reach the user as exceptions."""


class CannotCompile(Exception):
    """A function could not be compiled. None of it has run."""


class KeepsChanging(CannotCompile):
    """No tier can compile it, as when each call would need a compile of its own."""


class Mismatch(CannotCompile):
    """Compiled code failed its verification. Its results have been undone."""
