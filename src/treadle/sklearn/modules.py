"""`MLP`, and how an estimator builds or copies its module."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.copies import deep_copy
from treadle.errors import SettingError
from treadle.optim import checks

# A feature's gain learns this many times faster than a weight.
GAIN_SPEED = 5


class MLP(nn.Module):
    """A multilayer perceptron with ReLU activations: the default for sparse data and images.

    Each feature is first multiplied by a learned gain, which soon suppresses irrelevant ones.

    Args:
        n_features: The values in one sample, which is flattened.
        n_outputs: The size of the output layer.
        width: The units in each hidden layer.
        depth: The number of hidden layers.
        dropout: The dropout probability after each hidden layer.

    >>> MLP(n_features=6, n_outputs=2)(torch.ones(5, 2, 3)).shape
    torch.Size([5, 2])
    """

    def __init__(
        self,
        n_features: int,
        n_outputs: int,
        width: int = 128,
        depth: int = 3,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        width = checks.count("width", width, low=1)
        dropout = checks.number("dropout", dropout, high=1)
        self.gain = nn.Parameter(torch.zeros(n_features))
        self.layers = nn.Sequential()
        for _ in range(checks.count("depth", depth)):
            self.layers.extend([nn.Linear(n_features, width), nn.ReLU()])
            if dropout:
                self.layers.append(nn.Dropout(dropout))
            n_features = width
        self.layers.append(nn.Linear(n_features, n_outputs))

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features.flatten(1) * (1 + GAIN_SPEED * self.gain))


def build_module(module: Any, options: Mapping[str, Any], sizes: Mapping[str, int]) -> nn.Module:
    """Copy an instance, or call a class or a factory with `options` and the `sizes` it names."""
    if isinstance(module, nn.Module):
        if options:
            raise SettingError(
                f"module__{next(iter(options))} cannot change a module that is already built. "
                f"Pass its class, module={type(module).__name__}, or a function that makes it."
            )
        return _copied(module)
    make = MLP if module is None else module
    if not callable(make):
        raise SettingError(f"module={module!r} must be an nn.Module, its class, or a function.")
    signature = inspect.signature(make)
    fixed = getattr(make, "keywords", {})  # A partial has fixed these.
    wanted = {name: sizes[name] for name in sizes if name in signature.parameters.keys() - fixed}
    arguments = {**wanted, **options}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise SettingError(
            f"The module cannot be built: {error}. Its arguments are {list(signature.parameters)}; "
            "pass them as module__<name>."
        ) from error
    built = make(**arguments)
    if not isinstance(built, nn.Module):
        raise SettingError(f"module returned a {type(built).__name__}. Return an nn.Module.")
    # A factory may return layers that it shares with others, such as a pretrained backbone.
    return built if module is None else _copied(built)


def _copied(module: nn.Module) -> nn.Module:
    try:
        return deep_copy(module)
    except (TypeError, RuntimeError) as error:
        raise SettingError(
            f"An estimator trains a copy of its module, but {type(module).__name__} cannot be "
            f"copied: {error}. Give its class a __getstate__ that leaves that attribute out."
        ) from error


def takes_indices(module: nn.Module) -> bool:
    """Return whether some features may be indices into an embedding."""
    return any(isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) for layer in module.modules())


def last_layer(module: nn.Module) -> nn.Module:
    """Return the output layer, looking only inside `nn.Sequential`s."""
    return last_layer(module[-1]) if isinstance(module, nn.Sequential) and len(module) else module
