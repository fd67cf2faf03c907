"""Copy tensors lazily: a copy shares its source's memory until either of them is written to.

torch's storage makes the real copy when anything asks for a writable pointer, so in-place
operations, `.data`, `.numpy()` and compiled kernels are all covered. `data_ptr()` asks for one
too: use `address` where the pointer is only compared.

`from_pretrained` leaves weights in a private mapping of their safetensors file. The copy of such a
weight is a second mapping, once the file has been found to hold the same bytes.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

# A line of /proc/self/maps: the first and last address, the offset in the file, and its path.
_PRIVATE_MAPPING = re.compile(r"^(\w+)-(\w+) r..p (\w+) \S+ \d+ +(/.*)$", re.MULTILINE)
# A smaller tensor is copied in less time than its file is found.
SMALLEST_MAPPED = 2**16
_COMPARED_BYTES = 2**20


def address(tensor: Tensor) -> int:
    """Return what `data_ptr()` would, without making a lazy copy real."""
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start + int(tensor.storage_offset()) * tensor.element_size()


def lazy_copy(tensor: Tensor) -> Tensor | None:
    """Return a copy-on-write copy of a tensor or a sharded tensor, or None if there can be none.

    Only CPU memory that torch alone owns qualifies, or a mapped file. On a device a write would
    take device memory, and NumPy can write without torch's knowledge.
    """
    with suppress(RuntimeError):  # The memory comes from another allocator, or cannot be mapped.
        if all(map(_is_torch_owned, _plain_tensors(tensor))):
            return _lazy_clone(tensor)
        if (place := _place_in_file(tensor)) and _file_holds(*place, tensor):
            path, start = place
            mapped = torch.UntypedStorage.from_file(path, False, start + tensor.nbytes)[start:]
            return tensor.new_empty(0).set_(mapped).view(tensor.shape)
    return None


def is_unwritten(copy: Tensor, source: Tensor) -> bool:
    """Return whether `copy` is a lazy copy of `source` that still shares its memory."""
    if [_view(t) for t in _plain_tensors(copy)] == [_view(t) for t in _plain_tensors(source)]:
        return True
    alike = copy.dtype == source.dtype and copy.shape == source.shape
    if not (alike and (place := _place_in_file(source)) and place == _place_in_file(copy)):
        return False
    return _file_holds(*place, source)


def _place_in_file(tensor: Tensor) -> tuple[str, int] | None:
    """Return the path and offset of a tensor in a privately mapped file. Only Linux tells."""
    if not is_dense_on_cpu(tensor) or tensor.untyped_storage().resizable():
        return None
    if tensor.nbytes < SMALLEST_MAPPED or not tensor.is_contiguous() or tensor.is_complex():
        return None
    with suppress(OSError, ValueError):
        for *numbers, path in _PRIVATE_MAPPING.findall(Path("/proc/self/maps").read_text()):
            first, last, offset = (int(number, 16) for number in numbers)
            if first <= address(tensor) < last:
                return path, offset + address(tensor) - first
    return None


def _file_holds(path: str, start: int, tensor: Tensor) -> bool:
    """Compare by reading, since a second mapping's pages would count as memory once touched."""
    with suppress(OSError), Path(path).open("rb") as file:
        if file.read(9)[8:] != b"{":  # Not safetensors: other writers overwrite a file in place.
            return False
        file.seek(start)
        pieces = tensor.detach().view(-1).view(torch.uint8).split(_COMPARED_BYTES)
        return all(file.read(len(piece)) == piece.numpy().tobytes() for piece in pieces)
    return False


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
