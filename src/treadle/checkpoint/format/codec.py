"""Turn a state into strict JSON and a table of tensors, and back. Nothing is pickled."""

import base64
import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.checkpoint.format.tensor_files import DTYPE_NAMES, holds_values, raw_bytes
from treadle.distributed.dtensor import is_sharded
from treadle.errors import RunError

TAG = "$"
LARGEST_EXACT_INTEGER = 2**53  # Other programs read JSON numbers as doubles.
COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}

Place = tuple[object, ...]
Store = Callable[[Tensor, Place], Any]


def encode(value: Any, store: Store | None = None, place: Place = ()) -> Any:
    """Return `value` as data that strict JSON holds exactly.

    Args:
        value: A state.
        store: Takes each dense tensor and its place, and returns a JSON reference to it. Without
            it, tensors and arrays are refused.
        place: Where `value` lies in a larger state, for error messages.

    >>> encode({"betas": (0.9, 0.999), "best": float("inf")})["betas"]
    {'$': 'tuple', 'items': [0.9, 0.999]}
    """
    try:
        return _encode(value, store, place)
    except RecursionError:
        raise RunError("The state cannot be saved: a list or dict in it holds itself.") from None


def decode(data: Any, fetch: Callable[[Any], Tensor] | None = None) -> Any:
    """Undo `encode`. `fetch` returns the tensor for a reference that `store` made.

    >>> decode(encode({1: (b"x", 2**70)}))
    {1: (b'x', 1180591620717411303424)}
    """
    if isinstance(data, list):
        return [decode(item, fetch) for item in data]
    if not isinstance(data, dict):
        return data
    fields = {key: decode(item, fetch) for key, item in data.items()}
    if TAG not in fields:
        return fields
    match fields[TAG]:
        case "int":
            return int(fields["hex"], 16)
        case "float":
            return struct.unpack(">d", bytes.fromhex(fields["hex"]))[0]
        case "bytes":
            return base64.b64decode(fields["base64"])
        case kind if kind in COLLECTIONS:
            return COLLECTIONS[kind](fields["items"])
        case kind if kind in MAPPINGS:
            return MAPPINGS[kind](dict(fields["items"]))
        case "defaultdict":
            return defaultdict(FACTORIES[fields["factory"]], fields["items"])
        case "deque":
            return deque(fields["items"], fields["maxlen"])
        case "scalar":
            return np.frombuffer(fields["data"], fields["dtype"])[0]
        case "array":
            return fields["data"].numpy().view(fields["dtype"]).reshape(fields["shape"])
        case "tensor" if fetch:
            return _lay_out(fetch(fields["at"]), fields.get("order"))
        case "raw":
            dtype = vars(torch)[fields["dtype"]]
            return raw_bytes(fields["data"]).view(dtype).reshape(fields["shape"])
        case "sparse":
            return torch.sparse_coo_tensor(
                fields["indices"],
                fields["values"],
                fields["shape"],
                is_coalesced=fields["coalesced"],
                check_invariants=True,
            )
    raise ValueError(f"unknown kind of value {fields[TAG]!r}")


def _encode(value: Any, store: Store | None, place: Place) -> Any:
    # Types are matched exactly: a subclass would come back as something else.
    kind = type(value)
    if kind is int:
        return value if abs(value) <= LARGEST_EXACT_INTEGER else {TAG: "int", "hex": hex(value)}
    if kind is float:
        finite = math.isfinite(value)
        return value if finite else {TAG: "float", "hex": struct.pack(">d", value).hex()}
    if value is None or kind is str or kind is bool:
        return value
    if kind is dict and all(type(key) is str and key != TAG for key in value):
        return {key: _encode(item, store, (*place, key)) for key, item in value.items()}
    if kind is list:
        return _items(value, store, place)
    if kind is bytes:
        return {TAG: "bytes", "base64": base64.b64encode(value).decode()}
    if kind in COLLECTIONS.values():
        return {TAG: kind.__name__, "items": _items(value, store, place)}
    if kind in MAPPINGS.values():
        return {TAG: kind.__name__, "items": _pairs(value, store, place)}
    if kind is defaultdict and value.default_factory in FACTORIES.values():
        factory = value.default_factory.__name__
        return {TAG: "defaultdict", "factory": factory, "items": _pairs(value, store, place)}
    if kind is deque:
        return {TAG: "deque", "maxlen": value.maxlen, "items": _items(value, store, place)}
    if isinstance(value, np.generic) or (store and kind in (np.ndarray, np.memmap)):
        return _encode_numpy(value, store, place)
    if store and isinstance(value, Tensor):
        return _encode_tensor(value, store, place)
    raise _refusal(f"of type {kind.__qualname__}", place, store)


def _items(items: Iterable[Any], store: Store | None, place: Place) -> list[Any]:
    return [_encode(item, store, (*place, index)) for index, item in enumerate(items)]


def _pairs(mapping: Mapping[Any, Any], store: Store | None, place: Place) -> list[Any]:
    return [
        [_encode(key, None, (*place, key)), _encode(item, store, (*place, key))]
        for key, item in mapping.items()
    ]


def _encode_numpy(value: Any, store: Store | None, place: Place) -> dict[str, Any]:
    array = np.array(value, order="C")
    if array.dtype.kind not in "biufcmMSU":
        raise _refusal(f"a NumPy value of dtype {array.dtype}", place, store)
    if isinstance(value, np.generic):
        return {TAG: "scalar", "dtype": array.dtype.str, "data": encode(array.tobytes())}
    data = _encode(torch.from_numpy(array.reshape(-1).view(np.uint8)), store, place)
    return {TAG: "array", "dtype": array.dtype.str, "shape": list(array.shape), "data": data}


def _encode_tensor(tensor: Tensor, store: Store, place: Place) -> dict[str, Any]:
    if not holds_values(tensor):
        raise _refusal(
            "a meta, lazy, quantized or nested tensor, or one of a subclass", place, store
        )
    if tensor.layout == torch.sparse_coo:
        # Coalescing would change the order of later sums, and so their rounding. These two
        # methods are torch's documented way to read the entries as they are.
        indices, values = tensor._indices(), tensor._values()
        return {
            TAG: "sparse",
            "shape": list(tensor.shape),
            "coalesced": tensor.is_coalesced(),
            "indices": _encode_tensor(indices, store, place),
            "values": _encode_tensor(values, store, place),
        }
    if tensor.layout != torch.strided:
        raise _refusal(f"a tensor of layout {tensor.layout}", place, store)
    if tensor.dtype not in DTYPE_NAMES:
        data = _encode_tensor(raw_bytes(tensor), store, place)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {TAG: "raw", "dtype": dtype, "shape": list(tensor.shape), "data": data}
    encoded = {TAG: "tensor", "at": store(tensor, place)}
    if not tensor.is_contiguous() and not is_sharded(tensor):
        # A fused optimizer needs its state laid out like the parameter, channels-last included.
        encoded["order"] = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    return encoded


def _lay_out(tensor: Tensor, order: list[int] | None) -> Tensor:
    if order is None:
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def _refusal(found: str, place: Place, store: Store | None) -> RunError:
    where = "/".join(map(str, place)) or "the top of the state"
    allowed = "tensors, NumPy arrays, numbers" if store else "numbers"
    return RunError(
        f"The value at {where} is {found}, which cannot be saved. "
        f"Give it as dicts, lists and tuples of {allowed}, strings, bytes and None."
    )
