"""Join the process group, call collectives on it, and abort it after an error.

Tensors on an accelerator go through its backend (NCCL). Everything else is control traffic, and
goes through gloo.
"""

import atexit
import io
import logging
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.errors import ParallelError, TreadleError
from treadle.internals.process_groups import abort_process_group
from treadle.process_group import Group

T = TypeVar("T")
# A pickle up to this long is sent with its length, in one collective.
INLINE_BYTES = 504
# How long closing a process group may take before it is left to a background thread.
ABORT_SECONDS = 10.0
log = logging.getLogger("treadle")
# For each default process group, the group of each timeout.
_GROUPS: "WeakKeyDictionary[Any, dict[timedelta, DistributedGroup]]" = WeakKeyDictionary()


class DistributedGroup(Group):
    """Ranks of `torch.distributed`, reached through a process group that treadle makes.

    A rank that fails aborts that group, which makes the others fail where they wait, and leaves the
    user's own groups alone. The next call of a trainer makes a new one.

    Args:
        partition: The global ranks of this group and of its siblings; by default, one group of all.
    """

    def __init__(self, timeout: timedelta, partition: list[list[int]] | None = None) -> None:
        self._partition = partition or [list(range(dist.get_world_size()))]
        self._ranks = next(sorted(each) for each in self._partition if dist.get_rank() in each)
        self.rank, self.world_size = self._ranks.index(dist.get_rank()), len(self._ranks)
        self._timeout = timeout
        self._depth = 0
        self._link: Any = None
        self._subgroups: list[DistributedGroup] = []
        self._releases: list[Callable[[], None]] = []
        # gloo's threads may still be letting go of a tensor, and crash if Python is gone by then.
        atexit.register(self._close)

    @property
    def _alone(self) -> bool:
        return self.world_size < len(self._ranks)

    @property
    def link(self) -> Any:
        """torch's process group. Whatever keeps it must let go of it `on_abort`."""
        if self._link is None:
            raise self.disconnected("an earlier error")
        return self._link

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
        for rank, (source, head) in enumerate(zip(self._ranks, heads.numpy(), strict=True)):
            length, body = int.from_bytes(head[:8].tobytes()), head[8:].data
            if length > INLINE_BYTES:
                body = memoryview(bytearray(message if rank == self.rank else length))
                self._talk(dist.broadcast, torch.frombuffer(body, dtype=torch.uint8), source)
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
            self._talk(dist.broadcast, dense.view(-1).view(torch.uint8), self._ranks[0])
            if not torch.equal(dense, tensor):  # An expanded constant cannot be written to.
                tensor.data.copy_(dense)  # Not counted as a write, which would look like a load.

    def subgroup(self, partition: list[list[int]]) -> Group:
        self._subgroups.append(DistributedGroup(self._timeout, partition))
        return self._subgroups[-1]

    @contextmanager
    def together(self) -> Iterator[None]:
        if not self._depth and self._link is None and not self._alone:
            backend = "gloo" if dist.get_backend() == "gloo" else _backend()
            self._link, _ = dist.new_subgroups_by_enumeration(
                self._partition, self._timeout, backend
            )
            self.broken = False
        self._depth += 1
        try:
            with ExitStack() as stack:
                for subgroup in self._subgroups:
                    stack.enter_context(subgroup.together())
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

    @contextmanager
    def on_abort(self, release: Callable[[], None]) -> Iterator[None]:
        self._releases.append(release)
        try:
            yield
        finally:
            self._releases.remove(release)

    def abort(self) -> None:
        error = sys.exception()
        if self._link is not None and isinstance(error, Exception):
            _print_error(error, self._ranks[self.rank])
        self.broken = True
        self._close()

    def disconnected(self, reason: object) -> ParallelError:
        """Abort the group after a collective has failed, and return the error to raise."""
        if isinstance(reason, BaseException):
            traceback.clear_frames(reason.__traceback__)  # They would keep the connections open.
        self.broken = True
        self._close()
        return ParallelError(
            f"Rank {self._ranks[self.rank]} lost its connection to another, which has failed, died "
            "or timed out. Look for that rank's error, and make the same calls on every rank. "
            f"({str(reason).partition(chr(10))[0]:.200})"
        )

    def _close(self) -> None:
        links, self._link = [self._link], None
        for release in self._releases:
            release()
        for subgroup in self._subgroups:
            subgroup.broken |= self.broken
            subgroup._close()
        if links[0] is not None:
            # gloo closes its sockets only when the last reference goes, which may block too.
            _with_deadline(lambda: _end(links.pop(), self.broken))

    def _talk(self, collective: Callable[..., Any], *arguments: Any) -> None:
        if not self._depth:
            with self.together():
                return self._talk(collective, *arguments)
        try:
            collective(*arguments, group=self.link)
        except ParallelError:
            raise
        except RuntimeError as error:
            raise self.disconnected(error) from None


