"""The private names of torch and transformers that initialising and sharding need."""

import sys
from collections.abc import Callable

from torch import Tensor, nn

from treadle.internals.heap import set_mmap_threshold


def reset_method(module: nn.Module) -> Callable[[nn.Module], object] | None:
    """Return the function of a module's class that initialises it, if there is one."""
    kind = type(module)  # Some wrappers forward an instance's attributes.
    return getattr(kind, "reset_parameters", None) or getattr(kind, "_reset_parameters", None)


def hugging_face_initialiser(module: nn.Module) -> Callable[[nn.Module], object] | None:
    """Return the function that a transformers model applies to each of its submodules."""
    library = sys.modules.get("transformers.modeling_utils")
    is_model = library is not None and isinstance(module, library.PreTrainedModel)
    return module._init_weights if is_model else None  # type: ignore[return-value]


def write_count(tensor: Tensor) -> int:
    """Return how often a tensor was changed in place. The meta device counts that too."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    """Return whether autograd takes `tensor` for a view of another."""
    return tensor._base is not None


def release_freed_memory(least_bytes: int) -> None:
    """From now on, have glibc return each block of this size to the system as it is freed."""
    set_mmap_threshold(least_bytes)


def shard_and_wrapper(tensor: Tensor) -> tuple[object, object]:
    """Return a `DTensor`'s shard, and its wrapper's storage: all that `tensor.data = x` sets."""
    return tensor._local_tensor, tensor.untyped_storage()  # type: ignore[attr-defined]


def shares_shard(one: Tensor, other: Tensor) -> bool:
    """Return whether the local tensors of two `DTensor`s are in the same memory."""
    return one._local_tensor.untyped_storage() is other._local_tensor.untyped_storage()  # type: ignore[attr-defined]
