"""Keep sequences, images and volumes in channels-last memory between convolutions.

A decomposition has its operands stored channels-last, and returns a copy in the layout that torch
promises. Inductor inlines that copy into whatever reads it, so it moves no data.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from treadle.compile.internals import compiler
from treadle.compile.internals.decomposing import prefer_channels_last, saved_for_backward
from treadle.compile.kernels.fx_helpers import add_call, in_memory, stored, surely

aten = torch.ops.aten
Sizes = Sequence[int]

_KERNELS = (
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
)
_RESHAPES = (aten.reshape.default, aten.view.default)
_KEEP_ORDER = (aten.clone.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default)
_WINDOWS = (aten.unfold.default, aten.constant_pad_nd.default)
_KEEP_LAYOUT = (
    aten.cat.default,
    aten.slice.Tensor,
    aten.constant_pad_nd.default,
    aten._unsafe_index.Tensor,
    torch.ops.prims.convert_element_type.default,
)


def pixels(image: Tensor) -> Tensor:
    """Return a tensor with its channels as the last dimension, stored in that order."""
    return stored(image.movedim(1, -1))


def arranged(image: Tensor) -> Tensor:
    """Return the same tensor, stored channels-last."""
    return pixels(image).movedim(-1, 1)


def like(example: Tensor, result: Tensor) -> Tensor:
    """Return a result in the memory format of `example`."""
    return result.clone(memory_format=compiler.suggest_layout(example))


def stay_last(graph: fx.Graph) -> None:
    """Keep channels-last what Inductor stores, concatenates or saves for a backward graph."""
    if not any(map(_is_of_kernel, graph.nodes)):
        return
    images: set[fx.Node] = set()
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if node.target in _RESHAPES and node.args[0] in images and node.meta["val"].ndim == 2:
            _transpose_first(graph, node)
        if not isinstance(value, Tensor) or value.ndim < 3:
            continue
        if surely(value.stride(1) == 1) and surely(value.shape[1] > 1):
            images.add(node)
        elif any(_inherits(node, image) for image in images.intersection(node.all_input_nodes)):
            image = _join_last(graph, node) if node.target is aten.cat.default else node
            prefer_channels_last(image)
            images.add(image)
    output: Any = graph.output_node()
    results = list(output.args[0])
    for at in saved_for_backward(output):
        if results[at] in images and results[at].meta["val"].ndim == 4:
            results[at] = _saved_last(graph, results[at])
    output.update_arg(0, tuple(results))


def _is_of_kernel(node: fx.Node) -> bool:
    """Return whether this is a convolution or a pooling, or a part of its decomposition."""
    # The operator in `meta` may be a copy, which equals no other.
    return node.target in _KERNELS or str(node.meta.get("original_aten")) in map(str, _KERNELS)


def _inherits(node: fx.Node, image: fx.Node) -> bool:
    """Return whether an operation leaves an image's channels as its own second dimension."""
    made, given = node.meta["val"], image.meta["val"]
    if node.target in _KEEP_ORDER:
        return surely(made.shape[1] == given.shape[1])
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (pointwise or node.target in _KEEP_LAYOUT) and made.ndim == given.ndim


def _transpose_first(graph: fx.Graph, flatten: Any) -> None:
    """Store an image in planes before it is flattened, or Inductor would read it cell by cell."""
    image = flatten.args[0]
    if image.meta["val"].is_contiguous() and not surely(image.meta["val"].stride(1) == 1):
        with graph.inserting_before(flatten):
            copy = add_call(graph, aten.clone.default, image, memory_format=torch.contiguous_format)
        flatten.update_arg(0, in_memory(graph, copy))


def _saved_last(graph: fx.Graph, image: fx.Node) -> fx.Node:
    # The backward graph may repeat a strided view, which counts on the traced layout.
    viewed = any(user.target is aten.as_strided.default for user in image.users)
    # It would also take new strides as numbers, and so specialise dynamic sizes.
    if viewed or _is_channels_last(image) or not _is_static(image):
        return image
    with graph.inserting_after(image):
        return add_call(graph, aten.clone.default, image, memory_format=torch.channels_last)


