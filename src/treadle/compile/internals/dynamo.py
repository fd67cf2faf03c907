"""The private names of Dynamo that treadle uses: its settings, and its record of a trace."""

import itertools
import logging
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from traceback import FrameSummary, StackSummary
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor

from treadle.compile.internals import (
    activation_checkpointing,
    compile_time,
    compiler,
    custom_functions,
    distributions,
)

_programs = itertools.count()

# Each of these makes Dynamo follow, or refuse, something that it would otherwise miss or change.
_DYNAMO_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # Hooks added between steps.
    "use_numpy_random_stream": True,  # NumPy's draws are not replaced by torch's.
    "allow_unspec_int_on_nn_module": True,  # A counter costs one more compile, not one a step.
    "optimize_ddp": False,  # It would split a region, which is called inside DDP's forward.
    "suppress_errors": False,
    "use_recursive_dict_tags_for_guards": False,  # With it, torch 2.11 misses changed attributes.
}


def own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Copy a function with a code object, and a name, that nothing else has.

    Dynamo counts recompiles by code object and remembers dynamic sizes by name, so programs that
    shared either would spoil each other.
    """
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_programs)}")
    copy = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    weakref.finalize(copy, torch._C._dynamo.eval_frame.reset_code, code).atexit = False
    return copy


@contextmanager
def dynamo_settings(trace_gradients: bool) -> Iterator[None]:
    """Set Dynamo up for one compile. The lock keeps other threads from compiling with these."""
    from torch._dynamo.convert_frame import compile_lock

    config: Any = torch._dynamo.config
    settings: dict[str, Any] = {**_DYNAMO_SETTINGS, "trace_autograd_ops": trace_gradients}
    # Hugging Face adds this method, and GPT-2 calls it in each step. Dynamo refuses all logging.
    if warning_once := getattr(logging.Logger, "warning_once", None):
        settings["ignore_logger_methods"] = {*config.ignore_logger_methods, warning_once}
    # torch 2.11 cannot write that setting into its own metrics, and would log a traceback.
    quiet = compiler.without_notice("torch._dynamo.metrics_context", "logging compilation metrics")
    with compile_lock, config.patch(settings), quiet, compile_time.seldom_collecting():
        depth = sys.getrecursionlimit()  # Inductor raises it, and leaves it so.
        try:
            with (
                _tracing_cross_entropy(),
                _locating_kept_tensors(),
                activation_checkpointing.traceable(),
                custom_functions.keeping_backward(),
                distributions.tracing_validation(),
            ):
                yield
        finally:
            sys.setrecursionlimit(depth)


def without_compiling(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run what Dynamo has already made of a function if its guards hold, or else the function.

    This is `torch._dynamo.run`, whose wrapper takes as long as a small model's guards.
    """
    set_handler = torch._C._dynamo.eval_frame.set_eval_frame
    before = set_handler(False)
    try:
        return function(*arguments)
    finally:
        set_handler(before)


def traced_code_is_pure() -> bool:
    """Return, from inside a backend, whether the graph is all that the traced code does."""
    from torch._dynamo.variables.base import AttributeMutationExisting

    draws = _trace_output().random_calls
    return not (draws or traced_code_collects() or _changes(AttributeMutationExisting))


def traced_code_collects() -> bool:
    """Return, from inside a backend, whether the trace changes a container that outlives it."""
    from torch._dynamo.variables.base import ValueMutationExisting

    return _changes(ValueMutationExisting)


def traced_code_draws_privately() -> bool:
    """Return, from inside a backend, whether the trace drew from a `random.Random` of its own.

    Dynamo then repeats the same draw in every call.
    """
    return any(call[0].__name__ == "call_random_meth" for call in _trace_output().random_calls)


def _changes(kind: type) -> bool:
    return any(
        isinstance(variable.mutation_type, kind) and not _is_put_back(variable)
        for variable in _trace_output().side_effects._get_modified_vars()
        # Entering a mode and leaving it counts as a change to the stack of modes.
        if type(variable).__name__ != "TorchFunctionModeStackVariable"
    )


def _is_put_back(variable: Any) -> bool:
    """Return whether a plain object ends as it began, as Hugging Face's context variables do."""
    if type(variable).__name__ != "UserDefinedObjectVariable":
        return False
    before = getattr(variable.value, "__dict__", {})
    stores = _trace_output().side_effects.store_attr_mutations.get(variable, {})
    return bool(stores) and all(
        name in before and new.is_python_constant() and new.as_python_constant() is before[name]
        for name, new in stores.items()
    )


def _trace_output() -> Any:
    """Return, from inside a backend, Dynamo's record of the trace."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def split_into_buckets(backend: Callable[..., Any], bucket_bytes: int) -> Callable[..., Any]:
    """Return a backend that compiles a graph in pieces, so that DDP's hooks run between them."""
    from torch._dynamo.backends.distributed import DDPOptimizer

    return DDPOptimizer(bucket_bytes, backend, bucket_bytes).compile_fn


