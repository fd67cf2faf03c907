"""Get and set the state of a random generator, whether torch's, NumPy's or Python's."""

import random
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def generators_of(holder: Any) -> dict[str, Generator]:
    """Return the random generators among an object's attributes."""
    found = getattr(holder, "__dict__", {}).items()
    return {name: value for name, value in found if is_generator(value)}


def is_generator(value: Any) -> bool:
    """Return whether `value` is a generator that has a state."""
    return isinstance(value, Generator) and not isinstance(value, random.SystemRandom)


def is_private(value: Any) -> bool:
    """Return whether `value` is a generator that has a state, and is not a library's global one."""
    draws: list[Any] = [random.random, np.random.random_sample]
    return is_generator(value) and all(
        value is not each for each in (torch.default_generator, *(draw.__self__ for draw in draws))
    )


def get_state(generator: Generator) -> Any:
    """Return the state of a generator of torch, NumPy or Python."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Generator, state: Any) -> None:
    """Set a generator's state to one that `get_state` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def reseed(generator: Generator) -> None:
    """Seed a generator with 0."""
    if isinstance(generator, np.random.Generator):
        set_state(generator, type(generator.bit_generator)(0).state)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(0)
    else:
        generator.seed(0)
