"""An FX pass that keeps convolutions' gradients in channels-last memory."""

import torch
from torch import fx

from treadle.compile.internals import compiler
from treadle.compile.kernels.fx_helpers import add_call

aten = torch.ops.aten


def arrange_gradients(graph: fx.Graph) -> None:
    """Feed each convolution's gradient in channels-last memory.

    Inductor runs the convolutions channels-last, yet stores what their gradients read in the
    model's own layout, and so transposes each activation there and back.
    """
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        images = [image for image in node.args[:2] if isinstance(image, fx.Node)]
        values = [image.meta["val"] for image in images]
        fixed = all(isinstance(size, int) for value in values for size in value.shape)
        if not fixed:
            compiler.keep_eager(node)  # Inductor's own lowering would specialise the sizes.
        # On a GPU, Inductor leaves convolutions of dynamic sizes in the model's layout.
        if values[0].ndim == 4 and (fixed or values[0].is_cpu):
            _feed(graph, node, images, copies)
    # On a CPU the convolution itself would otherwise be given a second copy, in the same layout.
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        image = node.all_input_nodes[0]
        if image in copies and image.meta["val"].is_cpu:
            _feed(graph, node, [image], copies)


def _feed(
    graph: fx.Graph, node: fx.Node, images: list[fx.Node], copies: dict[fx.Node, fx.Node]
) -> None:
    changed = False
    for image in images:
        if _is_channels_last(image):
            continue
        if image not in copies:
            copies[image] = _channels_last(graph, image)
        node.replace_input_with(image, copies[image])
        changed = True
    # What follows still sees the layout that it was traced with. That alone moves no data.
    results = [node] if node.target is aten.convolution.default else list(node.users)
    for result in results if changed else ():
        value = result.meta["val"]
        if value is not None and value.ndim == 4:
            with graph.inserting_after(result):
                same = add_call(
                    graph, aten.clone.default, result, memory_format=compiler.suggest_layout(value)
                )
            for user in [user for user in result.users if user is not same]:
                user.replace_input_with(result, same)


def _is_channels_last(image: fx.Node) -> bool:
    return bool(image.meta["val"].is_contiguous(memory_format=torch.channels_last))


def _channels_last(graph: fx.Graph, image: fx.Node) -> fx.Node:
    """Return the image that this is a copy of, if that is channels-last, or else a new copy."""
    source = image.all_input_nodes[0] if image.target is aten.clone.default else image
    if _is_channels_last(source):
        return source
    with graph.inserting_before(min(image.users) if image.op == "placeholder" else image.next):
        return add_call(graph, aten.clone.default, image, memory_format=torch.channels_last)
