"""The files under a URL, through fsspec: with retries, and with errors that hold no credentials."""

import logging
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from treadle.checkpoint.redaction import REDACTED, redact
from treadle.errors import RunError, SettingError
from treadle.internals.private_random import isolate_draws
from treadle.introspection import home_of, is_framework, is_users, package_of
from treadle.paths import URL, bare_urls

# A failed request is repeated for this long, with pauses that double.
RETRY_SECONDS = 60.0
FIRST_PAUSE_SECONDS = 0.25
# By protocol, the package to install. In these stores a file appears whole or not at all, and
# folders need not be made.
OBJECT_STORES = {
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    "memory": "fsspec",
}
PUBLIC_OPTIONS = ("endpoint_url", "region_name", "host")
T = TypeVar("T")
log = logging.getLogger("treadle")


class Bucket:
    """The files under `url`, each named by its relative path. Making one contacts nothing.

    Attributes:
        location: The URL without credentials.
        secrets: The texts in the URL and the options that no message may hold.
    """

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        import fsspec

        base, mark, query = url.partition("?")
        self._protocol, _, rest = base.partition("://")
        self._base, self._query = f"{self._protocol}://{rest.rstrip('/')}", mark + query
        self._options = dict(options or {})
        self.location = bare_urls(self._base)
        self._has_answered = False
        match = URL.search(self._base)
        user, _, password = ((match and match[2]) or "").removesuffix("@").partition(":")
        if password and OBJECT_STORES.get(self._protocol) == "s3fs":  # It reads none in a URL.
            self._base = self.location
            self._options |= {"key": unquote(user), "secret": unquote(password)}
        given = [user, password, *(pair.partition("=")[2] for pair in query.split("&"))]
        texts = {*given, *map(unquote, given), *_texts(self._options)}
        self.secrets = {text for text in texts if len(text) > 3}
        if {".", ".."} & set(self.location.split("/")):
            raise SettingError(f"{self.location} has '.' or '..' in it. Write the URL out in full.")
        try:
            fsspec.get_filesystem_class(self._protocol)
        except ImportError as error:
            package = OBJECT_STORES.get(self._protocol)
            remedy = f"Install it: pip install {package}" if package else f"{error}."
            raise SettingError(
                f"{self.location} needs fsspec's package for {self._protocol}://. {remedy}"
            ) from None
        except ValueError:
            raise SettingError(
                f"{self.location} has a protocol that fsspec does not know, or a chain of them. "
                "Use one such as s3://, gs:// or az://, or install the package that provides it."
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_connection"}

    @property
    def name(self) -> str:
        """The last part of the URL."""
        return self.location.rpartition("/")[2]

    def inside(self, name: str) -> "Bucket":
        """Return the bucket of a folder in this one."""
        return Bucket(f"{self._base.removesuffix('/')}/{name}{self._query}", self._options)

    def parent(self) -> "Bucket":
        """Return the bucket in which this one is `name`."""
        return Bucket(self._base.removesuffix(self.name) + self._query, self._options)

    def url(self, name: str) -> str:
        """Return a file's URL, without credentials."""
        return f"{self.location.removesuffix('/')}/{name}" if name else self.location

    def files(self, folder: str = "") -> dict[str, str]:
        """Map the name of each file at or below `folder` to a text that changes when it does.

        A name that could lead out of a local folder is left out.
        """
        from fsspec.utils import tokenize

        found: dict[str, Any] = self._call(
            "list", folder, lambda fs, key: fs.find(key, detail=True), {}
        )
        root = self._connection[1] + "/"
        named = {
            key.removeprefix(root): info for key, info in found.items() if key.startswith(root)
        }
        return {name: tokenize(info) for name, info in named.items() if is_safe(name)}

    def names(self) -> list[str]:
        """Return the names of the files and folders at the top."""
        found: list[str] = self._call("list", "", lambda fs, key: fs.ls(key, detail=False), [])
        return [*filter(is_safe, (key.rstrip("/").rpartition("/")[2] for key in found))]

    def is_file(self, name: str) -> bool:
        """Return whether there is such a file."""
        return self._call("read", name, lambda fs, key: fs.info(key)["type"] == "file", False)

    def modified(self, name: str) -> float | None:
        """Return when a file was written, if the store can tell."""

        def ask(fs: Any, key: str) -> float | None:
            with suppress(NotImplementedError):
                return fs.modified(key).timestamp()
            return None

        return self._call("read", name, ask, None)

    def read(self, name: str) -> bytes | None:
        """Return a small file's contents, or `None` if it is missing."""
        return self._call("read", name, lambda fs, key: fs.cat_file(key), None)

    def download(self, name: str, path: Path) -> bool:
        """Copy a file to `path`, and return whether there was one."""

        def get(fs: Any, key: str) -> bool:
            fs.get_file(key, str(path))
            return path.is_file()

        return self._call("download", name, get, False)

    def write(self, name: str, data: bytes) -> None:
        """Store a small file, atomically."""
        self._store(name, lambda fs, key: fs.pipe_file(key, data))

    def create(self, name: str) -> bool:
        """Make a new, empty file. Return whether it was this call that made it."""

        def exclusively(fs: Any, key: str) -> bool:
            if self._protocol not in OBJECT_STORES:
                fs.makedirs(key.rpartition("/")[0], exist_ok=True)
            try:
                fs.pipe_file(key, b"", mode="create")
            except FileExistsError:
                return False
            return True

        return self._call("upload", name, exclusively)

    def upload(self, path: Path, name: str) -> None:
        """Store a local file, atomically."""
        if self._protocol == "memory":  # Its `put_file` shows the file while it grows.
            self.write(name, path.read_bytes())
        else:
            self._store(name, lambda fs, key: fs.put_file(str(path), key))

    def copy(self, source: str, name: str) -> None:
        """Copy a file inside the store."""
        self._store(name, lambda fs, key: fs.cp_file(self._key(source), key))

    def delete(self, name: str) -> None:
        """Remove a file, if it is there."""
        self._call("remove", name, lambda fs, key: fs.rm_file(key), None)

    @cached_property
    def _connection(self) -> tuple[Any, str, str]:
        """The file system, and what comes before and after a name in its paths."""
        import fsspec

        options = self._options
        if OBJECT_STORES.get(self._protocol) == "s3fs":
            # botocore's own retries would multiply those of `_call`.
            given = (fsspec.config.conf.get("s3", {}) | options).get("config_kwargs") or {}
            options = options | {"config_kwargs": {"retries": {"total_max_attempts": 1}} | given}
        fs, path = fsspec.url_to_fs(self._base + self._query, **options)
        query = self._query if path.endswith(self._query) else ""
        return fs, path.removesuffix(query).rstrip("/"), query

    def _key(self, name: str) -> str:
        _, root, query = self._connection
        return (f"{root}/{name}" if name else root) + query if root else name

    def _store(self, name: str, write: Callable[[Any, str], object]) -> None:
        def then_rename(fs: Any, key: str) -> None:
            folder, _, leaf = key.rpartition("/")
            fs.makedirs(folder, exist_ok=True)
            write(fs, partial := f"{folder}/.{leaf}.{secrets.token_hex(4)}.partial")
            fs.mv(partial, key)

        self._call("upload", name, write if self._protocol in OBJECT_STORES else then_rename)

    def _call(self, verb: str, name: str, request: Callable[[Any, str], T], *missing: T) -> T:
        """Return the request's result, or `missing`, if that is given, for a missing file."""
        pause, deadline = FIRST_PAUSE_SECONDS, None
        while True:
            try:
                fs = self._connection[0]
                isolate_draws(*_library_modules(type(fs)))
                fs.invalidate_cache()  # Other processes write there too.
                result = request(fs, self._key(name))
                self._has_answered = True
                return result
            except Exception as error:  # Each backend has errors of its own.
                if missing and isinstance(error, FileNotFoundError):
                    self._has_answered = True
                    return missing[0]
                lasting = isinstance(error, FileNotFoundError | PermissionError)
                problem = f"Could not {verb} {self.url(name)}: {self._describe(error)}."
            if deadline is None:  # A store that has never answered is most likely misnamed.
                patience = RETRY_SECONDS if self._has_answered else RETRY_SECONDS / 6
                deadline = time.monotonic() + patience
                if not lasting:
                    log.warning("treadle: %s Retrying for up to %.0f s.", problem, patience)
            if lasting or time.monotonic() >= deadline:
                # Raised outside the handler, since the backend's error may quote credentials.
                raise RunError(f"{problem} Check the bucket, the credentials and the network.")
            time.sleep(pause)
            pause = min(2 * pause, RETRY_SECONDS / 6)

    def _describe(self, error: Exception) -> str:
        text = redact(bare_urls(f"{type(error).__name__}: {error}"))
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, REDACTED)
        return text.rstrip(".")


def is_safe(name: str) -> bool:
    """Return whether `name`, on any system, stays inside the folder that it is joined to."""
    parts = name.split("/")
    plain = all(part.strip(". ") and len(part.encode(errors="replace")) < 256 for part in parts)
    return plain and not set(name) & set("\\\0") and ":" not in (part[1:2] for part in parts)


def _library_modules(backend: type) -> list[str]:
    """Return the installed modules that define a file system. Others may draw for training."""
    homes = {home_of(base): package_of(base) for base in backend.__mro__}
    return [home for home, name in homes.items() if not (is_users(name) or is_framework(name))]


def _texts(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _texts(value)
        elif isinstance(value, str) and name not in PUBLIC_OPTIONS:
            yield value
