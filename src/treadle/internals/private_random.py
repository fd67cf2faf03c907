"""Give storage libraries an RNG of their own in place of Python's global one.

They draw the jitter of their retries from it, in background threads. That would change the numbers
that training draws, by the timing of a network error.
"""

import os
import random
import sys
from functools import lru_cache
from types import ModuleType

# The backends for S3, Google Cloud Storage and Azure, and what they send their requests through.
_CLIENTS = (
    "s3fs.", "botocore.", "aiobotocore.", "gcsfs.", "google.auth.", "google.api_core.",
    "google.cloud.storage.", "adlfs.", "azure.core.", "azure.storage.", "urllib3.",
)  # fmt: skip
_GLOBAL, _PRIVATE = random.getstate.__self__, random.Random()  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_PRIVATE.seed)


def _private(value: object) -> object:
    is_draw = type(value) in (type(random.random), type(random.uniform))
    return getattr(_PRIVATE, value.__name__) if is_draw and value.__self__ is _GLOBAL else value  # type: ignore[attr-defined]


_MODULE = ModuleType("random")
vars(_MODULE).update({name: _private(value) for name, value in vars(random).items()})


def isolate_draws(*modules: str) -> None:
    """Rebind `random` and its functions in these modules, and in the clients that are loaded."""
    _isolate(modules, len(sys.modules))


@lru_cache(8)
def _isolate(modules: tuple[str, ...], _loaded: int) -> None:
    for path, module in sys.modules.copy().items():
        if (path in modules or f"{path}.".startswith(_CLIENTS)) and isinstance(module, ModuleType):
            for name, value in vars(module).copy().items():
                if (new := _MODULE if value is random else _private(value)) is not value:
                    vars(module)[name] = new
