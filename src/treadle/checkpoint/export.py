"""Export a model for serving without its Python code."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from treadle.checkpoint import files
from treadle.checkpoint.files import PathLike
from treadle.checkpoint.storage.transfers import uploading
from treadle.checkpoint.weights import check_model
from treadle.errors import ModelError, SettingError
from treadle.extras import require
from treadle.internals.switching import in_eval_mode
from treadle.nested import leaves, map_leaves
from treadle.paths import is_url

FreeLengths = bool | Literal["auto"]


def export(
    model: nn.Module, example: Any, path: PathLike, *, free_lengths: FreeLengths = "auto"
) -> Path | str:
    """Write `model`, in eval mode, as a program that takes batches of any size.

    `Trainer.export` also builds in the averaged weights and the transforms that `predict` uses.

    Args:
        model: The model. Its modes are put back afterwards.
        example: A batch of inputs: a tensor, a tuple of positional arguments or a dict of keyword
            arguments. Tensors whose first axis is as long as the first one's hold the batch.
        path: Ends in `.pt2`, for `torch.export.load`, or in `.onnx`. It may be a URL. A file
            there is replaced once the new one is complete.
        free_lengths: Whether the batch's other axes, such as a sequence's length, are dynamic too,
            where the model allows it and the example has more than one element. `"auto"` tries
            that for `.pt2`, which refuses any size that the model would treat differently. ONNX
            has no such checks, so there it must be asked for with `True`.

    Returns:
        The path of the file, or its URL.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = export(nn.Linear(3, 2), torch.zeros(1, 4, 3), f"{folder}/model.pt2")
    ...     torch.export.load(path).module()(torch.zeros(5, 9, 3)).shape
    torch.Size([5, 9, 2])
    """
    check_model(model)
    return write_program(model, _prepare(model, example), path, free_lengths)


def write_program(
    model: nn.Module, example: Any, path: PathLike, free_lengths: FreeLengths
) -> Path | str:
    """Trace `model` on tensors that it takes as they are, and write the program."""
    with uploading(path) as (local, _):
        _write(model, example, local, free_lengths)
    return str(path) if is_url(path) else local


def _write(model: nn.Module, example: Any, path: Path, free_lengths: FreeLengths) -> None:
    if path.suffix not in (".pt2", ".onnx"):
        raise SettingError(f"path must end in .pt2 or .onnx, but is {path.name!r}.")
    if not isinstance(free_lengths, bool) and free_lengths != "auto":
        raise SettingError(f"free_lengths={free_lengths!r} is unknown. Pass True, False or 'auto'.")
    if path.suffix == ".onnx":
        require("onnx", "Exporting to ONNX")

    with in_eval_mode(model):  # The program shares the weights, so it is saved in this mode too.
        program = None
        if free_lengths == "auto" and path.suffix == ".pt2":
            with suppress(ModelError):
                program = _trace(model, example, path.suffix, True)
        program = program or _trace(model, example, path.suffix, free_lengths is True)
        # ONNX puts weights above 2 GB in a second file, named after the first.
        with files.adding_to(path.parent) as draft:
            if path.suffix == ".onnx":
                program.save(draft / path.name)
            else:
                with (draft / path.name).open("wb") as file:
                    torch.export.save(program, file)


def _prepare(model: nn.Module, example: Any) -> Any:
    """Return the example as tensors of the model's device and floating type."""
    floats = [tensor for tensor in model.parameters() if tensor.is_floating_point()]

    def convert(value: Any) -> Tensor:
        tensor = torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)
        if not floats:
            return tensor
        return tensor.to(floats[0] if tensor.is_floating_point() else floats[0].device)

    return map_leaves(convert, example, (Tensor, np.ndarray))


def _trace(model: nn.Module, example: Any, suffix: str, free_lengths: bool) -> Any:
    rows = next((len(tensor) for tensor in leaves(example) if tensor.ndim), 0)
    if not rows:
        raise SettingError(
            "example must be a tensor, or a tuple or dict of them, with at least one row; "
            f"this {type(example).__name__} has none."
        )
    shapes = torch.export.ShapesCollection()

    def free_axes(tensor: Tensor) -> Tensor:
        # A copy, since a tensor passed twice would be traced as one input.
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        if tensor.shape[:1] == (rows,):
            # Tracing takes a length of one for a constant.
            tensor = torch.cat([tensor, tensor]) if rows == 1 else tensor
            others = [at for at in range(1, tensor.ndim) if free_lengths and tensor.shape[at] > 1]
            dim = torch.export.Dim
            shapes[tensor] = {0: dim.DYNAMIC} | dict.fromkeys(others, dim.AUTO)
        return tensor

    example = map_leaves(free_axes, example)
    args: tuple[Any, ...] = example if isinstance(example, tuple) else (example,)
    args, kwargs = ((), dict(example)) if isinstance(example, Mapping) else (args, {})
    try:
        dynamic = shapes.dynamic_shapes(model, args, kwargs)
        if suffix == ".onnx":
            return torch.onnx.export(
                model, args, kwargs=kwargs, dynamic_shapes=dynamic, verbose=False
            )
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic)
    except Exception as error:
        sizes = "size and length" if free_lengths else "size"
        raise ModelError(
            f"The model cannot be exported to {suffix} for batches of any {sizes}: {error}"
        ) from error
    # The user's data stays out of the file. With no example at all, torch would check no guards.
    program.example_inputs = map_leaves(_blank, (args, kwargs))
    return program


def _blank(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(()).expand(tensor.shape)
