"""Intercept writes and random draws in torch's dispatcher, and look into autograd's bookkeeping."""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_STANCE, _STANCE_USERS, _STANCE_LOCK = ExitStack(), list[None](), threading.Lock()


@contextmanager
def uncompiled() -> Iterator[None]:
    """Have compiled functions run eagerly. That holds for all threads, until the last leaves."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with _STANCE_LOCK:
        if not _STANCE_USERS:
            _STANCE.enter_context(torch.compiler.set_stance("force_eager"))
        _STANCE_USERS.append(None)
    try:
        yield
    finally:
        with _STANCE_LOCK:
            _STANCE_USERS.pop()
            if not _STANCE_USERS:
                _STANCE.close()


def is_uncompiled() -> bool:
    """Return whether an `uncompiled` block is open, as it is for a verification's reference."""
    return bool(_STANCE_USERS)


class _Mode(TorchDispatchMode):
    """Compiled functions run eagerly inside, or Dynamo would give them up for good."""

    supports_higher_order_operators = True

    def __enter__(self) -> Any:
        self._stance = uncompiled()
        self._stance.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._stance.__exit__(*error)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To skip it, torch would import it, which takes seconds.


class BeforeWrites(_Mode):
    """Calls `see` with each tensor that an operation is about to change in place."""

    def __init__(self, see: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, getattr(func, "_schema", None)
        for at, formal in enumerate(schema.arguments if schema and schema.is_mutable else ()):
            if formal.alias_info is not None and formal.alias_info.is_write:
                given = args[at] if at < len(args) else kwargs.get(formal.name)
                for tensor in given if isinstance(given, list | tuple) else [given]:
                    if isinstance(tensor, Tensor):
                        self._see(tensor)
        return func(*args, **kwargs)


class AfterDraws(_Mode):
    """Calls `see` with the result of each random operation, which it may overwrite."""

    def __init__(self, see: Callable[[Any], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            named = dict(zip((a.name for a in func._schema.arguments), args, strict=False))
            named |= kwargs or {}
            if "attention" not in func.name() or named.get("dropout_p"):
                self._see(result)
        return result


def set_version(tensor: Tensor, version: int) -> None:
    """Set the version counter, by which autograd knows a saved tensor to be intact."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def autograd_clock() -> int:
    """Return the number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def nodes_of(tensor: Tensor) -> set[Any]:
    """Return the nodes of the autograd graph behind `tensor`."""
    if (root := tensor.grad_fn) is None:
        return set()
    seen, queue = {root}, [root]
    for node in queue:
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                queue.append(source)
    return seen


def reaches_before(tensor: Tensor, time: int) -> bool:
    """Return whether `tensor`'s graph has an operation from before a reading of the clock."""
    return any(node._sequence_nr() < time for node in nodes_of(tensor))


def scalar_nodes_of(loss: Tensor) -> set[Any]:
    """Return the autograd nodes that reach `loss` only through scalars and stacks of them."""
    nodes = nodes_of(loss)
    wide = [
        node
        for node in nodes
        if not node.name().startswith(("StackBackward", "CatBackward"))
        and any(
            each.is_nested_tensor or math.prod(each.shape) != 1 for each in node._input_metadata
        )
    ]
    while wide:
        if (node := wide.pop()) in nodes:
            nodes.remove(node)
            wide += [each for each, _ in node.next_functions]
    return nodes