def _join_last(graph: fx.Graph, node: Any) -> fx.Node:
    parts, dim = node.args[0], node.args[1] if len(node.args) > 1 else 0
    value = node.meta["val"]
    if node.kwargs or any(part.meta["val"].ndim != value.ndim for part in parts):
        return node
    order = [0, *range(2, value.ndim), 1]
    with graph.inserting_before(node):
        parts = [add_call(graph, aten.permute.default, part, order) for part in parts]
        joined = add_call(graph, aten.cat.default, parts, order.index(dim % value.ndim))
        back = add_call(graph, aten.permute.default, joined, [*map(order.index, sorted(order))])
        same = add_call(
            graph, aten.clone.default, back, memory_format=compiler.suggest_layout(value)
        )
    node.replace_all_uses_with(same)
    graph.erase_node(node)
    return same


def share_windows(graph: fx.Graph) -> None:
    """Cut an image into windows once, for a convolution and for its weight's gradient."""
    first: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        moves = node.target in (*_WINDOWS, *_KEEP_ORDER, aten.permute.default) or _is_stored(node)
        if moves and _is_of_kernel(node) and not _is_output(node):
            twin = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if twin is not node:
                node.replace_all_uses_with(twin)
                graph.erase_node(node)


def _is_output(node: fx.Node) -> bool:
    """Return whether the graph returns this tensor, or a view of it."""
    views = (user for user in node.users if getattr(user.target, "is_view", False))
    return any(user.op == "output" for user in node.users) or any(map(_is_output, views))


def share_copies(graph: fx.Graph) -> None:
    """Drop each `stored` copy of values that are already in memory in that order."""
    known: dict[tuple[fx.Node, tuple[int, ...]], fx.Node] = {}
    for node in list(graph.nodes):
        copies = _is_stored(node)
        if not (copies or _is_buffer(node)):
            continue
        value = node.meta["val"]
        order = sorted(range(value.ndim), key=lambda dim: -compiler.usual_size(value.stride(dim)))
        if not value.permute(order).is_contiguous():
            continue
        first = known.setdefault(_origin(node.all_input_nodes[0] if copies else node, order), node)
        if copies and first is not node:
            unused = node.all_input_nodes[0]
            node.update_arg(0, first)
            # Inductor would count a dead copy as a reader, and store its source for it.
            while not unused.users and unused.target in (*_KEEP_ORDER, aten.permute.default):
                dead, unused = unused, unused.all_input_nodes[0]
                graph.erase_node(dead)


def _is_stored(node: fx.Node) -> bool:
    if node.target is not aten.as_strided.default or len(node.args) != 3 or node.kwargs:
        return False
    given, made = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return str(given.shape) == str(made.shape) and given.is_contiguous() and made.is_contiguous()


def _is_buffer(node: fx.Node) -> bool:
    """Return whether Inductor surely stores a tensor as its example is stored."""
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    if maker.target is aten.cat.default:
        return bool(node.meta["val"].is_contiguous())
    return maker.target in _KERNELS and isinstance(node.meta.get("val"), Tensor)


def _origin(node: Any, order: Sizes) -> tuple[fx.Node, tuple[int, ...]]:
    """Return the node that this is a copy or a permutation of, and its dimensions in `order`."""

    def long(node: fx.Node) -> list[int]:
        return [dim for dim, size in enumerate(node.meta["val"].shape) if not surely(size == 1)]

    dims = [dim for dim in order if dim in long(node)]
    while True:
        if node.target is aten.permute.default:
            dims = [node.args[1][dim] % len(node.args[1]) for dim in dims]
        elif node.target in _KEEP_ORDER or _is_stored(node):
            dims = [long(node.args[0])[long(node).index(dim)] for dim in dims]
        else:
            return node, tuple(dims)
        node = node.args[0]


def keep_operands(graph: fx.Graph) -> None:
    """Pass the operands of each convolution's gradient to torch as they are stored.

    Inductor would order the images' strides as the weight's, which say nothing where a size is 1.
    """
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        compiler.keep_eager(node)


def _is_static(*tensors: Any) -> bool:
    return all(isinstance(size, int) for each in tensors for size in each.meta["val"].shape)


def arrange_gradients(graph: fx.Graph) -> None:
    """Feed each convolution's gradient in channels-last memory, on an accelerator.

    Inductor runs convolutions of fixed sizes channels-last, yet stores what their gradients read
    in the model's own layout, and so transposes each activation there and back.
    """
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        images = [image for image in node.args[:2] if isinstance(image, fx.Node)]
        if not _is_static(*images):
            compiler.keep_eager(node)  # Inductor's own lowering would specialise the sizes.
        elif images[0].meta["val"].ndim == 4:
            _feed(graph, node, images, copies)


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
    for result in list(node.users) if changed else ():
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
