"""A function compiled as one graph by `torch.compile`, and verified against eager mode.

A graph break is a failure. It then comes before anything has run, so a fallback repeats no effect.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from treadle.compile.backends import backend_for
from treadle.compile.backward import with_gradients
from treadle.compile.dynamic_shapes import hides_tensors
from treadle.compile.effects import names_of
from treadle.compile.errors import CannotCompile, KeepsChanging, Mismatch
from treadle.compile.graph import Graph, Unverified
from treadle.compile.graph_compiler import MOST_MISSES, GraphCompiler
from treadle.compile.internals import dynamo
from treadle.compile.internals.distributions import keeping_validation
from treadle.compile.reasons import explained, first_line
from treadle.compile.verification import verify
from treadle.errors import TreadleWarning
from treadle.internals import has_global_module_hooks
from treadle.internals.hooks import function_modes
from treadle.internals.interception import uncompiled
from treadle.internals.module_attributes import hidden_members
from treadle.internals.rng_state import python_state, set_python_state
from treadle.internals.tracing import is_tracing
from treadle.nested import leaves, map_leaves
from treadle.undo import Undo

Stage = Callable[..., Any]
Roots = Callable[[], list[Any]]
_UNCOMPILED = object()
_LATE = (
    "Compiled code that had agreed with eager mode no longer does: {}. The calls since it last "
    "agreed may have been wrong too. To be sure of the result, run again with compile=False."
)


def _trace(stage: Stage, *arguments: Any) -> Any:
    return stage(*arguments) if is_tracing() else _UNCOMPILED


class Program:
    """Compiles a function with `fullgraph=True`, and verifies each of its graphs when that is due.

    Args:
        dynamic: For each tensor among the arguments, its dynamic dimensions and their usual sizes.
        trace_gradients: Whether the graph holds any backward pass that the function needs.
            Otherwise autograd differentiates the graph later.
        pure: Vouches that the function restores any Python state that it changes.
        may_collect: Whether to accept a function that changes a list or a dict.
        bucket_bytes: If set, each graph is split where so many bytes of gradients are complete.
        region: Whether the function is part of a forward pass whose other parts are eager.

    Attributes:
        checks: How many calls have been verified.
    """

    def __init__(
        self,
        device: torch.device,
        dynamic: Sequence[dict[int, int]] = (),
        trace_gradients: bool = True,
        pure: bool = False,
        may_collect: bool = True,
        bucket_bytes: int | None = None,
        region: bool = False,
    ) -> None:
        self._device, self._dynamic, self._trace_gradients = device, dynamic, trace_gradients
        self._function = dynamo.own_code(_trace)
        self._compiler = GraphCompiler(
            backend_for(device.type), trace_gradients, pure, may_collect, bucket_bytes, region
        )
        with keeping_validation():
            self._compiled = torch.compile(self._function, backend=self._compiler, fullgraph=True)
        self._methods: dict[tuple[type, str], Any] = {}
        self._attributes: dict[nn.Module, tuple[int, set[str]]] = {}
        self.checks = 0

    @property
    def may_have_effects(self) -> bool:
        """Whether some graph of a step has an effect in Python, or reads the loop's counters."""
        return self._trace_gradients and not self._compiler.all_pure

    def run(
        self, stage: Stage, arguments: tuple[Any, ...], roots: Roots, repeatable: bool
    ) -> tuple[Any, bool, "UnguardedCall | None"]:
        """Return the result, whether the call was pure, and if `repeatable` a way to repeat it.

        A pure call runs only a trusted graph, which does not depend on the loop's counters.
        """
        self._check_unguarded()
        compiler, misses = self._compiler, self._compiler.misses
        drawn = python_state()  # Dynamo makes Python's random draws before it calls a graph.
        while True:
            try:
                result = self._guarded(stage, *arguments)
                break
            except Unverified as refusal:
                graph, inputs = refusal.graph, refusal.inputs
            set_python_state(drawn)
            # A mode around a region, such as the one that counts targets, would note the trials.
            modes = Undo(map(vars, function_modes()), self._device)
            try:
                self._verify(graph, inputs, stage, arguments, roots)
            finally:
                modes.restore()
        if compiler.misses == misses:
            compiler.misses = 0
        latest, compiler.latest = compiler.latest, None
        if latest is None or not (latest[0].pure and latest[0].steady and latest[0].is_trusted):
            return result, False, None
        # A Python number that goes in or comes out is computed by Dynamo's code around the graph.
        repeatable = repeatable and all(isinstance(each, Tensor) for each in latest[1])
        if repeatable and not leaves(result, float):
            return result, True, UnguardedCall(*latest, arguments, result)
        return result, True, None

    def _check_unguarded(self) -> None:
        """Refuse to run after a change that Dynamo has no guard for."""
        if has_global_module_hooks():
            raise KeepsChanging("a hook is registered for all modules")
        # Each is noted after its trace, whose patches are then gone. The next call is verified.
        for kind, name in self._compiler.methods:
            method = getattr(kind, name, None)
            now = method, dynamo.code_of(method)  # A notebook's autoreload replaces only the code.
            if self._methods.setdefault((kind, name), now) != now:
                raise KeepsChanging(f"{kind.__name__}.{name} has been replaced")
        for module in self._compiler.modules:
            known, count = self._attributes.get(module), len(vars(module))
            if known is None or known[0] != count:
                self._attributes[module] = count, (hidden := hidden_members(module))
                if known and hidden != known[1]:
                    raise KeepsChanging(f"an attribute hides a member of {type(module).__name__}")

    def _guarded(self, stage: Stage, *arguments: Any) -> Any:
        """Run the graph whose guards hold, compiling one if there is none."""
        compiler = self._compiler
        compiler.started, compiler.arguments, compiler.latest = False, arguments, None
        try:
            result = dynamo.without_compiling(self._function, stage, *arguments)
            if result is _UNCOMPILED:
                # Hidden tensors keep their real sizes, which the usual ones would contradict.
                tuned = not hides_tensors(arguments)
                marks = dynamo.marked_dynamic(leaves(arguments), self._dynamic, tuned)
                tracing = compiler.backend.tracing()
                with dynamo.dynamo_settings(self._trace_gradients), marks, tracing:
                    result = self._compiled(stage, *arguments)
        except Exception as error:
            if compiler.started or isinstance(error, Unverified):
                raise
            if compiler.misses > MOST_MISSES:
                raise KeepsChanging(
                    "the model or the loss depends on Python state that changes at every step, "
                    "such as a number (hold it in a td.Scalar) or a list that a hook adds to"
                ) from error
            raise explained(error) from error
        finally:
            compiler.arguments = ()
        return stage(*arguments) if result is _UNCOMPILED else result  # torch's compiler is off.

    def _verify(
        self, graph: Graph, inputs: list[Tensor], stage: Stage, arguments: Any, roots: Roots
    ) -> None:
        """Run the stage eagerly and compiled, compare all their effects, and undo them."""
        held, batch = [*roots(), arguments], leaves(arguments)
        names = {} if self._trace_gradients else names_of(held)

        def run(function: Stage) -> Any:
            if self._trace_gradients:
                return function(*arguments)
            compared, unused = with_gradients(function, arguments, inputs, names)
            if function is stage:
                graph.unused = unused
            return compared

        def reference() -> Any:
            with uncompiled(), backend_for(self._device.type).matching_draws():
                return run(stage)

        graph.on_trial = True
        try:
            candidate = partial(run, partial(self._guarded, stage))
            facts = batch, graph.coarsest, graph.changes
            conclusive = verify(reference, candidate, held, inputs, self._device, *facts)
        except CannotCompile as failure:
            if isinstance(failure, Mismatch) and graph.is_trusted:
                warnings.warn(_LATE.format(failure), TreadleWarning, stacklevel=2)
            raise
        except Exception as error:
            recording = nullcontext() if self._trace_gradients else torch.no_grad()
            with Undo(held, self._device).trial(), recording:
                stage(*arguments)  # If the fault is the model's or the data's, this raises it.
            raise Mismatch(f"in verification, {first_line(error)}") from error
        finally:
            graph.on_trial, self._compiler.latest = False, None
        graph.passed(conclusive)
        self.checks += 1


