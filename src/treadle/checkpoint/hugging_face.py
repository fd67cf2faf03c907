"""Translate the keys in Hugging Face's files, which are not those of the model's state dict."""

import copy
import json
import sys
from collections.abc import Collection
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn

from treadle.checkpoint import files
from treadle.errors import RunError
from treadle.model.adapters import file_keys, peft_adapters

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# With other values of these, an adapter's weights fit and yet compute something else.
_SCALING = ("peft_type", "lora_alpha", "alpha", "alpha_pattern", "use_rslora")
_PEFT_PREFIX = "base_model.model."


class PretrainedWeights(dict[str, Any]):
    """The weights in a file, or an index of files, that `save_pretrained` may have written."""

    def __init__(self, weights: dict[str, Any], path: Path) -> None:
        super().__init__(weights)
        self.path = path


def translated(model: nn.Module, weights: dict[str, Any]) -> tuple[dict[str, Any], Collection[str]]:
    """Return the weights under the model's keys, and the keys that such a source must have."""
    own = model.state_dict().keys()
    if not isinstance(weights, PretrainedWeights):
        return weights, own
    if weights.path.name in ADAPTER_FILES:
        return _from_adapter(model, weights)
    return weights if weights.keys() <= own else _converted(model, weights), own


def _from_adapter(model: Any, weights: PretrainedWeights) -> tuple[dict[str, Any], Collection[str]]:
    configs = peft_adapters(model)
    name = next(iter(configs)) if len(configs) == 1 else getattr(model, "active_adapter", None)
    if not isinstance(name, str) or name not in configs:
        raise RunError(
            f"{weights.path} holds a peft adapter, and the model has no one adapter in its layers "
            "to take it. Wrap a bare model with peft.get_peft_model first. For a learnt prompt, "
            "use peft.PeftModel.from_pretrained."
        )
    _check_scaling(configs[name], weights.path.with_name("adapter_config.json"))
    places = file_keys(model, name, embeddings=True)
    places = {key.removeprefix(_PEFT_PREFIX): own for key, own in places.items()}
    renamed = {places.get(key.removeprefix(_PEFT_PREFIX), key): v for key, v in weights.items()}
    return renamed, set(file_keys(model, name).values())


def _check_scaling(config: Any, path: Path) -> None:
    if not path.exists():
        return
    try:
        with files.reporting("read", path):
            saved = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise RunError(f"{path} is not an adapter's config: {error!r}.") from error
    for key in _SCALING:
        if saved.get(key) is not None and saved[key] != (own := getattr(config, key, saved[key])):
            raise RunError(
                f"The adapter in {path.parent} has {key}={saved[key]!r}, but the model's has "
                f"{own!r}. Build the model with peft.PeftConfig.from_pretrained's settings."
            )


def _converted(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """Have transformers rename, fuse and drop keys, as it does when it loads such a file."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return weights
    # FSDP gives a module a class of its own.
    kind: Any = next(k for k in type(model).__mro__ if not k.__module__.startswith("torch."))
    types = {value.dtype for value in weights.values() if value.is_floating_point()}
    try:
        with torch.random.fork_rng([]), torch.device("cpu"):  # It initializes what is missing.
            twin, report = kind.from_pretrained(
                None,
                config=copy.deepcopy(model.config),
                state_dict=dict(weights),
                dtype=reduce(torch.promote_types, types),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except Exception:  # A subclass may need other arguments. Its keys must then match.
        return weights
    found = {k: v for k, v in twin.state_dict().items() if k not in report["missing_keys"]}
    # These are only reported, so they need no values.
    found |= {key: torch.empty(shape, device="meta") for key, shape, _ in report["mismatched_keys"]}
    return found | dict.fromkeys(report["unexpected_keys"])
