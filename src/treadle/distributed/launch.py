"""`td.launch`: start local ranks from Python."""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from treadle.distributed import process_group
from treadle.errors import ParallelError, SettingError

T = TypeVar("T")
# After one worker's failure: how long the others have to end by themselves, then after SIGTERM.
GRACE_SECONDS = 5.0


def launch(function: Callable[..., T], processes: int, *arguments: Any) -> list[T]:
    """Call `function(*arguments)` on each rank of a new local process group.

    It is `torchrun` for a notebook or a test. The ranks divide this process's threads among them.
    Ctrl-C and SIGTERM reach every rank, so a fit saves its checkpoint before it exits.

    Args:
        function: One that a new process can import: at the top level of a module, or of a script
            that calls `launch` under `if __name__ == "__main__":`.
        processes: The world size.
        *arguments: Passed to `function` on every rank, as a pickle.

    Returns:
        What `function` returned on each rank, in the order of the ranks.

    Raises:
        Exception: The error of the rank that failed first, once all ranks have ended.

    Windows has no SIGTERM that a process can handle, so only Ctrl-C saves there.

    >>> import torch.distributed as dist
    >>> launch(dist.get_rank, 2)  # doctest: +SKIP
    [0, 1]
    """
    if type(processes) is not int or processes < 1:
        raise SettingError(f"processes={processes!r} must be a whole number, 1 or more.")
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise SettingError("This process is a worker already. Call the function without launch.")
    try:
        job = pickle.dumps((function, arguments))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SettingError(
            f"launch cannot send {function!r:.80} and its arguments to new processes ({error}). "
            "Define it at the top level of a module, and build the model and the data inside it."
        ) from error

    context = multiprocessing.get_context("spawn")
    threads = max(torch.get_num_threads() // processes, 1)
    workers: dict[Any, Any] = {}
    with tempfile.TemporaryDirectory() as folder, _forwarding_signals(workers):
        Path(folder, "job").write_bytes(job)
        try:
            for rank in range(processes):
                reader, writer = context.Pipe(duplex=False)
                worker = context.Process(
                    target=_work, args=(folder, rank, processes, threads, writer)
                )
                worker.start()
                writer.close()
                workers[reader] = worker
            return _collect(workers)
        finally:
            for ending in ("is_alive", "terminate", "kill"):  # The first only waits.
                deadline = time.monotonic() + GRACE_SECONDS
                for worker in workers.values():
                    getattr(worker, ending)()
                for worker in workers.values():
                    worker.join(max(deadline - time.monotonic(), 0))


def _collect(workers: dict[Any, Any]) -> list[Any]:
    """Return the results by rank, or raise the error that caused the others."""
    ranks = {reader: rank for rank, reader in enumerate(workers)}
    results: dict[int, Any] = {}
    errors: list[BaseException] = []
    causes: list[BaseException] = []
    while ranks and (ready := wait(list(ranks), GRACE_SECONDS if errors else None)):
        for reader in ready:
            rank = ranks.pop(reader)
            try:
                results[rank], error = pickle.loads(reader.recv_bytes())  # type: ignore[union-attr]
            except EOFError:
                workers[reader].join(GRACE_SECONDS)
                error = ParallelError(
                    f"Rank {rank} died with exit code {workers[reader].exitcode}."
                )
                causes.append(error)
            if error is not None:
                errors.append(error)
                causes += [] if isinstance(error, ParallelError) else [error]
        if causes:
            break
    if errors:
        raise (causes + errors)[0]
    return [results[rank] for rank in range(len(workers))]


@contextmanager
def _forwarding_signals(workers: dict[Any, Any]) -> Iterator[None]:
    def forward(number: int, frame: object) -> None:
        # A Windows console sends Ctrl-C to the workers itself, and `os.kill` there would end them.
        if number == signal.SIGINT and sys.platform == "win32":
            return
        for worker in workers.values():
            if worker.is_alive():
                os.kill(worker.pid, number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    before = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _work(folder: str, rank: int, size: int, threads: int, writer: Connection) -> None:
    if sys.platform != "win32":
        os.setpgrp()  # A terminal's Ctrl-C would otherwise come twice, which means "at once".
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    for loopback in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    torch.set_num_threads(threads)
    try:
        function, arguments = pickle.loads(Path(folder, "job").read_bytes())
        store = dist.FileStore(str(Path(folder, "store")), size)  # type: ignore[attr-defined]
        process_group.start(store, rank, size)
        message = pickle.dumps((function(*arguments), None))
    except BaseException as error:
        message = _report(error, rank)
    sys.stdout.flush()
    writer.send_bytes(message)


def _report(error: BaseException, rank: int) -> bytes:
    trace = "".join(traceback.format_exception(error))
    error.add_note(f"On rank {rank}:\n{trace}")
    try:
        message = pickle.dumps((None, error))
        pickle.loads(message)
    except Exception:  # Its class or its arguments cannot be pickled.
        return pickle.dumps((None, RuntimeError(f"Rank {rank} failed:\n{trace}")))
    return message


def _die_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
