"""Select parameters for parameter groups: by name pattern, by layer and by kind."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.errors import SettingError

Layers = Sequence[str | Sequence[str]]

_STACKS = (nn.Sequential, nn.ModuleList)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a glob pattern matches this name, or that of a parent module.

    >>> matches("head.weight", ["head"]), matches("multihead_attention.weight", ["head"])
    (True, False)
    """
    return any(fnmatchcase(name, each) or fnmatchcase(name, f"{each}.*") for each in patterns)


def held_by(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of all the optimizer's groups, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers that make the updates: those that it combines, or else itself."""
    members = getattr(optimizer, "members", {}).values()
    return [each for member in members for each in members_of(member)] or [optimizer]


def sparse_weights(model: nn.Module) -> set[Tensor]:
    """Return the parameters whose gradients are sparse."""
    kinds = (nn.Embedding, nn.EmbeddingBag)
    return {m.weight for m in model.modules() if isinstance(m, kinds) and m.sparse}


def select(model: nn.Module, pattern: str) -> list[nn.Parameter]:
    """Return the parameters that a glob pattern `matches`, under any of their names if tied.

    >>> model = nn.ModuleDict({"head": nn.Linear(1, 1), "header": nn.Linear(1, 1)})
    >>> len(select(model, "head")), len(select(model, "head*")), len(select(model, "*.bias"))
    (2, 4, 2)
    """
    if not isinstance(pattern, str):
        raise SettingError(f"A pattern is a name such as 'encoder.*', but got {pattern!r}.")
    found = {
        parameter: None
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if matches(name, [pattern])
    }
    if not found:
        names = [name for name, _ in model.named_parameters()]
        deeper = any(f".{pattern}." in f"{name}." for name in names)
        raise SettingError(
            f"The pattern {pattern!r} matches no parameter. "
            + (f"For that name at any depth, write '*.{pattern}'. " if deeper else "")
            + "The model's parameters begin with: "
            + ", ".join(dict.fromkeys(name.partition(".")[0] for name in names))
            + "."
        )
    return list(found)


def select_any(model: nn.Module, patterns: str | Sequence[str]) -> set[Tensor]:
    """Return the parameters that any of the patterns matches."""
    listed: Any = patterns if isinstance(patterns, list | tuple) else [patterns]
    return {parameter for pattern in listed for parameter in select(model, pattern)}


def layer_scales(
    model: nn.Module, decay: float, layers: Layers | None = None
) -> dict[Tensor, float]:
    """Return each parameter's `lr_scale` under layer-wise learning rate decay.

    >>> model = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1))
    >>> list(layer_scales(model, 0.5).values())
    [0.5, 0.5, 1.0, 1.0]
    """
    found = find_layers(model, layers)
    scales: dict[Tensor, float] = {}
    for depth, layer in enumerate(found):
        for parameter in layer:  # A tied parameter belongs to the first layer that uses it.
            scales.setdefault(parameter, decay ** (len(found) - 1 - depth))
    return scales


def norms_and_biases(model: nn.Module) -> list[nn.Parameter]:
    """Return the biases, the parameters of normalisation layers, and other vectors and scalars."""
    return [
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if "bias" in name.split("_")
        or _is_norm(module)
        or (not nn.parameter.is_lazy(parameter) and parameter.ndim <= 1)
    ]


def find_layers(model: nn.Module, named: Layers | None = None) -> list[list[nn.Parameter]]:
    """Return each layer's parameters, from input to output: as `named`, or in definition order."""
    if isinstance(named, str):
        raise SettingError(f"layers={named!r} must be a list, with a pattern for each layer.")
    if named is not None:
        lists: list[Any] = [each if isinstance(each, (list, tuple)) else [each] for each in named]
        return [[p for pattern in layer for p in select(model, pattern)] for layer in lists]
    layers: list[list[nn.Parameter]] = []
    after_embedding = False
    for module, parameters in _split_into_layers(model):
        embedding = isinstance(module, nn.Embedding)
        # A norm belongs to the layer before it, and consecutive embeddings are one layer.
        if layers and (_is_norm(module) or (embedding and after_embedding)):
            layers[-1] += parameters
        else:
            layers.append(parameters)
        after_embedding = embedding
    return layers


def _split_into_layers(module: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Parameter]]]:
    """Yield the layers of `module`. A block of a `Sequential` or `ModuleList` is one layer."""
    children = [child for child in module.children() if list(child.parameters())]
    kinds = [type(child) for child in children]
    direct = list(module.parameters(recurse=False))  # Such as a class token: they come first.
    for child in children:
        block = isinstance(module, nn.ModuleList) or (
            isinstance(module, nn.Sequential) and kinds.count(type(child)) > 1
        )
        whole = block or not any(isinstance(part, _STACKS) for part in child.modules())
        for part, parameters in (
            [(child, list(child.parameters()))] if whole else _split_into_layers(child)
        ):
            yield part, direct + parameters
            direct = []
    if direct:
        yield module, direct


def _is_norm(module: nn.Module) -> bool:
    # By name, since many libraries define norms of their own. A `NormedLinear` has a matrix.
    if "Norm" not in type(module).__name__ or next(module.children(), None) is not None:
        return False
    made = (p for p in module.parameters() if not nn.parameter.is_lazy(p))
    return isinstance(module, (nn.LayerNorm, nn.RMSNorm)) or all(
        p.numel() in (1, *p.shape) for p in made
    )
