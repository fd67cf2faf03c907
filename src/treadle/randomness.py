"""Seed, save and restore the global RNG state of torch, NumPy and Python.

Training, each data source and evaluation draw from a `RandomStream` of their own. So validating or
loading more often does not change the weights, and the caller's RNG state stays as it was.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from treadle.internals.rng_state import (
    numpy_bits,
    numpy_state,
    python_state,
    seed_numpy,
    set_numpy_state,
    set_python_state,
)

CPU = torch.device("cpu")


def derive_seed(seed: int, *purpose: object) -> int:
    """Return a 63-bit seed for one purpose, unrelated to the seed for any other.

    >>> derive_seed(0, "shuffle", 1) == derive_seed(0, "shuffle", 2)
    False
    """
    digest = hashlib.blake2b("/".join(map(str, (seed, *purpose))).encode(), digest_size=8)
    return int.from_bytes(digest.digest()) >> 1


class RandomState:
    """The global RNG state of torch, NumPy and Python at one moment."""

    def __init__(self, device: torch.device = CPU) -> None:
        self._torch = {each: torch_state(each) for each in _with_cpu(device)}
        self._numpy, self._python = numpy_state(), python_state()

    def changed(self, torch_too: bool = True) -> bool:
        """Return whether anything has been drawn since."""
        if torch_too and any(not torch_state(d).equal(old) for d, old in self._torch.items()):
            return True
        return python_state() != self._python or not equal(numpy_state()[1], self._numpy[1])

    def restore(self) -> None:
        """Go back to that moment."""
        _set_state(self._torch, self._numpy, self._python)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global RNG state for one block. It is cheaper than a new `RandomStream`.

    >>> with seeded(1):
    ...     first = torch.rand(1), np.random.rand(), random.random()
    >>> with seeded(1):
    ...     first == (torch.rand(1), np.random.rand(), random.random())
    True
    """
    before = RandomState(device)
    try:
        _seed_generators(seed, _with_cpu(device))
        yield
    finally:
        before.restore()


class MT19937(np.random.MT19937):
    """Marks a NumPy bit generator as a stream's. NumPy needs it to keep this name."""


class RandomStream:
    """A private copy of the global RNG state of torch, NumPy and Python.

    Inside `with stream:` every global draw comes from the stream, which goes on where it left
    off. Outside, the RNG state is as the caller left it.

    >>> with RandomStream(1):
    ...     first = torch.rand(1), np.random.rand(), random.random()
    >>> with RandomStream(1):
    ...     first == (torch.rand(1), np.random.rand(), random.random())
    True
    """

    def __init__(self, seed: int, device: torch.device = CPU) -> None:
        self._devices = _with_cpu(device)
        # Whichever states are not in use: the stream's outside `with`, the caller's inside.
        self._torch = [torch.Generator(d).manual_seed(seed).get_state() for d in self._devices]
        self._numpy: tuple[Any, Any] = MT19937(seed), None
        self._python = python_state(random.Random(seed))
        self._inside = False

    def __enter__(self) -> None:
        self.swap()

    def __exit__(self, *error: object) -> None:
        self.swap()

    def swap(self) -> None:
        """Enter the stream from outside, or leave it from inside."""
        for at, device in enumerate(self._devices):
            waiting, self._torch[at] = self._torch[at], torch_state(device)
            set_torch_state(device, waiting)

        # Exchanging generators is faster than copying states, but drops the second of a pair of
        # normal draws. Streams can do without theirs; the caller gets theirs back.
        bits = np.random.mtrand.get_bit_generator()
        numpy, self._numpy = self._numpy, (bits, None) if type(bits) is MT19937 else numpy_state()
        set_numpy_state(*numpy)

        python, self._python = self._python, python_state()
        set_python_state(python)
        self._inside = not self._inside

    def mark(self) -> Any:
        """Inside the stream, return its RNG state in about a microsecond, for `rewind`.

        It lacks the second of a pair of NumPy's normal draws, which takes longer to read.
        """
        states = {CPU: torch.default_generator.get_state()}
        for device in self._devices[1:]:
            states[device] = torch_state(device)
        return states, numpy_bits(), python_state()

    def rewind(self, mark: Any) -> bool:
        """Inside the stream, go back to a `mark`. Return whether torch has drawn since."""
        drew = any(not torch_state(device).equal(old) for device, old in mark[0].items())
        _set_state(*mark)
        return drew

    def reseed(self, seed: int) -> None:
        """Start afresh from `seed`. Call it inside the stream; it is cheaper than a new one."""
        _seed_generators(seed, self._devices)

    def state_dict(self) -> dict[str, Any]:
        """Return the stream's RNG state, from inside or outside."""
        if not self._inside:
            with self:
                return self.state_dict()
        return {
            "torch": {device.type: torch_state(device) for device in self._devices},
            "numpy": np.random.get_state(),
            "python": random.getstate(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the stream's RNG state, from inside or outside."""
        if not self._inside:
            with self:
                return self.load_state_dict(state)
        for device in self._devices:
            if device.type in state["torch"]:  # It may come from another kind of device.
                set_torch_state(device, state["torch"][device.type])
        np.random.set_state(state["numpy"])
        random.setstate(state["python"])
        return None


def has_moved(before: Any, after: Any) -> bool:
    """Return whether anything was drawn between two of a stream's marks."""
    torch_drew = any(not state.equal(after[0][device]) for device, state in before[0].items())
    return torch_drew or not isinstance(after[1][1], bytes) or before[1:] != after[1:]


def _with_cpu(device: torch.device) -> list[torch.device]:
    return [CPU] if device.type == "cpu" else [CPU, device]


def _set_state(states: dict[torch.device, torch.Tensor], numpy: Any, python: Any) -> None:
    for device, state in states.items():
        set_torch_state(device, state)
    set_numpy_state(*numpy)
    set_python_state(python)


def _seed_generators(seed: int, devices: list[torch.device]) -> None:
    torch.default_generator.manual_seed(seed)
    for device in devices[1:]:
        set_torch_state(device, torch.Generator(device).manual_seed(seed).get_state())
    seed_numpy(*divmod(seed, 2**32))
    random.seed(seed)


def torch_state(device: torch.device) -> torch.Tensor:
    """Return the state of a device's global generator."""
    if device.type == "cpu":
        return torch.default_generator.get_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_torch_state(device: torch.device, state: torch.Tensor) -> None:
    """Set the state of a device's global generator."""
    if device.type == "cpu":
        torch.default_generator.set_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def equal(first: Any, second: Any) -> bool:
    """Return whether two tensors, arrays or RNG states are equal. NaN equals NaN."""
    if isinstance(first, torch.Tensor):
        return bool(((first == second) | ((first != first) & (second != second))).all())
    if isinstance(first, np.ndarray):
        return first.tobytes() == second.tobytes()
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(equal(first[k], second[k]) for k in first)
    if isinstance(first, tuple) and first and isinstance(first[0], str):  # NumPy's legacy state.
        return all(map(equal, first, second))
    return bool(first == second)
