"""Call a language model on a batch, with or without each shortcut."""

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.errors import ModelError
from treadle.internals.heap import trim_heap
from treadle.internals.tracing import is_tracing
from treadle.model.overrides import replaced
from treadle.tasks.causal_lm.batches import IGNORED, Tokens
from treadle.tasks.causal_lm.cross_entropy import Scores, from_hidden, from_logits

TRIMMED_VALUES = 2**19  # In the hidden states.


class Call(NamedTuple):
    """How to score one batch.

    Attributes:
        options: Further keyword arguments of the model.
        head: The name of the output layer, if it is bypassed.
        own_loss: Whether the model gets the labels, and its loss is the one to train on.
        placeholder: An argument for labels without which the model returns too few logits. It
            gets zeros, and the loss for those is ignored.
    """

    tokens: Tokens
    options: dict[str, Any]
    head: str | None = None
    own_loss: bool = False
    placeholder: str | None = None


def takes(model: nn.Module, name: str, unnamed: bool = False) -> bool:
    """Return whether `forward` names an argument, or with `unnamed` would at least accept it.

    Hugging Face's wrappers pass all their arguments on.
    """
    parameters = inspect.signature(model.forward).parameters
    passes_on = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    wraps = hasattr(getattr(model, "config", None), "to_dict")
    return name in parameters or (passes_on and (unnamed or wraps))


def bypassing(model: nn.Module, head: str | None) -> AbstractContextManager[None]:
    """Return a context in which the output layer passes the hidden states on as they are."""
    return replaced({} if head is None else {model.get_submodule(head): _unchanged})


def _unchanged(hidden: Tensor) -> Tensor:
    return hidden


def outputs(model: nn.Module, call: Call) -> tuple[Any, Any]:
    """Return the model's logits, or else its whole result, and any loss, unchecked."""
    tokens, keywords = call.tokens, call.tokens.keywords | call.options
    if call.placeholder:
        keywords[call.placeholder] = torch.zeros_like(tokens.targets)
    if call.own_loss:
        keywords["labels"] = F.pad(tokens.targets[:, :-1], (1, 0), value=IGNORED)
    result = model(tokens.ids, **keywords)
    if isinstance(result, Mapping):
        logits, loss = result.get("logits"), result.get("loss")
    elif isinstance(result, tuple | list):
        logits = next((each for each in result if getattr(each, "ndim", 0) == 3), None)
        loss = next((each for each in result if getattr(each, "ndim", 1) == 0), None)
    else:
        logits, loss = getattr(result, "logits", result), getattr(result, "loss", None)
    return result if logits is None else logits, loss


def run(model: nn.Module, call: Call) -> tuple[Tensor, Tensor | None]:
    """Return the model's logits, and its own loss if that is wanted and it has one."""
    logits, loss = outputs(model, call)
    loss = None if call.placeholder and not call.own_loss else loss
    rows, length = call.tokens.ids.shape
    fits = isinstance(logits, Tensor) and logits.ndim == 3 and logits.shape[0] == rows
    if not (fits and isinstance(logits, Tensor) and logits.shape[1] >= length):
        raise ModelError(
            f"td.CausalLM needs logits of shape ({rows}, {length}, vocabulary), but the model "
            f"returned {getattr(logits, 'shape', type(logits).__name__)}. Return those of every "
            "position, alone or as `logits`."
        )
    # Prompt tuning puts positions of its own in front.
    return logits if logits.shape[1] == length else logits[:, -length:], loss


def score(model: nn.Module, call: Call, smoothing: float) -> tuple[Scores, Tensor | None]:
    """Return the scores and any loss of the model's own. Call it within `bypassing`."""
    if call.head is None:
        logits, loss = run(model, call)
        return from_logits(logits, call.tokens.targets, smoothing), loss
    head: Any = model.get_submodule(call.head)
    _trim_if_large(call.tokens.ids, head)
    hidden, loss = run(model, call)
    _trim_if_large(call.tokens.ids, head)
    return from_hidden(hidden, head, call.tokens.targets, smoothing), loss


def _trim_if_large(ids: Tensor, head: nn.Linear) -> None:
    """Batches of changing length leave holes in the heap, which add a third to the peak memory."""
    if not is_tracing() and ids.is_cpu and ids.numel() * head.in_features >= TRIMMED_VALUES:
        trim_heap()
