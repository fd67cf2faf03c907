"""Choose the logged images that the report shows."""

import base64
import io
from contextlib import suppress
from pathlib import Path

from PIL import Image

from treadle.loggers.images import FOLDER, stored_images
from treadle.report.record import RunRecord

LONGEST_SIDE = 800  # Pixels. The page holds its images, so larger ones are shrunk.


def logged_images(run: RunRecord) -> dict[str, list[tuple[int, str]]]:
    """Return the step and data URL of each name's first, middle and latest image."""
    shown: dict[str, list[tuple[int, str]]] = {}
    for file in run.storage.list(run.path / FOLDER):
        run.storage.fetch(file)
    for name, stored in stored_images(run.path, run.step).items():
        for step, file in sorted({stored[0], stored[len(stored) // 2], stored[-1]}):
            with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
                source = _data_url(file)  # A damaged file costs only itself.
                shown.setdefault(name, []).append((step, source))
    return shown


def _data_url(file: Path) -> str:
    buffer = io.BytesIO()
    with Image.open(file, formats=["png"]) as image:
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        image.save(buffer, format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
