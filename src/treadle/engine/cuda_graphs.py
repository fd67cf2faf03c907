"""Replay a compiled graph's kernels with one launch.

A replay runs the same kernels on the same draws as a plain call, so when to record is free to
depend on the state of the device.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from treadle import internals
from treadle.nested import leaves

# A recording keeps a step's memory to itself, and eager updates and evaluation need as much again.
MOST_MEMORY_SHARE = 0.4


def is_recordable(graph: fx.Graph, inputs: Sequence[Any]) -> bool:
    """Tell whether a graph from Dynamo has fixed sizes, and takes no value from the host."""
    values = leaves([node.meta.get("example_value") for node in graph.nodes])
    return all(isinstance(each, Tensor) for each in inputs) and all(
        each.is_cuda and each.layout == torch.strided and isinstance(each.numel(), int)
        for each in values
    )


class Recording:
    """Stands in for a compiled graph, and replays it as a CUDA graph once that is seen to be safe.

    The inputs at the places in `moving` are new at each call, and are copied to where the recording
    reads them. It serves a call whose other inputs are where they were.
    """

    def __init__(self, compiled: Callable[..., Any], moving: list[int]) -> None:
        self._compiled = compiled
        self._moving = moving
        self._graph: torch.cuda.CUDAGraph | None = None
        self._recorded: list[int] | None = None
        self._latest: list[int] | None = None
        self._refused = False

    def __call__(self, *inputs: Tensor) -> Any:
        addresses = [tensor.data_ptr() for tensor in inputs]
        for place in self._moving:
            addresses[place] = 0
        settled, self._latest = addresses == self._latest, addresses
        if self._graph is None or addresses != self._recorded:
            if not settled or self._refused:
                return self._compiled(*inputs)
            with torch.cuda.device(inputs[0].device):
                return self._run_and_record(inputs)
        if self._moving:
            internals.copy_each(self._copies, [inputs[place] for place in self._moving])
        self._graph.replay()
        torch.autograd.graph.increment_version([inputs[place] for place in self._changed])
        return [each.clone() if isinstance(each, Tensor) else each for each in self._outputs]

    def _run_and_record(self, inputs: Sequence[Tensor]) -> Any:
        self._graph, self._outputs = None, []
        versions = list(map(internals.version, inputs))
        with _noting_waits() as waits:
            outputs = self._compiled(*inputs)
        self._changed = [at for at, t in enumerate(inputs) if internals.version(t) != versions[at]]
        copies = {place: inputs[place].clone() for place in self._moving}
        self._refused = (
            bool(waits)
            or any(tensor.requires_grad for tensor in leaves([outputs, copies]))
            or any(copies[at].stride() != inputs[at].stride() for at in copies)
            or any(at in copies for at in self._changed)
            or _memory_is_short()
        )
        if not self._refused:
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            # Other threads, such as a loader's, may go on using the device.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = self._compiled(*[copies.get(at, t) for at, t in enumerate(inputs)])
            self._graph, self._recorded, self._copies = graph, self._latest, list(copies.values())
        return outputs


def _memory_is_short() -> bool:
    held = torch.cuda.memory_reserved()
    return held > MOST_MEMORY_SHARE * (held + torch.cuda.mem_get_info()[0])


@contextmanager
def _noting_waits() -> Iterator[list[warnings.WarningMessage]]:
    """List the times that the host waits for the device, which no recording can do."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode(before)
