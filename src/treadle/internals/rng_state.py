"""Save and restore the global RNG state of Python and NumPy as plain memory.

Their own `getstate` and `get_state` make an object of each of 624 words. That takes 7 and 25 µs,
which a small model would pay for every batch. These states are valid in one process only.
"""

import ctypes
import random
import struct
from functools import lru_cache
from typing import Any

import numpy as np

# An MT19937 is 624 words and a place among them.
_Memory: Any = ctypes.c_char * (625 * 4)
_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]


def _memory_of(generator: random.Random) -> Any:
    return _Memory.from_address(id(generator) + object.__basicsize__)


def _python_is_as_known() -> bool:
    probe = random.Random(0)
    *words, place = probe.getstate()[1]
    fits = random.Random.__basicsize__ >= object.__basicsize__ + ctypes.sizeof(_Memory)
    return fits and _memory_of(probe).raw == struct.pack("i624I", place, *words)


_AS_KNOWN = _python_is_as_known()
_PYTHON_MEMORY = _memory_of(_PYTHON)


def python_state(generator: Any = _PYTHON) -> Any:
    """Return the state of a `random.Random`, for `set_python_state`."""
    if not _AS_KNOWN:
        return generator.getstate()
    memory = _PYTHON_MEMORY if generator is _PYTHON else _memory_of(generator)
    return memory.raw, generator.gauss_next


def set_python_state(state: Any) -> None:
    """Set the state of Python's global generator."""
    if _AS_KNOWN:
        _PYTHON_MEMORY.raw, _PYTHON.gauss_next = state
    else:
        _PYTHON.setstate(state)


@lru_cache(8)  # It keeps the generator alive, and so its memory.
def _numpy_memory(bits: Any) -> Any:
    return _Memory.from_address(bits.ctypes.state_address)


def numpy_bits() -> tuple[Any, Any]:
    """Return NumPy's global bit generator and its state, perhaps less a cached normal draw."""
    bits = np.random.mtrand.get_bit_generator()
    if isinstance(bits, np.random.MT19937):
        return bits, _numpy_memory(bits).raw
    return bits, np.random.get_state(legacy=False)


def numpy_state() -> tuple[Any, Any]:
    """Return NumPy's global bit generator, and the whole state of NumPy's global draws."""
    bits, state = numpy_bits()
    if not isinstance(state, bytes):
        return bits, state
    # Normal draws come in pairs, and only a draw tells whether the second of one is waiting.
    normal = np.random.standard_normal()
    if _numpy_memory(bits).raw == state:
        state = np.random.get_state(legacy=False)
        state |= {"has_gauss": 1, "gauss": normal}
        state["state"]["key"] = state["state"]["key"].tolist()  # It is read back ten times faster.
    set_numpy_state(bits, state)
    return bits, state


def set_numpy_state(bits: Any, state: Any) -> None:
    """Restore what `numpy_state` returned. Without a `state`, `bits` continues as it is."""
    np.random.mtrand.set_bit_generator(bits)
    if isinstance(state, bytes):
        _numpy_memory(bits).raw = state
    elif state is not None:
        np.random.set_state(state)


def seed_numpy(first: int, second: int) -> None:
    """Do what `np.random.seed((first, second))` does, sooner. A Dataset needs it each batch.

    Python seeds an MT19937 from the same words by the same algorithm, but drops a last one of zero.
    """
    bits = np.random.mtrand.get_bit_generator()
    if _AS_KNOWN and isinstance(bits, np.random.MT19937) and second and 0 <= first < 2**32:
        state, _ = python_state(random.Random(first + (second << 32)))
        set_numpy_state(bits, state[4:] + state[:4])  # NumPy keeps its place after the words.
    else:
        np.random.seed((first, second))
