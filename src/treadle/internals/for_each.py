"""A loop over parameters that is one operation of a traced graph.

The tracer then skips the loop's body, and a backend may compile it once for all parameters.
"""

import inspect
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Row = dict[str, Tensor]
Body = Callable[[Row, Sequence[str]], Tensor | None]
BODIES: dict[str, Body] = {}


class ForEach:
    """Turns a function of one row of tensors, and of some flags, into a loop over rows.

    A row holds scalars, and tensors of one shape. The function may change them in place, element
    by element, and may return a sum over the elements. It reads nothing else.
    """

    def __init__(self, body: Body) -> None:
        self._body = body
        # torch's cache sees only this name, so an edit of the body must change it.
        self._name = f"{body.__name__}_{zlib.crc32(Path(inspect.getfile(body)).read_bytes())}"
        BODIES[self._name] = body

    def __call__(self, rows: list[Row], shared: Row, flags: Sequence[str] = ()) -> Any:
        """Run the function on each row and the `shared` scalars. Return the sum of any results."""
        if not torch.compiler.is_dynamo_compiling() or torch._C._are_functorch_transforms_active():
            return next(iter(added(run_rows(self._body, rows, shared, flags))), None)
        alike: dict[tuple[str, ...], list[Tensor]] = {}
        for row in rows:
            alike.setdefault(tuple(row), []).extend(row.values())
        common = list(shared), list(shared.values()), list(flags)
        terms = [OPERATION(self._name, list(keys), cells, *common) for keys, cells in alike.items()]
        return next(iter(added([term for some in terms for term in some])), None)


def added(terms: list[Tensor]) -> list[Tensor]:
    """Return a list of the terms' sum, or an empty one: an operation cannot return `None`."""
    return [sum(terms[1:], terms[0])] if terms else []


def run_rows(body: Body, rows: list[Row], shared: Row, flags: Sequence[str]) -> list[Tensor]:
    """Run the loop as it is written, and return the results."""
    results = [body({**shared, **row}, flags) for row in rows]
    return [result for result in results if result is not None]


def unpack(
    name: str,
    keys: list[str],
    cells: list[Tensor],
    shared_keys: list[str],
    shared: list[Tensor],
    flags: list[str],
) -> tuple[Body, list[Row], Row, list[str]]:
    """Return the arguments of `run_rows`, given those of the operation."""
    starts = range(0, len(cells), len(keys))
    rows = [dict(zip(keys, cells[at : at + len(keys)], strict=True)) for at in starts]
    return BODIES[name], rows, dict(zip(shared_keys, shared, strict=True)), flags


def _run(*arguments: Any) -> list[Tensor]:
    body, rows, shared, flags = unpack(*arguments)
    fake = isinstance(next(iter(rows[0].values())), torch._subclasses.FakeTensor)
    if fake and torch.fx.experimental.proxy_tensor.get_proxy_mode() is None:
        # Dynamo only asks for the type of the result.
        rows = list({tuple(each.dtype for each in row.values()): row for row in rows}.values())
    return added(run_rows(body, rows, shared, flags))


torch.library.define(
    "treadle::for_each",
    "(str name, str[] keys, Tensor(a!)[] cells, str[] shared_keys, Tensor[] shared, str[] flags)"
    " -> Tensor[]",
)
torch.library.impl("treadle::for_each", "CompositeImplicitAutograd", _run)
OPERATION: Any = torch.ops.treadle.for_each.default
