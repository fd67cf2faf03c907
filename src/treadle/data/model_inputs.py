"""Work out which keys of a dict batch the task and the model take."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import nn

from treadle.data.arrays import imported_types
from treadle.introspection import is_treadles

# The names under which Hugging Face's collators accept `labels`.
LABEL_ALIASES = ("label", "label_ids")


class Keys(NamedTuple):
    """What becomes of a dataset's columns.

    Attributes:
        taken: The keys that the task or the model takes; `None` if that may be any.
        aliases: The keys that are renamed to `labels`.
        inputs: Those of `taken` that are inputs of the model.
    """

    taken: Collection[str] | None = None
    aliases: Sequence[str] = ()
    inputs: Collection[str] = ()

    def keeps(self, key: str) -> bool:
        """Return whether a column is needed, under its own name or as `labels`."""
        return self.taken is None or key in self.taken or key in self.aliases


class Consumer(NamedTuple):
    """What batches go to: the transforms that have `on_batch`, then the task with the model."""

    model: nn.Module
    task: Any
    transforms: Sequence[Any]

    def batch_keys(self) -> Collection[str] | None:
        """Return the task's `batch_keys`, or `None` if a user's code may read anything."""
        # A subclass does not inherit the declaration, since it may read other keys.
        declared = "batch_keys" in vars(type(self.task))
        known = declared and all(is_treadles(type(each)) for each in self.transforms)
        return self.task.batch_keys if known else None

    def keys(self) -> Keys:
        """Return which columns to keep, and which to rename."""
        own = self.batch_keys()
        if own is None:
            return Keys()
        named, takes_any = _arguments(self.model)
        aliases = [key for key in LABEL_ALIASES if "labels" in own and key not in named]
        # A language model's task passes the ids by position.
        inputs = (named - {"labels"}) | ({"input_ids"} & set(own))
        return Keys(None if takes_any else {*own, *named}, aliases, sorted(inputs))

    def needs_one_loader(self) -> bool:
        """Return whether the task is known to take a batch as inputs and a target."""
        # Without a loss, the whole batch goes to a model that may be made for it.
        return self.batch_keys() is not None and getattr(self.task, "loss", True) is not None


def _arguments(model: nn.Module) -> tuple[set[str], bool]:
    """Return the names in `forward`, through any wrappers, and whether it takes other names too."""
    parameters = inspect.signature(model.forward).parameters.values()
    named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if (inner := _wrapped(model)) is not None:
        inner_named, takes_any = _arguments(inner)
        return named | inner_named, takes_any
    # The models in transformers name their inputs, and have **kwargs for options.
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return named, takes_any and not is_from_transformers(model.forward)


def _wrapped(model: Any) -> nn.Module | None:
    if isinstance(model, imported_types("peft", "PeftModel")):
        return model.get_base_model()
    if isinstance(model, imported_types("peft", "PeftMixedModel")):
        return model.base_model.model
    if isinstance(model, imported_types("peft.tuners.tuners_utils", "BaseTuner")):
        return model.model
    compiled = imported_types("torch._dynamo", "OptimizedModule")
    wraps = isinstance(model, (*compiled, nn.DataParallel, nn.parallel.DistributedDataParallel))
    return next(model.children()) if wraps else None


def is_from_transformers(code: Any) -> bool:
    """Return whether transformers defines a function, or the class of an object."""
    return str(getattr(code, "__module__", "")).startswith("transformers.")
