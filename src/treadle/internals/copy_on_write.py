"""Copy tensors lazily: a copy shares its source's memory until either of them is written to.

torch's storage makes the real copy when anything asks for a writable pointer, so in-place
operations, `.data`, `.numpy()` and compiled kernels are all covered. `data_ptr()` asks for one
too: use `address` where the pointer is only compared.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass


def address(tensor: Tensor) -> int:
    """Return what `data_ptr()` would, without making a lazy copy real."""
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start + int(tensor.storage_offset()) * tensor.element_size()


def lazy_copy(tensor: Tensor) -> Tensor | None:
    """Return a copy-on-write copy of a tensor or a sharded tensor, or None if there can be none.

    Only CPU memory that torch alone owns qualifies. On a device a write would take device memory,
    and NumPy or a memory-mapped file can write without torch's knowledge.
    """
    if not all(map(_is_torch_owned, _plain_tensors(tensor))):
        return None
    try:
        return _lazy_clone(tensor)
    except RuntimeError:  # The memory comes from another allocator.
        return None


def is_unwritten(copy: Tensor, source: Tensor) -> bool:
    """Return whether `copy` is a lazy copy of `source` that still shares its memory."""
    return [_view(t) for t in _plain_tensors(copy)] == [_view(t) for t in _plain_tensors(source)]


def _lazy_clone(value: Any) -> Any:
    if is_traceable_wrapper_subclass(value):
        return transform_subclass(value, lambda _, inner: _lazy_clone(inner))
    return torch._lazy_clone(value) if isinstance(value, Tensor) else value


def _plain_tensors(value: Any) -> list[Tensor]:
    if is_traceable_wrapper_subclass(value):
        names, _ = value.__tensor_flatten__()
        return [tensor for name in names for tensor in _plain_tensors(getattr(value, name))]
    return [value] if isinstance(value, Tensor) else []


def is_dense_on_cpu(tensor: Tensor) -> bool:
    """Return whether this is an ordinary tensor in CPU memory."""
    special = tensor.is_quantized or tensor.is_nested or tensor.layout is not torch.strided
    return type(tensor) is Tensor and tensor.is_cpu and not special


def _is_torch_owned(tensor: Tensor) -> bool:
    if not is_dense_on_cpu(tensor):
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and not storage.is_shared()  # `.numpy()` makes it unresizable.


def _view(tensor: Tensor) -> object:
    if not is_dense_on_cpu(tensor):
        return id(tensor)
    return address(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()