def _print_error(error: Exception, rank: int) -> None:
    """Print before aborting: once another rank exits, the launcher may kill this one."""
    if not isinstance(error, ParallelError):
        trace = None if isinstance(error, TreadleError) else error
        name = type(error).__name__
        log.error("treadle: rank %d failed with %s: %s", rank, name, error, exc_info=trace)


def _with_deadline(close: Callable[[], None]) -> None:
    """Close a process group, unless it is gone already. NCCL may wait for a rank that is stuck."""

    def attempt() -> None:
        with suppress(ValueError, AssertionError):
            close()

    thread = threading.Thread(target=attempt, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread at exit.
        attempt()
    else:
        thread.join(ABORT_SECONDS)


def join(timeout: float) -> Group:
    """Return this process's group, first joining the one that `torchrun` describes, if any."""
    if not dist.is_available():
        return Group()
    limit = timedelta(seconds=timeout)
    described = {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    if not dist.is_initialized() and described and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        rendezvous = dist.rendezvous("env://", timeout=limit)  # type: ignore[attr-defined]
        store, rank, size = next(rendezvous)
        part = dist.PrefixStore(_fresh_prefix(store, rank, size), store)  # type: ignore[attr-defined]
        start(part, rank, size, limit)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return Group()
    if dist.get_rank():
        log.setLevel(logging.ERROR)
    groups = _GROUPS.setdefault(dist.group.WORLD, {})
    if limit not in groups:
        groups[limit] = DistributedGroup(limit)
    return groups[limit]


def start(store: Any, rank: int, size: int, timeout: timedelta | None = None) -> None:
    """Initialise the default process group, and select this rank's accelerator."""
    if _accelerator() is not None:
        local = int(os.environ.get("LOCAL_RANK", rank))
        torch.accelerator.set_device_index(local % torch.accelerator.device_count())
    dist.init_process_group(_backend(), store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_with_deadline, lambda: _end(None, _any_broken()))


def _end(group: Any, failed: bool) -> None:
    """Destroy a process group, or all for `None`. That is a collective, so an error aborts it."""
    if failed or (hasattr(sys, "last_value") and not hasattr(sys, "ps1")):
        abort_process_group(group)
    else:
        dist.destroy_process_group(group)


def _any_broken() -> bool:
    return any(group.broken for each in _GROUPS.values() for group in each.values())


def _accelerator() -> torch.device | None:
    device = torch.accelerator.current_accelerator(check_available=True)
    return None if device is None or device.type == "mps" else device


def _backend() -> str:
    """Name gloo, with the accelerator's own backend if torch has it. Windows has no NCCL."""
    if (device := _accelerator()) is None:
        return "gloo"
    own = dist.get_default_backend_for_device(device)
    return f"cpu:gloo,{device.type}:{own}" if dist.is_backend_available(own) else "gloo"


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """Return an unused key prefix: after a restart, the store holds the dead workers' ports.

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
            raise ParallelError(f"Only {joined} of {size} ranks joined. Start all of them.")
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
