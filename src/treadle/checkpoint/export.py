"""Export a model for serving without its Python code."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.checkpoint import files
from treadle.checkpoint.files import PathLike
from treadle.checkpoint.weights import check_model
from treadle.errors import ModelError, SettingError
from treadle.extras import require
from treadle.internals.switching import in_eval_mode
from treadle.nested import leaves, map_leaves


def export(model: nn.Module, example: Any, path: PathLike) -> Path:
    """Write `model`, in eval mode, as a program that takes batches of any size.

    Args:
        model: The model. Its modes are put back afterwards.
        example: A batch of inputs: a tensor, a tuple of positional arguments or a dict of keyword
            arguments. Tensors whose first axis is as long as the first one's hold the batch.
        path: Ends in `.pt2`, for `torch.export.load`, or in `.onnx`. A file there is replaced
            once the new one is complete.

    Returns:
        The path of the file.

    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = export(nn.Linear(3, 2), torch.zeros(1, 3), f"{folder}/model.pt2")
    ...     torch.export.load(path).module()(torch.zeros(5, 3)).shape
    torch.Size([5, 2])
    """
    check_model(model)
    path = files.as_path(path)
    if path.suffix not in (".pt2", ".onnx"):
        raise SettingError(f"path must end in .pt2 or .onnx, but is {str(path)!r}.")
    if path.suffix == ".onnx":
        require("onnx", "Exporting to ONNX")

    with in_eval_mode(model):  # The program shares the weights, so it is saved in this mode too.
        _write(_trace(model, _prepare(model, example), path.suffix), path)
    return path


def _write(program: Any, path: Path) -> None:
    with files.reporting("write", path):
        files.make_folder(path.parent)
        # A folder, since ONNX puts weights above 2 GB in a second file, named after the first.
        with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as folder:
            draft = Path(folder, path.name)
            if path.suffix == ".onnx":
                program.save(draft)
            else:
                with draft.open("wb") as file:
                    torch.export.save(program, file)
            for written in sorted(draft.parent.iterdir(), reverse=True):  # The model goes last.
                files.flush(written)
                written.replace(path.with_name(written.name))
        files.flush(path.parent)


def _prepare(model: nn.Module, example: Any) -> Any:
    """Return the example as tensors of the model's device and floating type."""
    floats = [tensor for tensor in model.parameters() if tensor.is_floating_point()]

    def convert(value: Any) -> Tensor:
        # A copy, since a tensor passed twice would be traced as one input.
        tensor = torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value.clone())
        if not floats:
            return tensor
        return tensor.to(floats[0] if tensor.is_floating_point() else floats[0].device)

    return map_leaves(convert, example, (Tensor, np.ndarray))


def _trace(model: nn.Module, example: Any, suffix: str) -> Any:
    rows = next((len(tensor) for tensor in leaves(example) if tensor.ndim), 0)
    if not rows:
        raise SettingError(
            "example must be a tensor, or a tuple or dict of them, with at least one row; "
            f"this {type(example).__name__} has none."
        )
    shapes = torch.export.ShapesCollection()

    def free_batch_axis(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] == (rows,):
            # Tracing takes a length of one for a constant.
            tensor = torch.cat([tensor, tensor]) if rows == 1 else tensor
            shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
        return tensor

    example = map_leaves(free_batch_axis, example)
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
        raise ModelError(
            f"The model cannot be exported to {suffix} for batches of any size: {error}"
        ) from error
    program.example_inputs = None  # They would carry the user's data into the file.
    return program
