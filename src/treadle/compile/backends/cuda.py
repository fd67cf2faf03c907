"""The CUDA backend, which replays a compiled graph's kernels with one launch: a CUDA graph.

treadle captures it, not Inductor, so that it can decline when memory is short or an operator would
synchronise. A replay runs the same kernels on the same draws as a plain call, so when to capture is
free to depend on the state of the device.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, fx

from treadle import internals
from treadle.compile.backends.inductor import Compiled, InductorBackend
from treadle.nested import leaves

# A capture keeps a step's memory to itself, and eager updates and evaluation need as much again.
MOST_MEMORY_SHARE = 0.4
# Operations that may use the host where torch cannot see it: a user's own, and other libraries'.
_MAY_SYNC = re.compile(
    r"^(?!aten::|prims::|inductor::)|linalg|cholesky|solve|geqrf|mqr|lu_|fft|ctc|::mode|unique|median|rnn"
)


class CUDABackend(InductorBackend):
    """Compiles to Triton, and captures a CUDA graph where it can."""

    def capturer(self, graph: fx.Graph, examples: list[Any]) -> Callable[..., Compiled] | None:
        return CUDAGraphReplay if examples and is_capturable(graph, examples) else None


BACKEND = CUDABackend()


def is_capturable(graph: fx.Graph, inputs: Sequence[Any]) -> bool:
    """Return whether a graph from Dynamo has fixed sizes, and all its values on one GPU."""
    values = leaves([node.meta.get("example_value") for node in graph.nodes])
    return all(isinstance(each, Tensor) for each in inputs) and all(
        each.device == inputs[0].device
        and each.is_cuda
        and each.layout == torch.strided
        and isinstance(each.numel(), int)
        for each in values
    )


class CUDAGraphReplay:
    """Wraps a compiled graph, and replays it as a CUDA graph once that is seen to be safe.

    The inputs at the positions in `moving` are new at each call, and are copied to static buffers.
    A call is replayed if its other inputs are where they were at the capture. It captures only when
    `may_capture` allows, so that a replay is verified before its results are used.
    """

    def __init__(
        self, compiled: Callable[..., Any], moving: list[int], may_capture: Callable[[], bool]
    ) -> None:
        self._compiled, self._moving, self._may_capture = compiled, moving, may_capture
        self._captured: list[int] | None = None
        self._latest: list[int] | None = None
        self._results: list[Callable[[Sequence[Tensor]], Any]] = []
        self._refused = False

    def __call__(self, *inputs: Tensor) -> Any:
        addresses = [tensor.data_ptr() for tensor in inputs]
        for place in self._moving:
            addresses[place] = 0
        settled, self._latest = addresses == self._latest, addresses
        if settled and addresses != self._captured and not self._refused and self._may_capture():
            with torch.cuda.device(inputs[0].device), suppress(RuntimeError):
                self._refused = True  # Unless it is captured. Nothing runs in either case.
                self._capture(inputs)
        if self._refused or addresses != self._captured:
            return self._compiled(*inputs)
        if self._moving:
            internals.copy_each(self._copies, [inputs[place] for place in self._moving])
        self._graph.replay()
        torch.autograd.graph.increment_version([inputs[place] for place in self._changed])
        return [result(inputs) for result in self._results]

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        self._graph, self._results = torch.cuda.CUDAGraph(), []  # This frees the one before.
        copies = {place: inputs[place].clone() for place in self._moving}
        if _memory_is_short() or any(copies[at].stride() != inputs[at].stride() for at in copies):
            return
        fixed = [copies.get(place, tensor) for place, tensor in enumerate(inputs)]
        versions = list(map(internals.version, fixed))
        # Other threads, such as a loader's, may go on using the device.
        mode: Any = {"stream": torch.cuda.Stream(), "capture_error_mode": "thread_local"}
        with torch.cuda.graph(self._graph, **mode), _without_syncs():
            outputs = self._compiled(*fixed)
        changed = [at for at, each in enumerate(fixed) if internals.version(each) != versions[at]]
        differentiable = any(tensor.requires_grad for tensor in leaves([outputs, copies]))
        if not differentiable and copies.keys().isdisjoint(changed):
            self._results = [_result(output, fixed) for output in outputs]
            self._copies, self._changed = list(copies.values()), changed
            self._captured, self._refused = self._latest, False


def _result(output: Any, fixed: list[Tensor]) -> Callable[[Sequence[Tensor]], Any]:
    """Return a function from a call's inputs to this output, which the next replay overwrites."""
    for place, tensor in enumerate(fixed):
        if output is tensor:  # As after `self.count += 1`.
            return itemgetter(place)
    return lambda _: output.clone() if isinstance(output, Tensor) else output


def _memory_is_short() -> bool:
    held = torch.cuda.memory_reserved()
    return held > MOST_MEMORY_SHARE * (held + torch.cuda.mem_get_info()[0])


@contextmanager
def _without_syncs() -> Iterator[None]:
    """Raise before the host would wait for the device, which would wreck a capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # The mode is announced as a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        with internals.checking_operations(_refuse_hidden_syncs):
            yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _refuse_hidden_syncs(name: str) -> None:
    if _MAY_SYNC.search(name):
        raise RuntimeError(f"{name} cannot be captured")
