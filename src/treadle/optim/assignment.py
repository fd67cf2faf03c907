"""Decide which parameters an optimizer takes, and check that several can share a model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from treadle.errors import SettingError
from treadle.optim.groups import held_by, norms_and_biases, sparse_weights


def suited_to(kind: type, model: nn.Module) -> set[Tensor] | None:
    """Return the parameters that a special-purpose optimizer is for, or None for any other."""
    if issubclass(kind, torch.optim.SparseAdam):
        return sparse_weights(model)
    if not issubclass(kind, torch.optim.Muon):
        return None
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise SettingError(
            "Muon takes matrices only, and lazy layers have no shapes yet. Call the model on one "
            "batch first."
        )
    matrices: set[Tensor] = {p for p in model.parameters() if p.ndim == 2 and p.is_floating_point()}
    return matrices.difference(embeddings(model), norms_and_biases(model))


def embeddings(model: nn.Module) -> set[Tensor]:
    """Return the embedding tables, and any output layer that the model declares."""
    layers = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    declared = getattr(model, "get_output_embeddings", lambda: None)()  # As Hugging Face's do.
    return {p for layer in (*layers, declared) if layer is not None for p in layer.parameters()}


def check_members(members: Sequence[torch.optim.Optimizer], model: nn.Module) -> None:
    """Raise if the optimizers share a parameter, or if one could not be saved with the others."""
    owners: dict[Tensor, int] = {}
    for index, member in enumerate(members):
        kind, plain = type(member), torch.optim.Optimizer
        if (kind.state_dict, kind.load_state_dict) != (plain.state_dict, plain.load_state_dict):
            raise SettingError(
                f"{kind.__name__} saves its state in a way of its own, which a list of optimizers "
                "would lose. Use it alone, with parameter groups."
            )
        for parameter in held_by(member):
            if owners.setdefault(parameter, index) != index:
                names = (name for name, p in model.named_parameters() if p is parameter)
                raise SettingError(
                    f"optimizer[{owners[parameter]}] and optimizer[{index}] both hold "
                    f"{next(names, 'a parameter of the loss')}, which would be updated twice. "
                    "Leave it to one of them."
                )
