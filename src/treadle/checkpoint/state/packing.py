"""Turn an attribute's value into data that a checkpoint holds, and back.

Numbers, strings and `None` stand for themselves. Any other value is packed as a tuple that begins
with its kind.
"""

import random
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.checkpoint.format.codec import FACTORIES
from treadle.checkpoint.format.tensor_files import holds_values, raw_bytes
from treadle.copies import ATOMS
from treadle.generators import get_state, is_private, set_state

COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, torch.Size)}
MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
CONTAINERS = frozenset((COLLECTIONS | MAPPINGS).values())
# A longer container is a data set, and reading it at each checkpoint would stall training.
LONGEST = 100_000
# A larger tensor is summed where it lies, by rows and columns of this many words.
SUMMED_BYTES, ROW = 2**22, 1024


class NotPlainError(Exception):
    """The value is not plain data, or cannot be built again."""


def pack(value: Any, inner: list[Any] | None = None, nested: bool = False) -> Any:
    """Return `value` in the types that checkpoints hold. Tensors and arrays are not copied.

    `inner` gets the objects inside it that are packed as tuples, in order.

    >>> pack(deque([1, 2.0], maxlen=3))
    ('deque', [1, 2.0], 3)
    """
    kind = type(value)
    if kind in ATOMS:
        return value
    if nested and inner is not None:
        inner.append(value)
    if kind in CONTAINERS and len(value) <= LONGEST:
        if isinstance(value, dict):
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            flat = [x for pair in value.items() for x in pair]
            return kind.__name__, _pack_all(flat, inner), factory
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
        return kind.__name__, _pack_all(items, inner), getattr(value, "maxlen", None)
    if isinstance(value, Tensor) and holds_values(value) and value.layout is torch.strided:
        trained = value.requires_grad and value.is_leaf
        if not (nested and (trained or isinstance(value, torch.nn.Parameter))):
            return "tensor", value.detach(), value.is_cpu, trained
    elif (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmMSU":
        return "numpy", value
    elif kind in (torch.dtype, torch.device):
        return kind.__name__, str(value).removeprefix("torch.")
    elif kind is complex:
        return "complex", value.real, value.imag
    elif isinstance(value, Enum) and not nested:
        return "enum", kind.__name__, value.name
    elif is_private(value) and not nested:
        return "generator", kind.__name__, get_state(value), str(getattr(value, "device", "cpu"))
    raise NotPlainError


def _pack_all(items: list[Any], inner: list[Any] | None) -> list[Any]:
    return items if set(map(type, items)) <= ATOMS else [pack(item, inner, True) for item in items]


def unpack(packed: Any, device: torch.device, targets: Iterator[Any], like: Any = None) -> Any:
    """Undo `pack`. The result shares no memory with `packed`.

    Args:
        packed: What `pack` returned.
        device: Where tensors go that were not on the CPU.
        targets: For the value and then each of its `inner`, an object to write into, or `None`.
        like: An earlier value of the same attribute, which supplies any class that is needed.
    """
    if type(packed) is not tuple:
        return packed
    in_place = (target := next(targets, None)) is not None
    like = target if in_place else like
    same = type(like).__name__ == packed[0]
    match packed:
        case ("tensor", values, on_cpu, trained):
            if in_place and _can_hold(like, values):
                like.detach().copy_(values)
                return like
            return values.to("cpu" if on_cpu else device, copy=True).requires_grad_(trained)
        case ("numpy", values):
            fits = isinstance(like, np.ndarray) and like.flags.writeable
            if in_place and fits and (like.shape, like.dtype) == (values.shape, values.dtype):
                like[...] = values
                return like
            return values.copy()
        case (kind, packed_items, option) if kind in COLLECTIONS or kind in MAPPINGS:
            items = [unpack(item, device, targets) for item in packed_items]
            built = _container(kind, items, option, like if same else None)
            if not (in_place and same and hasattr(like, "clear")):
                return built
            like.clear()
            (like.extend if isinstance(like, list | deque) else like.update)(built)
            return like
        case ("dtype", name) if isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        case ("device", name):
            return torch.device("cpu") if name == "cpu" else device
        case ("complex", real, imaginary):
            return complex(real, imaginary)
        case ("enum", kind, name) if isinstance(like, Enum) and type(like).__name__ == kind:
            if name in type(like).__members__:
                return type(like)[name]
        case ("generator", kind, state, place):
            fits = in_place and type(like).__name__ == kind
            generator = like if fits else _generator(kind, state, place)
            set_state(generator, state)
            return generator
    raise NotPlainError


def _can_hold(tensor: Any, values: Tensor) -> bool:
    if not isinstance(tensor, Tensor) or tensor.is_inference():
        return False
    expanded = any(n > 1 and not gap for n, gap in zip(tensor.shape, tensor.stride(), strict=True))
    return not expanded and (tensor.shape, tensor.dtype) == (values.shape, values.dtype)


def _container(kind: str, items: list[Any], option: Any, like: Any) -> Any:
    if kind in COLLECTIONS:
        return deque(items, option) if kind == "deque" else COLLECTIONS[kind](items)
    pairs = dict(zip(items[::2], items[1::2], strict=True))
    if kind != "defaultdict":
        mapping: Any = MAPPINGS[kind]
        return mapping(pairs)
    if like is None and option not in FACTORIES:
        raise NotPlainError
    factory: Any = FACTORIES[option] if like is None else like.default_factory
    return defaultdict(factory, pairs)


def _generator(kind: str, state: Any, device: str) -> Any:
    if isinstance(state, Tensor):
        return torch.Generator(device)
    if kind in ("Random", "RandomState"):
        return random.Random() if kind == "Random" else np.random.RandomState()
    if kind == "Generator":
        for bits in np.random.BitGenerator.__subclasses__():
            if bits.__name__ == state["bit_generator"]:
                return np.random.Generator(bits())
    raise NotPlainError


def digest(packed: Any) -> str:
    """Return short text that is equal for equal values, in any process.

    >>> digest(0.5), digest(pack([1, 2])) == digest(pack([1, 2]))
    ('0.5', True)
    """
    if type(packed) is not tuple:
        text = hex(packed) if type(packed) is int and abs(packed) > 2**64 else repr(packed)
        return text if len(text) <= 40 else f"#{zlib.crc32(text.encode()):08x}"
    return f"#{_checksum(packed, 0):08x}"


def _checksum(value: Any, start: int) -> int:
    if isinstance(value, Tensor):
        start = _checksum((str(value.dtype), *value.shape), start)
        if value.nbytes >= SUMMED_BYTES and value.is_contiguous() and not value.is_complex():
            words = value.view(-1).view(torch.int16 if value.element_size() > 1 else torch.int8)
            whole = len(words) // ROW * ROW
            grid = words[:whole].view(-1, ROW)
            sums = (grid.sum(axis, dtype=words.dtype) for axis in (0, 1))
            value = torch.cat([*sums, words[whole:]])
        return zlib.crc32(raw_bytes(value).numpy().data, start)
    if isinstance(value, np.ndarray | np.generic):
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return zlib.crc32(data, _checksum((value.dtype.str, *value.shape), start))
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple) and not set(map(type, value)) <= ATOMS:
        for item in value:
            start = _checksum(item, start)
        return zlib.crc32(b"]", start)
    return zlib.crc32(repr(value).encode(), start)