def backward_as_in_eager() -> AbstractContextManager[Any]:
    """Return a context in which a backward pass is compiled to run twice, and without autocast."""
    from torch._functorch import config

    return config.patch(donated_buffer=False, backward_pass_autocast="off")


def allow_second_backward(node: Any) -> None:
    """Stop a compiled node from reusing its saved buffers, whatever the setting when it runs."""
    if metadata := getattr(getattr(node, "_forward_cls", None), "metadata", None):
        metadata.bw_donated_idxs = []


def is_restart(error: Exception) -> bool:
    """Return whether an error is only a backend's request that Dynamo trace again."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


@contextmanager
def marked_dynamic(
    tensors: Sequence[Tensor], sizes: Sequence[dict[int, int]], tuned: bool
) -> Iterator[None]:
    """Mark dimensions as dynamic for one compile. If `tuned`, the trace takes on these sizes."""
    with ExitStack() as marks:
        for tensor, hints in zip(tensors, sizes, strict=False):
            marks.enter_context(patch.dict(vars(tensor)))
            # The graph that made the tensor leaves this, but does not if it ran eagerly.
            vars(tensor).pop("_dynamo_propagated_dynamic_indices", None)
            if hints:
                torch._dynamo.maybe_mark_dynamic(tensor, list(hints))
            if hints and tuned:
                vars(tensor)["_dynamo_hint_overrides"] = hints
        yield


def traced_frames(error: BaseException) -> list[FrameSummary]:
    """Return the frames of the traced code at which Dynamo raised an error, the outermost first."""
    return list(getattr(error, "real_stack", None) or ())


def places_of(node: torch.fx.Node) -> list[tuple[str, int]]:
    """Return the files and lines of the calls that made a traced operation, the outermost first."""
    found = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    return [(filename, int(line)) for filename, line in found]


def objects_read() -> list[Any]:
    """List the objects whose attributes or items the trace has looked at."""
    return list(_trace_output().side_effects.keepalive)


def methods_read() -> set[tuple[type, str]]:
    """Name the methods and properties that the trace ran, for each class that has them."""
    traced = set(_trace_output().tracing_context.traced_code)
    kinds = {kind for each in objects_read() for kind in type(each).__mro__}
    own = [(k, name) for k in kinds for name, each in vars(k).items() if code_of(each) in traced]
    return {(kind, name) for base, name in own for kind in kinds if base in kind.__mro__}


def code_of(member: Any) -> types.CodeType | None:
    """Return the code of a method of any kind, or of a property."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, staticmethod | classmethod | types.MethodType):
        member = member.__func__
    return member.__code__ if isinstance(member, types.FunctionType) else None


def paths_read() -> list[str]:
    """List the guarded values, each as an expression such as `L['stage'].groups[0]['eps']`."""
    return [guard.name for guard in _trace_output().guards]


def objects_changed() -> list[tuple[Any, list[str]]]:
    """List the older objects that the trace changes, each with the attributes that it assigns."""
    effects = _trace_output().side_effects
    tracked = [(each, effects.id_to_variable.get(id(each))) for each in effects.keepalive]
    return [
        (each, list(effects.store_attr_mutations.get(variable, ())))
        for each, variable in tracked
        if variable is not None and variable.source and effects.is_modified(variable)
    ]


def _locating_kept_tensors() -> AbstractContextManager[Any]:
    """Blame the line that made a tensor which outlives the backward pass, and not that pass."""
    from torch._dynamo.exc import RestartAnalysis, Unsupported
    from torch._dynamo.output_graph import OutputGraph

    def check(usual: Callable[..., None], output: Any, results: Any, tx: Any) -> None:
        try:
            usual(output, results, tx)
        except RestartAnalysis:
            names = getattr(tx.speculation_log, "autograd_grad_leaked_tensors", ())
            if not (kept := [node for node in output.graph.nodes if node.name in names]):
                raise
            error: Any = Unsupported("autograd.grad consumed returned tensor's grad_fn")
            error.real_stack = StackSummary(FrameSummary(*at, "") for at in places_of(kept[0]))
            raise error from None

    name = "_validate_outputs_safe_for_autograd_nodes"
    if not (compile_time.may_patch() and hasattr(OutputGraph, name)):
        return nullcontext()
    return compile_time.patched(OutputGraph, name, partial(partial, check))


def _tracing_cross_entropy() -> AbstractContextManager[Any]:
    """Trace an `nn.CrossEntropyLoss` that `forward` builds, as Hugging Face's do, like any call.

    Dynamo writes that one straight into its graph, unseen by the function mode that counts targets.
    On an untested torch, verification finds the difference.
    """
    from torch._dynamo.variables import UserDefinedClassVariable, UserFunctionVariable

    def construct(_: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        return UserFunctionVariable(cast(Any, _cross_entropy)).call_function(tx, args, kwargs)

    if not compile_time.may_patch():
        return nullcontext()
    return patch.object(UserDefinedClassVariable, "_call_cross_entropy_loss", construct)


def _cross_entropy(*options: Any, **named: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """The class takes its options in the same order as the function."""
    return lambda input, target: torch.nn.functional.cross_entropy(input, target, *options, **named)
