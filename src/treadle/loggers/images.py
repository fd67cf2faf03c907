"""Turn tensors, arrays, PIL images and figures into PNG, and keep those in the run folder."""

import io
import logging
import math
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from treadle.checkpoint.files import replacing
from treadle.errors import SettingError

FOLDER = "images"
LAYOUTS = ("HW", "CHW", "HWC", "NHW", "NCHW", "NHWC")
CHANNELS = (1, 3, 4)
GAP = 2  # Pixels between the images of a grid.
log = logging.getLogger("treadle")


def to_image(
    values: Any, layout: str | None = None, *, value_range: tuple[float, float] | None = None
) -> Image.Image:
    """Return a tensor or an array as a PIL image, for `trainer.log`. A batch becomes a grid.

    Args:
        values: One image or a batch, with 1, 3 or 4 channels.
        layout: `"HW"`, `"CHW"`, `"HWC"`, `"NHW"`, `"NCHW"` or `"NHWC"`. It is needed for `"NHW"`,
            and where both the first and the last axis could be the channels.
        value_range: The values of black and of white; those outside are clamped. By default 0 to
            255 for integers, and 0 to 1 otherwise.

    `trainer.log` needs no conversion for `CHW`, `HWC`, `NCHW` or `NHWC` with sides above 4, in
    `uint8`, `bool` or floats from 0 to 1, or for a list of such tensors. Those shapes with other
    values are logged as a histogram, with a warning. A task's logs are pooled, so they cannot be
    images.

    A run stores each image as `images/<step>-<name>.png`, even without a logger. After `reset` or a
    resume, it stays until one of the same name and step replaces it.

    >>> to_image(torch.randn(4, 3, 8, 8), value_range=(-1, 1)).size
    (18, 18)
    """
    pixels = values.detach().cpu() if isinstance(values, Tensor) else torch.tensor(np.array(values))
    shape = tuple(pixels.shape)
    fitting = [each for each in ([layout] if layout else _layouts(shape)) if _fits(each, shape)]
    if len(fitting) != 1 or not pixels.numel():
        raise SettingError(
            f"The shape {shape} with layout={layout!r} is not clearly that of an image or a batch "
            f"with 1, 3 or 4 channels. Pass the layout: one of {', '.join(LAYOUTS)}."
        )
    whole = not (pixels.is_floating_point() or pixels.dtype == torch.bool)
    low, high = (0, 255 if whole else 1) if value_range is None else map(float, value_range)
    if not low < high:
        raise SettingError(f"value_range={value_range!r} must be (low, high), with low below high.")
    scaled = ((pixels.float() - low) / (high - low)).nan_to_num().clamp(0, 1)
    absent = [axis for axis in "NC" if axis not in fitting[0]]
    axes = [*fitting[0], *absent]
    batch = scaled.reshape(*shape, *[1] * len(absent)).permute([axes.index(a) for a in "NHWC"])
    return Image.fromarray(_grid((batch * 255).round().byte()).squeeze(2).numpy())


def _fits(layout: str, shape: tuple[int, ...]) -> bool:
    known = layout in LAYOUTS and len(layout) == len(shape)
    return known and ("C" not in layout or shape[layout.index("C")] in CHANNELS)


def _layouts(shape: tuple[int, ...]) -> list[str]:
    return [each for each in LAYOUTS if each != "NHW" and _fits(each, shape)]


def _grid(batch: Tensor) -> Tensor:
    count, height, width, channels = batch.shape
    across, high, wide = math.ceil(math.sqrt(count)), height + GAP, width + GAP
    grid = batch.new_zeros(math.ceil(count / across) * high - GAP, across * wide - GAP, channels)
    for index, image in enumerate(batch):
        top, left = index // across * high, index % across * wide
        grid[top : top + height, left : left + width] = image
    return grid


def png_of(name: str, value: Any) -> bytes | None:
    """Return a logged value as PNG, or None if it is not an image."""
    listed = isinstance(value, list | tuple) and all(isinstance(each, Tensor) for each in value)
    if listed and len({each.shape for each in value}) == 1 and value[0].ndim == 3:
        value = torch.stack(value)
    if isinstance(value, Tensor | np.ndarray) and _is_image(name, value):
        value = to_image(value)
    elif isinstance(value, Image.Image) and value.mode == "F" and np.asarray(value).max() <= 1:
        value = to_image(value, "HW")  # PIL would take the values for 0 to 255.
    buffer = io.BytesIO()
    if hasattr(value, "savefig"):
        value.savefig(buffer, format="png")
    elif isinstance(value, Image.Image):
        storable = value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (value if storable else value.convert("RGB")).save(buffer, format="png")
    return buffer.getvalue() or None


def _is_image(name: str, values: Any) -> bool:
    """Any other array is a histogram, so both the shape and the values must be an image's."""
    layouts = _layouts(shape := tuple(values.shape))
    if values.ndim < 3 or len(layouts) != 1 or 0 in shape:
        return False
    if min(shape[layouts[0].index(axis)] for axis in "HW") <= max(CHANNELS):
        return False
    kind = str(values.dtype).removeprefix("torch.")
    if kind in ("uint8", "bool") or ("float" in kind and values.min() >= 0 and values.max() <= 1):
        return True
    _ask_once(name)
    return False


@cache
def _ask_once(name: str) -> None:
    log.warning(
        "treadle: %r has the shape of an image, but is neither uint8 nor floats from 0 to 1, so "
        "it is logged as a histogram. Log td.to_image(x, value_range=...) or td.Histogram(x).",
        name,
    )


def store_images(run: Path, step: int, name: str, value: Any) -> None:
    """Write the images in a logged value to the run folder. A failure does not end the training."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            store_images(run, step, f"{name}/{key}", item)
        return
    try:
        if png := png_of(name, value):
            with replacing(run / FOLDER / f"{step}-{quote(name, safe='')}.png") as partial:
                partial.write_bytes(png)
    except Exception as error:
        log.warning("treadle: could not store the image %r: %r", name, error)


def stored_images(run: Path, last_step: int) -> dict[str, list[tuple[int, Path]]]:
    """Return the steps and files of each name's images, in order, up to `last_step`."""
    found: dict[str, list[tuple[int, Path]]] = {}
    for file in (run / FOLDER).glob("*.png"):
        parts = re.fullmatch(r"([0-9]+)-(.*)\.png", file.name)
        # A link could put any file of the reader's into a report.
        if parts and int(parts[1]) <= last_step and not file.is_symlink():
            found.setdefault(unquote(parts[2]), []).append((int(parts[1]), file))
    return {name: sorted(found[name]) for name in sorted(found)}
