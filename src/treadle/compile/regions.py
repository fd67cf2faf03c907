"""Compile a model between its graph breaks.

A region is a module's method or a run of its statements. It is a `CompiledFunction` like any
other: one graph, verified against eager mode. One that cannot be compiled is divided, until only
the statements at fault run eagerly, and the methods that those call are regions in turn.

| A region | So that |
|---|---|
| Has no effect in Python | Each print, counter and append happens once, outside any verification. |
| Has one differentiable result | An unused result gives no parameter a gradient of zero. |
| Takes only tensors, modules and constants | It compiles once, whatever the process has seen. |
| Does enough work | Its call costs less than it saves. |

All that is learnt is in `state_dict`, so a resumed run makes the same calls as an unbroken one.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from inspect import getattr_static
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from treadle import internals
from treadle.compile import cost_model
from treadle.compile.backward import versions_of
from treadle.compile.dynamic_shapes import ShapePolicy
from treadle.compile.errors import BrokenCompiler, CannotCompile, Mismatch
from treadle.compile.function import CompiledFunction
from treadle.compile.internals.compiler import has_memory, storage_id
from treadle.compile.kernels.matmul import blas_is_slow
from treadle.compile.outlining import Piece, Source, decorated_like, source_of
from treadle.compile.program import Programs
from treadle.internals.hooks import is_plain_forward_pass
from treadle.internals.tracing import is_tracing
from treadle.model.overrides import replaced
from treadle.nested import leaves, named_items
from treadle.protocols import Stateful

# In seconds: what a region's call costs, and what it saves for each operation and element.
CALL, SAVED_PER_OPERATION, SAVED_PER_ELEMENT = 1.5e-4, 8e-6, 1e-9
# And for each multiplication of a matmul and of its gradients, where the BLAS is slow.
SAVED_PER_MULTIPLICATION = 2e-11
_CONSTANTS = int | float | str | slice | range | torch.dtype | torch.device | None
_ODD = "<odd>"
log = logging.getLogger("treadle")


class Method(NamedTuple):
    """A module's method, and its name in the model."""

    name: str
    bound: MethodType


@dataclass(eq=False)
class Region:
    """What is known of a function, when it is called with certain modules.

    Attributes:
        signature: Describes each of its arguments, without the sizes of tensors.
        status: A `"new"` one is watched for one forward pass. Then it is `"compiled"` or `"eager"`.
    """

    signature: list[str]
    status: Literal["new", "compiled", "eager"] = "new"
    shapes: ShapePolicy = field(default_factory=ShapePolicy)
    function: CompiledFunction | None = None


