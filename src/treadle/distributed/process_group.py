"""The processes that train one model, and the few ways in which they talk."""

import atexit
import io
import logging
import os
import pickle
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.errors import ParallelError, TreadleError
from treadle.process_group import Group

T = TypeVar("T")
# A message up to this long travels with its length, in one exchange.
INLINE_BYTES = 504


class DistributedGroup(Group):
    """The default group of `torch.distributed`, reached over connections of treadle's own.

    A process that fails closes them, which makes the others fail where they wait. The next call
    of a trainer opens new ones.
    """

    def __init__(self, timeout: timedelta) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._timeout = timeout
        self._depth = 0
        self._link: Any = None
        # gloo's threads may still be letting go of a tensor, and abort if Python is gone by then.
        atexit.register(self.abort)

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, ()  # A copy of a trainer works alone.

    def all_gather(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        message = _pack(value)
        own = bytearray(len(message).to_bytes(8) + message[:INLINE_BYTES].ljust(INLINE_BYTES))
        heads = torch.empty(self.world_size, len(own), dtype=torch.uint8, device="cpu")
        self._talk(dist.all_gather, list(heads), torch.frombuffer(own, dtype=torch.uint8))
        values = []
        for rank, head in enumerate(heads.numpy()):
            length, body = int.from_bytes(head[:8].tobytes()), head[8:].data
            if length > INLINE_BYTES:
                body = memoryview(bytearray(message if rank == self.rank else length))
                self._talk(dist.broadcast, torch.frombuffer(body, dtype=torch.uint8), rank)
            values.append(pickle.loads(body))
        return values

    def broadcast(self, function: Callable[[], T]) -> T:
        result: Any = None
        try:
            result = None if self.rank else function()
        except TreadleError as error:
            self.all_gather((None, error))
            raise
        shared, failure = self.all_gather((result, None))[0]
        if failure is not None:
            raise failure
        return shared if self.rank else result

    def all_reduce(self, tensor: Tensor) -> None:
        self._talk(dist.all_reduce, tensor)

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.layout is not torch.strided or not tensor.numel():
                continue
            dense = tensor.detach().clone(memory_format=torch.contiguous_format)
            self._talk(dist.broadcast, dense.view(-1).view(torch.uint8), 0)
            if not torch.equal(dense, tensor):  # An expanded constant cannot be written to.
                tensor.data.copy_(dense)  # Not counted as a write, which would look like a load.

    @contextmanager
    def together(self) -> Iterator[None]:
        if not self._depth and self._link is None and self.world_size > 1:
            backend = "gloo" if dist.get_backend() == "gloo" else _backend()
            self._link = dist.new_group(timeout=self._timeout, backend=backend)
            self.broken = False
        self._depth += 1
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException:
            if self._depth == 1:  # Further in, a callback may yet catch it.
                self.abort()
            raise
        finally:
            self._depth -= 1

    @contextmanager
    def alone(self) -> Iterator[None]:
        size, self.world_size = self.world_size, 1
        try:
            yield
        finally:
            self.world_size = size

    def abort(self) -> None:
        link, self._link, self.broken = self._link, None, True
        if link is not None and dist.is_initialized():
            dist.destroy_process_group(link)

    def _talk(self, collective: Callable[..., Any], *arguments: Any) -> None:
        if not self._depth:
            with self.together():
                return self._talk(collective, *arguments)
        reason = "an earlier error"
        if self._link is not None:
            try:
                collective(*arguments, group=self._link)
                return None
            except RuntimeError as error:
                reason = str(error).splitlines()[0]
                traceback.clear_frames(error.__traceback__)  # They would keep the link open.
            self.abort()
        raise ParallelError(
            f"Process {self.rank} lost touch with another, which has failed, died or not answered "
            f"in time. Look for that one's error, and make the same calls in every process. "
            f"({reason:.200})"
        )


def join(timeout: float) -> Group:
    """Give the group that this process belongs to, joining the one that `torchrun` describes."""
    if not dist.is_available():
        return Group()
    limit = timedelta(seconds=timeout)
    described = {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    if not dist.is_initialized() and described and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        meeting = dist.rendezvous("env://", timeout=limit)  # type: ignore[attr-defined]
        store, rank, size = next(meeting)
        part = dist.PrefixStore(_fresh_part(store, rank, size), store)  # type: ignore[attr-defined]
        start(part, rank, size, limit)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return Group()
    if dist.get_rank():
        logging.getLogger("treadle").setLevel(logging.ERROR)
    return _processes(id(dist.group.WORLD), limit)


def start(store: Any, rank: int, size: int, timeout: timedelta | None = None) -> None:
    """Make the default group of `torch.distributed`, and take this process's accelerator."""
    if _backend() != "gloo":
        local = int(os.environ.get("LOCAL_RANK", rank))
        torch.accelerator.set_device_index(local % torch.accelerator.device_count())
    dist.init_process_group(_backend(), store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


@cache
def _processes(world: int, timeout: timedelta) -> DistributedGroup:
    return DistributedGroup(timeout)


def _backend() -> str:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type == "mps":
        return "gloo"
    return f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"


def _fresh_part(store: Any, rank: int, size: int) -> str:
    """Name an unused part of the store, which after a restart holds the dead workers' ports.

    The count of restarts cannot name it, since that differs from machine to machine.
    """
    ticket = store.add("treadle/tickets", 1)
    if rank:
        name = store.get(f"treadle/answer/{ticket}").decode()
        store.add(f"{name}/joined", 1)
        return name
    name, answered = f"treadle/{ticket}", 0
    deadline = time.monotonic() + store.timeout.total_seconds()
    while (joined := store.add(f"{name}/joined", 0) + 1) < size:
        if time.monotonic() > deadline:
            raise ParallelError(f"Only {joined} of {size} processes came. Start all of them.")
        while answered < store.add("treadle/tickets", 0):
            answered += 1
            store.set(f"treadle/answer/{answered}", name)
        time.sleep(0.01)
    return name


class _Packer(pickle.Pickler):
    """Sends a tensor's own values, and not all of the memory that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout is not torch.strided:
            return NotImplemented
        flat = value.detach().cpu().resolve_conj().flatten()
        flat = flat.clone(memory_format=torch.contiguous_format) if flat.stride(0) != 1 else flat
        return _unpack_tensor, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _pack(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Packer(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def _unpack_tensor(raw: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not raw.size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(raw).clone().view(dtype).reshape(shape)
