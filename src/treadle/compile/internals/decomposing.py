"""The private names of torch that decompositions and passes need to choose layouts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from treadle.compile.internals.compile_time import patched

_PREFERENCE = "treadle_channels_last"


def traced_whole(operation: Any, *arguments: Any) -> Any:
    """Put an operator into the graph as it is, without decomposing it."""
    from torch.fx.experimental.proxy_tensor import decompose, get_proxy_mode

    with decompose({}) if get_proxy_mode() else nullcontext():
        return operation(*arguments)


def with_kernel(operation: Any) -> Any:
    """Return an operator that Inductor always decomposes, once it can call torch's kernel too."""
    from torch._inductor.lowering import lowerings, make_fallback

    if operation not in lowerings:
        make_fallback(operation, warn=False, override_decomp=True)
    return operation


def example_of(operation: Any, *arguments: Any) -> Any:
    """Return an operator's result, for its sizes and layout, and leave it out of the graph."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    with disable_proxy_modes_tracing():
        return operation(*arguments)


def saved_for_backward(output: Any) -> list[int]:
    """Return the places of the outputs that only the backward graph reads, in whatever layout."""
    places = range(len(output.args[0]))
    visible = output.meta.get("user_visible_output_idxs", places)
    return [place for place in places if place not in visible]


def prefer_channels_last(node: Any) -> None:
    """Have Inductor lay a result out channels-last, if it stores it, under `layout_patches`."""
    node.meta[_PREFERENCE] = True


@contextmanager
def layout_patches() -> Iterator[None]:
    """Have Inductor heed `prefer_channels_last`, and compare dynamic strides without dividing."""
    from torch._inductor.graph import GraphLowering
    from torch._inductor.ir import Layout

    with ExitStack() as stack:
        stack.enter_context(patched(GraphLowering, "run_node", lambda usual: partial(_run, usual)))
        if hasattr(Layout, name := "_stride_expr_ge_or_false"):  # Older torch goes by examples.
            stack.enter_context(patched(Layout, name, lambda usual: partial(_no_less, usual)))
        yield


def _run(usual: Any, lowering: Any, node: Any) -> Any:
    """Settle layouts at once: Inductor takes an open one for contiguous, and later ones follow."""
    from torch._inductor import ir

    result = usual(lowering, node)
    boxes = {each: lowering.env.get(each) for each in node.all_input_nodes} | {node: result}
    for each, box in boxes.items():
        storage = getattr(box, "data", None) if _PREFERENCE in each.meta else None
        buffer = storage.data if isinstance(storage, ir.StorageBox) else None
        if isinstance(buffer, ir.ComputedBuffer) and isinstance(buffer.layout, ir.FlexibleLayout):
            buffer.freeze_layout_with_fill_order([1, *range(len(buffer.get_size()) - 1, 1, -1), 0])
    return result


def _no_less(usual: Any, left: Any, right: Any) -> bool:
    """Inductor's remainder by a larger stride fails for the sizes that a strided layer leaves."""
    from sympy import Lt
    from torch._inductor.virtualized import V

    return not V.graph.sizevars.guard_or_false(Lt(left, right)) and usual(left, right)