class Regions(Stateful):
    """The regions of a model, which are in use inside `active()`.

    Attributes:
        idle: Whether the latest forward pass had nothing to compile, and nothing left to learn.
        obstacle: Why nothing can be compiled, once a region has shown that.
    """

    def __init__(self, model: nn.Module, device: torch.device, programs: Programs) -> None:
        self._model, self._device, self._programs = model, device, programs
        self._names = {module: name for name, module in model.named_modules()}
        left = {m for each in self._names if internals.is_compiled(each) for m in each.modules()}
        self._modules = [module for module in self._names if module not in left]
        self._regions: dict[str, Region] = {}
        # For each divided method: the statements that run eagerly, and those that end a region.
        self._plans: dict[str, tuple[list[int], list[int]]] = {}
        self._outlined: dict[str, tuple[Source, FunctionType, list[Piece]]] = {}
        # By attribute and module: what stands in for each method that may be a region.
        self._entries: dict[str, dict[nn.Module, Callable[..., Any]]] = {}
        self._checks: list[Callable[[], None]] = []
        self._weights: list[Any] = []  # With the buffers, as this forward pass found them.
        self._storages: list[int] = []
        self.idle = False
        self.obstacle: str | None = None
        self._between = False  # Whether the code that is running lies between regions.

    @property
    def functions(self) -> list[CompiledFunction]:
        """Those of the regions that have run compiled."""
        found = [each.function for each in self._regions.values() if each.status == "compiled"]
        return [function for function in found if function and function.program]

    @contextmanager
    def active(self) -> Iterator[None]:
        """Return the context of one forward pass."""
        for module in () if self._entries else self._modules:
            self._add_entry(module, "forward")
        slots = internals.parameter_slots, internals.buffer_slots
        held = (each for module in self._modules for of in slots for each in of(module).values())
        self._weights = [each for each in held if has_memory(each)]
        self._storages = list(map(storage_id, self._weights))
        with ExitStack() as stack:
            stack.callback(self._checks.clear)
            for name, entries in self._entries.items():
                free = {m: entry for m, entry in entries.items() if name not in vars(m)}
                stack.enter_context(replaced(free, name))
            stack.callback(setattr, self, "_between", False)
            self._between = self.idle = True
            yield
            self._check_storages()
            for check in self._checks:
                check()

    def _check_storages(self) -> None:
        """Eager code saves some weights as views, which keep their values. A region does not."""
        if list(map(storage_id, self._weights)) != self._storages:
            self.obstacle = "the model assigns to the `.data` of a parameter or a buffer"

    def _add_entry(self, module: nn.Module, attribute: str) -> None:
        """Stand in for a method and, if it is divided, for the others that it calls."""
        usual = getattr_static(type(module), attribute, None)
        entries = self._entries.setdefault(attribute, {})
        if module in entries or not isinstance(usual, FunctionType):
            return
        name = f"{self._names[module]}.{attribute}"
        entries[module] = MethodType(_entry(partial(self._enter, name), attribute, usual), module)
        source = source_of(MethodType(usual, module)) if name in self._plans else None
        for called in source.methods if source else ():
            if not hasattr(nn.Module, called):
                self._add_entry(module, called)

    def _may_compile(self) -> bool:
        # What activation checkpointing repeats in the backward pass is eager, so must be now too.
        return self._between and self.obstacle is None and is_plain_forward_pass()

    def _enter(self, name: str, bound: MethodType, inputs: Any, named: Any) -> Any:
        if not self._may_compile():
            return bound(*inputs, **named)
        method = Method(name, bound)
        while name not in self._plans:
            if function := self._choose(method, _WHOLE, (bound, inputs, named)):
                try:
                    return self._call(function, bound, inputs, named)
                except CannotCompile as failure:
                    self._failed(method, _WHOLE, function, failure)
        if (source := source_of(bound)) is None:
            return bound(*inputs, **named)
        if name not in self._outlined or self._outlined[name][0] is not source:
            run = partial(self._run, method)
            self._outlined[name] = source, *source.outlined(*self._plans[name], run)
        outlined = decorated_like(bound.__func__, self._outlined[name][1])
        return outlined(bound.__self__, *inputs, **named)

    def _run(self, method: Method, piece: Piece, *arguments: Any) -> Any:
        """Call a piece of an outlined method."""
        if not self._may_compile():  # A decorator may have changed that.
            return piece.function(*arguments)
        current = piece in self._outlined.get(method.name, (None, None, ()))[2]
        if current and (function := self._choose(method, piece, arguments)):
            try:
                return self._call(function, *arguments)
            except CannotCompile as failure:
                self._failed(method, piece, function, failure)
        return self._call(piece.function, *arguments)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._between = False
        try:
            return function(*arguments)
        except RuntimeError:
            if isinstance(function, CompiledFunction):
                function.function(*arguments)  # A kernel's error says little, and this says where.
            raise
        finally:
            self._between = True

    def _choose(
        self, method: Method, piece: Piece, arguments: Sequence[Any]
    ) -> Callable[..., Any] | None:
        """Return what to call for a piece, or `None` if it has just been divided."""
        modules = [self._names.get(each) for each in arguments if isinstance(each, nn.Module)]
        key = f"{method.name} {piece.statements} {modules} {torch.is_grad_enabled()}"
        if (region := self._regions.get(key)) is None:
            region = self._regions[key] = Region(self._signature(piece, arguments))
        if region.status == "eager":
            return piece.function
        self._check_storages()
        if self.obstacle:
            return piece.function
        self.idle = False
        pairs = enumerate(zip(self._signature(piece, arguments), region.signature, strict=False))
        if varying := [at for at, (new, old) in pairs if new != old or _ODD in new]:
            self._divide(method, piece, reading=varying)
            return None
        if region.status == "new":
            return partial(self._watch, method, piece, region)
        if region.function is None:
            region.function = CompiledFunction(
                piece.function, self._device, lambda: [self._model], self._programs,
                lambda: ("region", id(method.bound.__self__), key), region.shapes,
                {"trace_gradients": False, "region": True},
            )  # fmt: skip
        return region.function

    def _watch(self, method: Method, piece: Piece, region: Region, *arguments: Any) -> Any:
        """Call a new region eagerly, and see whether it can be compiled and is worth it."""
        tensors = leaves(arguments)
        region.shapes.admits(tensors)
        versions = versions_of(tensors)
        result, work = cost_model.run_counting(piece.function, *arguments)
        made = {id(each): each for each in leaves(result) if each.requires_grad}
        ends = [made[key] for key in made.keys() - set(map(id, tensors))]
        versions += versions_of(ends)
        outputs = result if piece.outputs else [result]
        odd = [at for at, each in enumerate(outputs) if _ODD in self._describe(each)]
        setting = odd or [at for at, each in enumerate(outputs) if ends[1:] and _holds(each, ends)]
        faulty = setting or self._signature(piece, arguments) != region.signature
        # Fusion spares only what lies within: arguments are still read, and results written.
        inner = max(work.elements - sum(each.numel() for each in tensors + leaves(result)), 0)

        def check() -> None:
            saved = work.operations * SAVED_PER_OPERATION + inner * SAVED_PER_ELEMENT
            if self._device.type == "cpu" and blas_is_slow():
                saved += work.multiplications * SAVED_PER_MULTIPLICATION
            if region.status != "new":
                return
            region.status = "compiled" if saved > CALL else "eager"
            # A compiled backward pass may need a tensor that the eager one lets others overwrite.
            if saved > CALL and (faulty or versions_of(tensors + ends) != versions):
                self._divide(method, piece, setting=setting)

        def in_backward(_: Tensor) -> None:
            if torch.is_grad_enabled():  # For a second derivative, the region would run again.
                region.status = "eager"

        for end in ends:
            if end.grad_fn is not None:
                end.register_hook(in_backward)
        self._checks.append(check)
        return result

    def _failed(self, method: Method, piece: Piece, function: Any, failure: CannotCompile) -> None:
        for region in self._regions.values():
            region.status = "eager" if region.function is function else region.status
        if isinstance(failure, Mismatch):
            log.warning("treadle: part of %s runs eagerly: %s", method.bound.__qualname__, failure)
        elif isinstance(failure, BrokenCompiler):
            self.obstacle = str(failure)
        else:
            self._divide(method, piece, places=failure.places)

    def _divide(
        self, method: Method, piece: Piece, places: Sequence[tuple[str, int]] = (),
        reading: Sequence[int] = (), setting: Sequence[int] = (),
    ) -> None:  # fmt: skip
        """Replace a piece by smaller ones. If nothing shows where, it is cut in half.

        Args:
            places: The traceback of a graph break, whose statement is to run eagerly.
            reading: Inputs, by index, whose readers are to run eagerly.
            setting: Outputs, by index. The piece is to end once the first of them is set.
        """
        breaks, cuts = self._plans.setdefault(method.name, ([], []))
        self._outlined.pop(method.name, None)
        self._entries = {}
        if (source := source_of(method.bound)) is None:
            return
        found = [at for place in places if (at := source.at(*place)) is not None][:1]
        if numbers := piece.statements:
            found += [n for at in reading for n in source.reading(piece, piece.inputs[at])]
            names = [piece.outputs[at] for at in setting if piece.outputs]
            ends = [source.assigning(piece, name)[-1] for name in names] or [numbers[-1]]
            end = min(ends) if setting else numbers[len(numbers) // 2 - 1]
            if not found:
                (found if end == numbers[-1] else cuts).append(end)
        breaks += found

    def _signature(self, piece: Piece, arguments: Sequence[Any]) -> list[str]:
        return [self._describe(each) for each in (arguments if piece.statements else arguments[1:])]

    def _describe(self, value: Any) -> str:
        """Say what a graph would take as given in a value, in words that a new process repeats."""
        if isinstance(value, Tensor):
            return "tensor" if value.layout == torch.strided and not value.is_nested else _ODD
        if isinstance(value, _CONSTANTS):
            return repr(value)
        if isinstance(value, nn.Module):
            return self._names.get(value, _ODD)
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(self._describe, value))}]"
        if isinstance(value, BuiltinFunctionType | FunctionType | ModuleType | type):
            bound = getattr(value, "__closure__", None) or getattr(value, "__self__", None)
            return value.__name__ if isinstance(bound, ModuleType | None) else _ODD
        items = named_items(value)
        return _ODD if items is None else self._describe([*items.items()])

    def state_dict(self) -> dict[str, Any]:
        regions = {
            key: [[*each.signature], each.status, each.shapes.state_dict()]
            for key, each in self._regions.items()
        }
        plans = {name: [[*part] for part in plan] for name, plan in self._plans.items()}
        return {"regions": regions, "plans": plans, "idle": self.idle}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._plans = {name: ([*plan[0]], [*plan[1]]) for name, plan in state["plans"].items()}
        self._regions, self._outlined, self._entries, self.idle = {}, {}, {}, state["idle"]
        for key, (signature, status, shapes) in state["regions"].items():
            self._regions[key] = Region([*signature], status)
            self._regions[key].shapes.load_state_dict(shapes)


def _entry(enter: Callable[..., Any], attribute: str, usual: Any) -> Callable[..., Any]:
    """Return what stands in for a method. A region's trace goes straight through it."""

    def entry(module: nn.Module, /, *inputs: Any, **named: Any) -> Any:
        present = getattr(type(module), attribute)  # It may have been replaced.
        if is_tracing():
            return present(module, *inputs, **named)
        return enter(MethodType(present, module), inputs, named)

    entry.__wrapped__ = usual  # type: ignore[attr-defined]
    return entry


def _call(forward: Callable[..., Any], inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return forward(*inputs, **named)


_WHOLE = Piece((), (), (), _call)


def _holds(value: Any, tensors: list[Tensor]) -> bool:
    return any(each is tensor for each in leaves(value) for tensor in tensors)
