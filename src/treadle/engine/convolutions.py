"""Keep Inductor from slowing, or specialising, the gradients of convolutions."""

import torch
from torch import fx

from treadle.engine.graphs import add_call
from treadle.internals import compiler

aten = torch.ops.aten


def arrange_gradients(graph: fx.Graph) -> None:
    """Feed each convolution's gradient in channels-last memory, or leave it to torch's kernel.

    Inductor runs the convolutions channels-last, yet stores what their gradients read in the
    model's own layout, and so transposes each activation there and back.
    """
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        images = [image for image in node.args[:2] if isinstance(image, fx.Node)]
        sizes = [size for image in images for size in image.meta["val"].shape]
        if not all(isinstance(size, int) for size in sizes):
            compiler.keep_eager(node)  # Inductor's own lowering would fix the sizes that vary.
        elif images[0].meta["val"].ndim == 4:
            _feed(graph, node, images, copies)


def _feed(
    graph: fx.Graph, node: fx.Node, images: list[fx.Node], copies: dict[fx.Node, fx.Node]
) -> None:
    changed = False
    for image in images:
        if image.meta["val"].is_contiguous(memory_format=torch.channels_last):
            continue
        if image not in copies:
            is_input = image.op == "placeholder"
            with graph.inserting_before(node) if is_input else graph.inserting_after(image):
                copies[image] = add_call(
                    graph, aten.clone.default, image, memory_format=torch.channels_last
                )
        node.replace_input_with(image, copies[image])
        changed = True
    # What follows still sees the layout that it was traced with. That alone moves no data.
    for result in list(node.users) if changed else ():
        value = result.meta["val"]
        if value is not None and value.ndim == 4:
            with graph.inserting_after(result):
                same = add_call(
                    graph, aten.clone.default, result, memory_format=compiler.suggest_layout(value)
                )
            for user in [user for user in result.users if user is not same]:
                user.replace_input_with(result, same)
