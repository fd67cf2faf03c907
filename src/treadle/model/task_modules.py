"""The modules of a loss or a task, which train, change mode and are saved with the model.

Those that arrive in eval mode, such as a teacher or a perceptual network, stay as they are.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from treadle.copies import identity
from treadle.internals import all_modules
from treadle.internals.switching import load_state, modes_of, set_modes
from treadle.nested import leaves
from treadle.protocols import Stateful

# On a module that a fit left in eval mode: the names of its parts that were in train mode. It is
# kept there so that it holds for another trainer, and for a copy.
RESTING = "_treadle_resting"
# In a task's state: the tensors that its own `state_dict` leaves out.
EXTRA = "treadle.modules"


class TaskModules(Stateful):
    """The modules that a task is or holds, apart from the model's. Its state is the task's.

    Attributes:
        roots: The outermost ones, by their path from the task.
    """

    def __init__(self, task: Any, model: nn.Module) -> None:
        self.task, self._model = task, model
        found: dict[nn.Module, str] = {}
        for path, module in _held(task, "task", set()):
            found.setdefault(module, path)
        inside = set(all_modules(model)) if found else ()
        self.roots = {path: module for module, path in found.items() if module not in inside}

    def following(self) -> dict[str, nn.Module]:
        """Return, by path, the modules that change mode with the model."""
        inside = set(all_modules(self._model)) if self.roots else ()
        return {
            f"{path}.{name}".rstrip("."): module
            for path, root in self.roots.items()
            for name, module in root.named_modules()
            if module.training or (not root.training and name in vars(root).get(RESTING, ()))
            if module not in inside and type(module).__module__ != nn.MSELoss.__module__
        }

    def parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that train, by path."""
        found: dict[nn.Parameter, str] = {}
        for path, module in self.following().items():
            for name, parameter in module.named_parameters(path, recurse=False):
                found.setdefault(parameter, name)
        inside = set(self._model.parameters()) if found else ()
        return {name: p for p, name in found.items() if p.requires_grad and p not in inside}

    def set_mode(self, training: bool) -> None:
        """Put the modules that follow the model in train mode, or in eval mode."""
        following = set(self.following().values())
        modes = modes_of(*self.roots.values())
        set_modes([(module, training if module in following else own) for module, own in modes])
        for root in self.roots.values():
            vars(root).pop(RESTING, None)
            names = tuple(name for name, module in root.named_modules() if module in following)
            if names and not training:
                vars(root)[RESTING] = names

    def _trained(self) -> dict[object, Tensor]:
        buffers = [t for m in self.following().values() for t in m.buffers(recurse=False)]
        return {identity(tensor): tensor for tensor in (*self.parameters().values(), *buffers)}

    def _together(self) -> nn.Module:
        return nn.ModuleDict({f"/{path}".replace(".", "/"): m for path, m in self.roots.items()})

    def state_dict(self) -> Any:
        own = self.task.state_dict() if hasattr(self.task, "state_dict") else {}
        if not (unsaved := set(self._trained())):
            return own
        unsaved -= set(map(identity, leaves(own)))
        extra = {
            key: value
            for key, value in self._together().state_dict().items()
            if isinstance(value, Tensor) and identity(value) in unsaved
        }
        return {"own": own, EXTRA: extra} if extra else own

    def load_state_dict(self, state: Any) -> None:
        own, extra = _split(state)
        if extra:
            load_state(self._together(), extra, strict=False)
        if hasattr(self.task, "state_dict"):
            self.task.load_state_dict(own)

    def trained_in(self, state: Any) -> list[tuple[Tensor, Tensor]]:
        """Pair the tensors that training changes with their values in a `state_dict`."""
        live = self._trained()
        pairs = _paired(_split(self.state_dict()), _split(state)) if live else ()
        return [(live[key], saved) for own, saved in pairs if (key := identity(own)) in live]


def _split(state: Any) -> tuple[Any, dict[str, Tensor]]:
    wrapped = isinstance(state, Mapping) and EXTRA in state
    return (state["own"], state[EXTRA]) if wrapped else (state, {})


def _paired(one: Any, other: Any) -> Iterator[tuple[Tensor, Tensor]]:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        yield one, other
    elif isinstance(one, Mapping) and isinstance(other, Mapping):
        for key in one.keys() & other.keys():
            yield from _paired(one[key], other[key])
    elif isinstance(one, list | tuple) and isinstance(other, list | tuple):
        for pair in zip(one, other, strict=False):
            yield from _paired(*pair)


def _held(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules in a callable object's attributes. What a function uses is its own."""
    if isinstance(value, partial):
        value = value.func
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        value = value.__self__
    if isinstance(value, nn.Module):
        yield path, value
    elif id(value) not in seen and not isinstance(value, type | FunctionType | MethodType):
        seen.add(id(value))
        for name, item in _attributes(value).items():
            yield from _held(item, f"{path}.{name}", seen)


def _attributes(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: item for key, item in items if callable(item)}
    if not callable(value):
        return {}
    if isinstance(tasks := getattr(value, "subtasks", None), Mapping):
        return tasks
    own = getattr(value, "__dict__", {})
    wrapped = getattr(own.get("loss"), "function", None)  # That of a `Supervised`.
    return own if wrapped is None else own | {"loss": wrapped}
