"""A loop over time that is traced as one operation, and that Inductor compiles with one body.

torch's own `scan` copies each sequence to run backwards, and has no kernel of its own for a compile
without rewrites to call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from treadle.compile.internals import compiler, loops
from treadle.compile.kernels.fx_helpers import add_call, size_of

aten = torch.ops.aten
# The next state, and what a step emits.
Stepped = tuple[list[Tensor], list[Tensor]]
# Multiplications in a step that take no longer than its threads would wait for each other.
SERIAL = 2**21
_STEPS: dict[str, Callable[..., Stepped]] = {}
_MASKED = " with a mask"


def step(function: Callable[..., Stepped]) -> Callable[..., Stepped]:
    """Let `scan` find a function of the state, an item of each sequence, and the constants."""
    _STEPS[function.__name__] = function
    return function


def scan(
    name: str,
    state: Sequence[Tensor],
    sequences: Sequence[Tensor],
    constants: Sequence[Tensor],
    reverse: bool,
    present: Tensor | None = None,
) -> Stepped:
    """Return the last state, and what a step emitted, stacked in the order of the sequences.

    Where `present`, of `(steps, samples, 1)`, is false, a sample keeps its state and emits zeros.
    """
    if present is not None:
        name, sequences = name + _MASKED, [*sequences, present]
    found = _scan(name, [each.contiguous() for each in state], sequences, constants, reverse)
    return found[: len(state)], found[len(state) :]


def _take_step(name: str, state: Any, items: Any, constants: Any) -> Stepped:
    if not name.endswith(_MASKED):
        return _STEPS[name](*state, *items, *constants)
    *items, present = items
    new, emitted = _take_step(name.removesuffix(_MASKED), state, items, constants)
    new = [torch.where(present, *pair) for pair in zip(new, state, strict=True)]
    return new, [each.masked_fill(~present, 0) for each in emitted]


@torch.library.custom_op("treadle::scan", mutates_args=())
def _scan(
    name: str, state: list[Tensor], sequences: list[Tensor], constants: list[Tensor], reverse: bool
) -> list[Tensor]:
    order, emitted = -1 if reverse else 1, []
    for items in list(zip(*sequences, strict=True))[::order]:
        state, outputs = _take_step(name, state, items, constants)
        emitted.append(outputs)
    stacked = map(torch.stack, zip(*emitted[::order], strict=True))
    return [each.contiguous() for each in (*state, *stacked)]


@_scan.register_fake
def _example(
    name: str, state: list[Tensor], sequences: list[Tensor], constants: list[Tensor], reverse: bool
) -> list[Tensor]:
    _, outputs = _take_step(name, state, [each[0] for each in sequences], constants)
    stacked = [each.new_empty(*sequences[0].shape[:2], each.shape[1]) for each in outputs]
    return [*(each.new_empty(each.shape) for each in state), *stacked]


def make_loops(graph: fx.Graph, rewrite: Callable[[fx.Graph], None]) -> None:
    """Turn each scan into a `while_loop`, and pass its body to `rewrite`.

    It comes after the passes that take a graph to be free of mutation.
    """
    for node in graph.find_nodes(op="call_function", target=torch.ops.treadle.scan.default):
        with graph.inserting_before(node):
            _make_loop(graph, node, rewrite)


def _make_loop(graph: fx.Graph, node: Any, rewrite: Callable[[fx.Graph], None]) -> None:
    name, state, sequences, constants, reverse = node.args
    # Only what is read later is stored, so evaluation saves nothing for a backward pass.
    read = sorted({user.args[1] for user in node.users if user.args[1] >= len(state)})
    stores = []
    for at in read:
        like = node.meta["val"][at]
        shape = [size_of(graph, sequences[0], 0), size_of(graph, sequences[0], 1), like.shape[2]]
        stores.append(add_call(graph, aten.empty.memory_format, shape, dtype=like.dtype))
    count = add_call(graph, aten.full.default, [1], 0, dtype=torch.int64)
    carried, fixed = (count, *state, *stores), (*sequences, *constants)
    sizes = _symbols(graph, sequences[0])

    def condition(count: Tensor, *rest: Any) -> Tensor:
        return count[0] < rest[len(carried) - 1].shape[0]

    def body(count: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        given = iter(rest)
        old, stored, read_from, same = (
            [next(given) for _ in each] for each in (state, stores, sequences, constants)
        )
        place = read_from[0].shape[0] - 1 - count if reverse else count
        items = [loops.read(each, place) for each in read_from]
        new, outputs = _take_step(name, old, items, same)
        for store, at in zip(stored, read, strict=True):
            loops.write(store, place, outputs[at - len(state)])
        return count + 1, *new, *stored

    examples = [each.meta["val"] for each in carried + fixed + sizes]
    parts = [loops.traced(function, examples) for function in (condition, body)]
    rewrite(parts[1].graph)
    work = state[0].meta["val"].shape[0] * constants[0].meta["val"].numel()
    parts[1].meta["serial"] = compiler.usual_size(work) <= SERIAL
    for role, part in zip(("condition", "body"), parts, strict=True):
        part.recompile()
        graph.owning_module.add_submodule(f"{node.name}_{role}", part)  # type: ignore[union-attr]
    held = [graph.get_attr(f"{node.name}_{role}") for role in ("condition", "body")]
    loop = graph.call_function(torch.ops.higher_order.while_loop, (*held, carried, fixed + sizes))
    kept = [*range(len(state)), *read]
    loop.meta["val"] = (count.meta["val"], *(node.meta["val"][at] for at in kept))
    for user in list(node.users):
        user.args = (loop, 1 + kept.index(user.args[1]))
    graph.erase_node(node)


def _symbols(graph: fx.Graph, sequence: fx.Node) -> tuple[fx.Node, ...]:
    """Return the dynamic sizes, which a loop's body must be given too."""
    own = [each for dim in (0, 1) if isinstance(each := size_of(graph, sequence, dim), fx.Node)]
    inputs = graph.find_nodes(op="placeholder")
    sizes = [each for each in inputs if isinstance(each.meta.get("val"), torch.SymInt)]
    found = {each.meta["val"].node.expr: each for each in own + sizes}
    return tuple(each for expression, each in found.items() if expression.is_Symbol)
