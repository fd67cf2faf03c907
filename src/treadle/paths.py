"""Tell URLs from local paths, and keep the credentials in a URL out of any text."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from treadle.errors import SettingError

# One letter is a Windows drive. `Path` turns the two slashes after a scheme into one.
SCHEME = re.compile(r"(?:[\w+.-]+::)*[A-Za-z][\w+.-]+:[/\\]")
USER = (
    r"(?:(?:(?<=s3://)|(?![^/:]*:\d+/))[^/@:\s]*:[^@\s]*(?:@[^/@\s]*)*"  # A key may hold slashes.
    r"|(?<!abfs://)(?<!abfss://)(?<!az://)[^/@\s]+)@"  # Azure has `container@account`.
)
URL = re.compile(rf"(?<=\w)(://?)(?!/)({USER})?([^\s?'\"]*)(\?[^\s'\"]*)?")


def is_url(value: object) -> bool:
    """Return whether `value` is text that names something outside the local file system.

    >>> is_url("s3://bucket/run"), is_url("runs/first"), is_url("file:///runs/first")
    (True, False, False)
    """
    if not isinstance(value, str) or value.startswith("file://"):
        return False
    return (match := SCHEME.match(value)) is not None and value.startswith("//", match.end() - 1)


def bare_urls(text: str) -> str:
    """Return `text` without the user, password and query of each URL in it.

    >>> bare_urls("run=sftp://me:hunter2@host/runs?token=abc")
    'run=sftp://host/runs'
    """
    return URL.sub(r"\1\3", text)


def as_path(value: object, argument: str = "path", wanted: str = "a path") -> Path:
    """Return a user's local path with `~` spelt out. A URL is refused.

    The error for another type says that `argument` must be `wanted`.
    """
    if not isinstance(value, str | os.PathLike):
        raise SettingError(f"{argument} must be {wanted}, not {bare_urls(repr(value)):.80}.")
    text = os.fspath(value)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    elif is_url(text):
        raise SettingError(
            f"{argument} must be local here, not the URL {bare_urls(text)}. Use a local path, and "
            "copy the file with fsspec. Files written in trainer.run_folder during a fit are "
            "uploaded with a remote run."
        )
    elif SCHEME.match(text):
        raise SettingError(
            f"{argument} is {bare_urls(text)}, which looks like a URL that has lost a slash, as "
            "happens in a pathlib.Path. Pass a URL as a str, or a local path as an absolute one."
        )
    return Path(text).expanduser()