# Compiled stages, or the reason why one could not be. A trainer keeps them between fits.
Programs = dict[Hashable, Program | CannotCompile]


class UnguardedCall:
    """Repeats one call of a graph on new tensors, without Dynamo's guards.

    For a small model, the guards take half as long as the update.
    """

    def __init__(
        self, graph: Graph, inputs: Any, outputs: Any, arguments: Any, result: Any
    ) -> None:
        given = leaves(arguments)
        places = {id(tensor): index for index, tensor in enumerate(given)}
        self._graph, self._inputs = graph, list(inputs)
        self._layouts = [(tensor.shape, tensor.stride()) for tensor in given]
        self._moves = [
            (at, places[id(each)]) for at, each in enumerate(inputs) if id(each) in places
        ]
        places |= {id(tensor): index for index, tensor in enumerate(outputs, len(given))}
        self._rebuild = _rebuilder(result, places)

    def accepts(self, tensors: list[Tensor]) -> bool:
        """Return whether the graph fits these arguments, and is not due to be verified."""
        layouts = [(tensor.shape, tensor.stride()) for tensor in tensors]
        return layouts == self._layouts and self._graph.calls < self._graph.due

    def run(self, tensors: list[Tensor]) -> Any:
        """Return the function's result for these arguments, which `accepts` has approved."""
        graph, inputs = self._graph, self._inputs
        graph.calls += 1
        for slot, index in self._moves:
            inputs[slot] = tensors[index]
        return self._rebuild([*tensors, *graph.compiled(*inputs)])


def _rebuilder(result: Any, places: dict[int, int]) -> Callable[[list[Any]], Any]:
    """Return a function from a call's tensors to a result like this one, skipping what is fixed."""
    if id(result) in places:
        return itemgetter(places[id(result)])
    if not leaves(result):
        return lambda fresh: result
    if hasattr(result, "_make"):
        fields = [_rebuilder(field, places) for field in result]
        return lambda fresh: result._make([field(fresh) for field in fields])
    # The caller may empty its containers. Our copy also keeps the ids from being reused.
    result = map_leaves(lambda tensor: tensor, result)
    return lambda fresh: map_leaves(
        lambda old: fresh[places[id(old)]] if id(old) in places else old, result
    )
