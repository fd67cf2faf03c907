"""Resolve names and glob patterns against a model, including the alias `"head"`."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from treadle.errors import SettingError
from treadle.optim.groups import matches

Patterns = str | Sequence[str]

HEAD = "head"
# The first of these that a model has is its head: `fc` may also be a hidden layer before one.
USUAL_HEADS = (HEAD, "heads", "classifier", "lm_head", "qa_outputs", "score", "cls", "fc")


def usual_head(model: nn.Module) -> list[str]:
    """Return the names of the head's modules, or none if it has no conventional name.

    >>> usual_head(nn.Sequential(nn.ModuleDict({"body": nn.Linear(1, 1), "fc": nn.Linear(1, 1)})))
    ['0.fc']
    """
    children = {name: child for name, child in model.named_children() if list(child.parameters())}
    for name in USUAL_HEADS:
        if name in children:  # DistilBERT's head begins with a `pre_classifier`.
            return [each for each in (f"pre_{name}", name) if each in children]
    if len(children) != 1:  # Only look inside a wrapper: an `fc` deep in a block is not a head.
        return []
    [(name, child)] = children.items()
    return [f"{name}.{inner}" for inner in usual_head(child)]


def resolve(model: nn.Module, patterns: Patterns, others: Iterable[str] = ()) -> list[str]:
    """Return the patterns as a list, with the model's head in place of `"head"`.

    Each must name something in the model, or one of `others`.
    """
    listed = list(patterns) if isinstance(patterns, list | tuple) else [patterns]
    if len(listed) == 1 and isinstance(listed[0], list | tuple):  # As from `freeze([...])`.
        listed = list(listed[0])
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    names += [*(name for name, _ in model.named_parameters(remove_duplicate=False)), *others]
    resolved = []
    for pattern in listed:
        if not isinstance(pattern, str):
            raise SettingError(
                f"A part of the model is given by a name or a pattern, such as 'encoder' or "
                f"'blocks.[0-3]', but got {pattern!r:.60}."
            )
        for each in (pattern == HEAD and usual_head(model)) or [pattern]:
            if not any(matches(name, [each]) for name in names):
                raise _no_such_part(model, each, names)
            resolved.append(each)
    return resolved


def parameters_in(model: nn.Module, patterns: list[str]) -> set[Tensor]:
    """Return the parameters that a pattern matches, under any of their names."""
    named = model.named_parameters(remove_duplicate=False)
    return {parameter for name, parameter in named if matches(name, patterns)}


def _no_such_part(model: nn.Module, pattern: str, names: list[str]) -> SettingError:
    problem = f"Nothing in the model is named {pattern!r}."
    if pattern == HEAD:
        problem = f"The model has no head under a usual name ({', '.join(USUAL_HEADS)})."
    if any(matches(name, [f"*.{pattern}"]) for name in names):
        problem += f" For that name at any depth, write '*.{pattern}'."
    children = [name for name, _ in model.named_children()]
    return SettingError(f"{problem} Its children are {children}: name the one that you mean.")
