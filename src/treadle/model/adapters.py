"""Tell a model's adapters, from peft or loralib, from the frozen base beneath them."""

import sys
from typing import Any

import torch
from torch import Tensor, nn


def adapted_base(model: nn.Module) -> set[Tensor]:
    """Return the frozen parameters that belong to no adapter; none in a model without adapters."""
    modules = list(model.modules())
    adapters = {name for module in modules for name in getattr(module, "peft_config", None) or ()}
    loralib = sys.modules.get("loralib")
    if loralib and any(isinstance(module, loralib.LoRALayer) for module in modules):
        adapters |= {"lora_A", "lora_B"}
    if not adapters:
        return set()
    # What peft saves may include some of the base's biases, and leaves out an adapter's constants.
    saved = {key for name in peft_adapters(model) for key in file_keys(model, name).values()}
    adapters -= peft_adapters(model).keys()
    named = model.named_parameters(remove_duplicate=False)
    owned = {p for name, p in named if name in saved or adapters.intersection(name.split("."))}
    return {p for p in model.parameters() if not p.requires_grad and p not in owned}


def peft_adapters(model: nn.Module) -> dict[str, Any]:
    """Return the configs of the peft adapters that add weights to the model's layers, by name."""
    configs = getattr(model, "peft_config", None) or {}
    return {name: config for name, config in configs.items() if not config.is_prompt_learning}


def file_keys(model: nn.Module, adapter: str, embeddings: bool = False) -> dict[str, str]:
    """Map the keys that peft writes for an adapter to those of the model's state dict.

    Args:
        embeddings: Whether to include the base's embeddings, which peft saves if they were resized.
    """
    from peft import get_peft_model_state_dict

    # peft renames the values that it is given, so each can be traced by its identity.
    hollow = {
        key: torch.empty(value.shape, device="meta")
        for key, value in model.state_dict().items()
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    }
    own = {id(value): key for key, value in hollow.items()}
    embeddings = embeddings and hasattr(model, "get_input_embeddings")
    saved = get_peft_model_state_dict(model, hollow, adapter, save_embedding_layers=embeddings)
    return {key: own[id(value)] for key, value in saved.items() if id(value) in own}
