"""Pick the part of a model's output that is scored, and align it with its target."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.errors import ModelError
from treadle.weighting.weighted import Outputs

# The label that Hugging Face's models ignore.
IGNORED = -100
Part = int | str | Callable[[Any], Any]


def select(result: Any, part: Part | None, argument: str = "output") -> Any:
    """Return a part of the model's output: by default its first item, or its `logits`."""
    if callable(part):
        return part(result)
    if part is not None:
        if isinstance(result, Tensor):  # Indexing it would pick a sample.
            raise ModelError(
                f"{argument}={part!r} names a part of the model's output, but that is one "
                f"tensor. Leave `{argument}` out."
            )
        return result[part]
    if isinstance(result, Tensor):
        return result
    if isinstance(result, Mapping):
        return result.get("logits", result)
    return result[0] if isinstance(result, (tuple, list)) else getattr(result, "logits", result)


def takes(model: Any, inputs: Any, model_kwargs: Mapping[str, Any]) -> bool:
    """Return whether the model's signature admits these inputs, as far as it is known."""
    arguments, keywords = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    try:
        inspect.signature(getattr(model, "forward", model)).bind(
            *arguments, **keywords, **model_kwargs
        )
    except TypeError:
        return False
    except ValueError:  # Compiled code may have none.
        pass
    return True


def is_sequences(target: Any) -> bool:
    """Return whether a target is `(batch, length)` class indices."""
    return isinstance(target, Tensor) and target.ndim == 2 and not target.is_floating_point()


def shifted(prediction: Any, target: Any, class_axis: int | None) -> Outputs:
    """Pair the scores at each position with the next token, as the loss does."""
    if not (is_sequences(target) and isinstance(prediction, Tensor) and prediction.ndim == 3):
        return prediction, target
    if prediction.shape[:2] == target.shape and class_axis != 1:
        return prediction[:, :-1], target[:, 1:]
    if prediction.shape[::2] == target.shape:
        return prediction[..., :-1], target[:, 1:]
    one_short = target.shape[1] - 1 in prediction.shape[1:]  # The model left out the last token.
    return prediction, target[:, 1:] if one_short else target


@torch.no_grad()
def is_next_token_loss(loss: Tensor, prediction: Any, target: Any) -> bool:
    """Return whether `loss` is the cross-entropy of each position's scores with the next token."""
    if not isinstance(prediction, Tensor) or prediction.shape[:-1] != target.shape:
        return False
    if not ((target == IGNORED) | ((target >= 0) & (target < prediction.shape[-1]))).all():
        return False
    scores, target = prediction.float().mT, target.long()
    own = F.cross_entropy(scores, target)
    following = F.cross_entropy(scores[..., :-1], target[:, 1:])
    return bool(torch.isclose(following, loss.float()) and not torch.isclose(own, loss.float()))
