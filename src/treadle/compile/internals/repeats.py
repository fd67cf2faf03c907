"""Find what repeats in Dynamo's graph, and compile it once: blocks, and loops over parameters.

A call of a module only proposes a block. Two blocks are the same if their operations, constants,
wiring and inputs' layouts are.
"""

import hashlib
import logging
import operator
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor.fx_passes import post_grad

from treadle.compile.internals import flat_loops, subroutines
from treadle.compile.internals.compile_time import patched
from treadle.compile.internals.flat_loops import call_in_place
from treadle.compile.internals.shared_blocks import Block, call_block, known_size
from treadle.compile.internals.subroutines import is_plain, is_size, layout, library, value_of
from treadle.internals import for_each

# A block is shared if it has so many operations, and if that spares the compiler so many.
FEWEST_OPERATIONS, FEWEST_SPARED = 8, 16
# A convolution's layout must pass from block to block. `as_strided` sees an input's offset.
_NOT_SHARED = ("conv", "as_strided", "hook", "grad")
_STAND_INS = (call_block, known_size, flat_loops.flat_loop)
log = logging.getLogger("treadle")


def compile_once(
    compile: Callable[[], Any], module: fx.GraphModule, decompositions: dict[Any, Any]
) -> Any:
    """Call `compile` while `module` holds subroutines in place of its repeats, if that works."""
    original = module.graph
    cacheable = {f"{each.__module__}.{each.__name__}": "" for each in _STAND_INS}
    cacheable |= torch._inductor.config.unsafe_marked_cacheable_functions
    with (
        subroutines.collecting(decompositions) as used,
        patched(post_grad, "decompose_auto_functionalized", partial(partial, call_in_place)),
        torch._inductor.config.patch(unsafe_marked_cacheable_functions=cacheable),
    ):
        try:
            module.graph = _outlined(original)
            return compile()
        except Exception as error:
            if isinstance(error, torch._dynamo.exc.RestartAnalysis) or not used.memo:
                raise
            log.info("treadle: compiling again without subroutines", exc_info=True)
        finally:
            module.graph = original
    return compile()


def repeated_blocks(graph: fx.Graph) -> dict[str, list[Block]]:
    """Return the blocks that are worth sharing, by a hash of their content. None overlap."""
    # A second backward pass may ask for the gradient of a value inside a block.
    if len(graph.find_nodes(op="call_function", target=torch.autograd.grad)) > 1:
        return {}
    nodes = [node for node in graph.nodes if node.op != "placeholder" and not is_size(node)]
    calls = defaultdict(list)
    for at, node in enumerate(nodes):
        for call in (node.meta.get("nn_module_stack") or {}).items():
            calls[call].append(at)
    alike = defaultdict(list)
    for first, last in dict.fromkeys((places[0], places[-1]) for places in calls.values()):
        block = _block(nodes[first : last + 1]) if last - first >= FEWEST_OPERATIONS - 1 else None
        if block is not None:
            alike[_content(block)].append(block)

    def spared(blocks: list[Block]) -> int:
        return sum(len(block.nodes) for block in blocks[1:])

    chosen: dict[str, list[Block]] = {}
    taken: set[fx.Node] = set()
    for content, blocks in sorted(alike.items(), key=lambda item: -spared(item[1])):
        free = [block for block in blocks if taken.isdisjoint(block.nodes)]
        if spared(free) >= FEWEST_SPARED:
            chosen[content] = free
            taken.update(*(block.nodes for block in free))
    return chosen


def _block(nodes: list[fx.Node]) -> Block | None:
    """Return these operations as a function of tensors, if they are one."""
    inside = set(nodes)
    read = dict.fromkeys(each for node in nodes for each in node.all_input_nodes)
    inputs = [node for node in read if node not in inside and not is_size(node)]
    outputs = [n for n in nodes if any(u not in inside and not is_size(u) for u in n.users)]
    plain = all(is_plain(value_of(node)) for node in (*inputs, *outputs))
    suits = inputs and outputs and plain and all(map(_may_be_shared, nodes))
    return Block(nodes, inputs, outputs) if suits else None


def _may_be_shared(node: fx.Node) -> bool:
    """Refuse what has an effect on no tensor, such as a change of mode, or is not torch's own."""
    value, name = value_of(node), getattr(node.target, "__name__", str(node.target))
    try:  # Its name must say what it does, as for torch's cache.
        if getattr(torch.Tensor, name, None) is not node.target:
            autograd_cache.check_node_safe(node)
    except autograd_cache.BypassAOTAutogradCache:
        return False
    values = value if isinstance(value, tuple | list) else [value]
    made = [each for each in values if each is not None]
    on_tensors = all(map(is_plain, made)) and (bool(made) or node.target is operator.setitem)
    is_call = node.op in ("call_function", "call_method")
    return is_call and on_tensors and not any(word in name for word in _NOT_SHARED)


def _content(block: Block) -> str:
    places = {node: at for at, node in enumerate([*block.inputs, *block.nodes])}

    def refer(node: fx.Node) -> Any:
        return ("node", places[node]) if node in places else ("size", value_of(node))

    content = (
        [(layout(value_of(node)), value_of(node).requires_grad) for node in block.inputs],
        [
            (node.op, node._pretty_print_target(node.target), fx.map_arg(node.args, refer))
            for node in block.nodes
        ],
        [fx.map_arg(node.kwargs, refer) for node in block.nodes],
        [places[node] for node in block.outputs],
    )
    return hashlib.sha256(repr(content).encode()).hexdigest()


def _outlined(original: fx.Graph) -> fx.Graph:
    """Return a copy of a graph, with a call in place of each repeat."""
    ends: dict[fx.Node, tuple[str, Block]] = {}
    for content, blocks in repeated_blocks(original).items():
        library().memo[content] = blocks[0]
        ends |= {block.nodes[-1]: (content, block) for block in blocks}
    hidden = {node for _, block in ends.values() for node in block.nodes}
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:  # A size that was read inside a block.
            library().memo[name := repr(value_of(node))] = value_of(node)
            copies[node] = graph.call_function(known_size, (name,))
        return copies[node]

    sizes = [node for node in original.find_nodes(op="placeholder") if is_size(node)]
    for node in original.nodes:
        if node in ends:
            content, block = ends[node]
            given = [[*map(copy_of, each)] for each in (block.inputs, sizes)]
            call = graph.call_function(call_block, (content, *given))
            for at, output in enumerate(block.outputs):
                copies[output] = graph.call_function(operator.getitem, (call, at))
                copies[output].meta = dict(output.meta)
        elif node in hidden or (is_size(node) and not hidden.isdisjoint(node.all_input_nodes)):
            hidden.add(node)
        else:
            copy = copies[node] = graph.node_copy(node, copy_of)
            if hasattr(node, "_dynamo_source"):
                copy._dynamo_source = node._dynamo_source
    for node in graph.find_nodes(op="call_function", target=for_each.OPERATION):
        flat_loops.replace_loop(node)
    return graph
