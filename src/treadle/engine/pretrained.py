"""Tell a model's loaded or trained tensors from those that are as they were made.

treadle notes what it loads itself. A plain `load_state_dict`, or training elsewhere, leaves
a trace too: it writes to every parameter of a module once more than making the module does. So may
a user's own initialisation, but that leaves the biases and the norms alone, or makes them constant.
How often a class of the user's own writes as it is made is not known, so it is no evidence alone.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from treadle.engine.weights import same_samples, samples_of
from treadle.internals import version
from treadle.parallel.shards import is_sharded
from treadle.runs.provenance import was_loaded

# Samples of modules as they were made. Fused optimizers leave no other trace, while `find_lr` and
# `reset` write these very values back.
_NEW: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()


def note_new(model: nn.Module) -> None:
    """Remember the modules that are as they were made, before they first train."""
    for module in model.modules():
        if module not in _NEW and not _was_rewritten(module):
            _NEW[module] = samples_of(module, recurse=False)


def pretrained(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Give the loaded or trained tensors by key, each as its module and its name there."""
    written = {module: _is_written(module) for module in model.modules()}
    trained: set[nn.Module] = set()
    telling = False
    for module in model.modules():
        inner, held = list(module.modules()), list(module.parameters())
        if all(written[each] for each in inner) and any(map(_is_vector, held)):
            trained.update(inner)
            telling |= len(held) > 1 and any(map(_is_known, inner))
    return {
        key: (module, name)
        for key, (module, name) in slots_of(model).items()
        if (telling and module in trained) or was_loaded(module, name)
    }


def slots_of(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Give each parameter and buffer that has values by key, as its module and its name there."""
    return {
        f"{path}.{name}".removeprefix("."): (module, name)
        for path, module in model.named_modules()
        for name, tensor in (*module.named_parameters("", False), *module.named_buffers("", False))
        if not nn.parameter.is_lazy(tensor)
    }


def _is_written(module: nn.Module) -> bool:
    """Tell whether all of a module's own parameters have been given values since it was made."""
    own = list(module.parameters(recurse=False))
    if any(nn.parameter.is_lazy(p) or is_sharded(p) or p.layout != torch.strided for p in own):
        return False
    if before := _NEW.get(module):
        written = not same_samples(before, samples_of(module, recurse=False))
    else:
        written = _was_rewritten(module)
    return written and not any(map(_is_blank, own))


def _was_rewritten(module: nn.Module) -> bool:
    writes = int(hasattr(module, "reset_parameters") or hasattr(module, "_reset_parameters"))
    own = module.parameters(recurse=False)
    return all(not nn.parameter.is_lazy(p) and version(p) > writes for p in own)


def _is_known(module: nn.Module) -> bool:
    """Tell whether it is known what a module with parameters looks like when it is new."""
    return bool(_NEW.get(module)) or (
        type(module).__module__.startswith("torch.") and hasattr(module, "reset_parameters")
    )


def _is_blank(parameter: Tensor) -> bool:
    values = parameter.detach().flatten()
    return values.item() in (0, 1) if len(values) == 1 else bool((values == values[:1]).all())


def _is_vector(parameter: Tensor) -> bool:
    return parameter.numel() == max(parameter.shape, default=1)
