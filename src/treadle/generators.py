"""Random generators that a user's object holds, whether torch's, NumPy's or Python's."""

import random
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def generators_of(holder: Any) -> dict[str, Generator]:
    """Give the random generators among an object's attributes."""
    found = getattr(holder, "__dict__", {}).items()
    return {name: value for name, value in found if can_be_moved(value)}


def can_be_moved(value: Any) -> bool:
    """Tell whether `value` is a generator that has a state."""
    return isinstance(value, Generator) and not isinstance(value, random.SystemRandom)


def is_private(value: Any) -> bool:
    """Tell whether `value` is a generator that has a state, and is not a library's global one."""
    draws: list[Any] = [random.random, np.random.random_sample]
    return can_be_moved(value) and all(
        value is not each for each in (torch.default_generator, *(draw.__self__ for draw in draws))
    )


def position(generator: Generator) -> Any:
    """Give the state of a generator of torch, NumPy or Python."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def move_to(generator: Generator, state: Any) -> None:
    """Give a generator a state from `position`."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def restart(generator: Generator) -> None:
    """Put a generator where one of its kind begins with the seed 0."""
    if isinstance(generator, np.random.Generator):
        move_to(generator, type(generator.bit_generator)(0).state)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(0)
    else:
        generator.seed(0)
