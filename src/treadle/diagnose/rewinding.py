"""Wind random generators back, so that nothing has to note where they stood.

The global generators of torch on a CPU, of NumPy and of Python are all MT19937, whose recurrence
can be run in reverse. Those of accelerators are counters.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle import internals

Words = NDArray[np.uint32]

SIZE, SHIFT, TWIST, TOP_BIT = 624, 397, 0x9908B0DF, 0x80000000
# A generator that has not got there after this many blocks of words was seeded anew.
MOST_BLOCKS = 200_000


def mirrored(now: Any, later: Any) -> Any:
    """Give the state that lies as many draws before `now` as `later` lies after it, or `now`.

    >>> import random
    >>> generator = random.Random(0)
    >>> states = [(generator.getstate(), generator.randbytes(9000))[0] for _ in range(4)]
    >>> mirrored(states[2], states[3]) == states[1]
    True
    """
    if same(now, later):
        return now
    if isinstance(now, Tensor) and now.numel() == internals.COUNTER_STATE_BYTES:
        earlier = now.clone()
        offset, later_offset = (state.view(torch.int64)[1:] for state in (earlier, later))
        offset.copy_((2 * offset - later_offset).clamp(min=0))
        return earlier
    start, end = _read(now), _read(later)
    if start is None or end is None or (blocks := _blocks_between(start[0], end[0])) is None:
        return now
    draws = blocks * SIZE + end[1] - start[1]
    behind, place = divmod(start[1] - draws - 1, SIZE)
    return _written(now, _back(start[0], -behind), place + 1) if draws > 0 else now


def same(one: Any, other: Any) -> bool:
    """Tell whether two states of a generator are at the same place."""
    first, second = _read(one), _read(other)
    if first is not None and second is not None:
        return first[1] == second[1] and np.array_equal(first[0][1:], second[0][1:])
    return one.equal(other) if isinstance(one, Tensor) else repr(one) == repr(other)


def _read(state: Any) -> tuple[Words, int] | None:
    """Give an MT19937's block of words, and how many of them are used up."""
    if isinstance(state, Tensor):
        found = internals.twister_of(state)
    elif isinstance(state, dict):
        found = (state["state"]["key"], state["state"]["pos"]) if "key" in state["state"] else None
    else:
        found = state[1:3] if state[0] == "MT19937" else (state[1][:SIZE], state[1][SIZE])
    if found is None or len(found[0]) != SIZE:
        return None
    return np.array(found[0], np.uint32), int(found[1])


def _written(state: Any, words: Words, used: int) -> Any:
    if isinstance(state, Tensor):
        return internals.with_twister(state, words.tolist(), used)
    if isinstance(state, dict):
        return state | {"state": {"key": words, "pos": used}}
    if state[0] == "MT19937":
        return state[0], words, used, 0, 0.0
    return state[0], (*words.tolist(), used), None


def _blocks_between(start: Words, end: Words) -> int | None:
    if np.array_equal(start, end):
        return 0
    generator = np.random.MT19937(0)

    def next_block(words: Words) -> None:
        generator.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": SIZE}}

    next_block(end)
    mark = generator.random_raw(SIZE)[:4]
    next_block(start)
    for done in range(0, MOST_BLOCKS, 100):
        blocks = generator.random_raw((100, SIZE))
        if len(found := np.flatnonzero((blocks[:, :4] == mark).all(1))):
            return done + int(found[0])
    return None


def _back(words: Words, blocks: int) -> Words:
    """Invert `x[k + 624] = x[k + 397] ^ twist(top bit of x[k], other bits of x[k + 1])`."""
    half = SIZE // 2
    for _ in range(2 * blocks):
        twisted = words[half - 1 :] ^ words[SHIFT - half - 1 : SHIFT]
        odd = twisted >> 31
        joined = ((twisted ^ (odd * np.uint32(TWIST))) << 1) | odd
        earlier = (joined[1:] & np.uint32(TOP_BIT)) | (joined[:-1] & np.uint32(TOP_BIT - 1))
        words = np.concatenate([earlier, words[:half]]).astype(np.uint32)
    return words
