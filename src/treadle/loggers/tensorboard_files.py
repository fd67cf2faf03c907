"""Log to TensorBoard's event files."""

import io
import json
import struct
import textwrap
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from treadle.checkpoint.files import PathLike
from treadle.extras import require
from treadle.loggers.entries import Entry, Picture
from treadle.loggers.files import FileLogger, Record
from treadle.metrics.histograms import PooledHistogram
from treadle.protocols import TrainerView

# Around each event are its length with a checksum, and its own checksum.
HEAD, TAIL = 12, 4


class TensorBoardLogger(FileLogger):
    """Write scalars, histograms, images, text and the settings for TensorBoard.

    Args:
        path: The folder. By default, `tensorboard` in the run folder.
        interval, log_every: As for `td.Logger`.

    >>> import tempfile, torch, treadle as td
    >>> with tempfile.TemporaryDirectory() as folder:  # Then: tensorboard --logdir FOLDER
    ...     logger = td.TensorBoardLogger(folder)
    ...     trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks=[logger])
    ...     _ = trainer.fit((torch.ones(8, 1), torch.ones(8, 1)), progress=False)
    """

    default_name = "tensorboard"

    def __init__(
        self, path: PathLike | None = None, *, interval: int = 50, log_every: int | None = None
    ) -> None:
        require("tensorboard", "TensorBoardLogger")
        super().__init__(path, interval=interval, log_every=log_every)
        self._file: Path | None = None

    def files(self) -> list[Path]:
        return sorted(self.path.glob("events.out.tfevents.*.treadle"))

    def records(self, data: bytes) -> Iterator[Record]:
        from tensorboard.compat.proto.event_pb2 import Event

        start = 0
        while start + HEAD <= len(data):
            (length,) = struct.unpack_from("<Q", data, start)
            end = start + HEAD + length + TAIL
            if not length or end > len(data):
                return
            event = Event.FromString(data[start + HEAD : end - TAIL])
            yield Record(event.step, [value.tag for value in event.summary.value], data[start:end])
            start = end

    def open(self, trainer: TrainerView) -> None:
        self._file = None
        super().open(trainer)

    def rewind(self, step: int) -> None:
        # A TensorBoard that is watching never reads a file twice. A new one makes it purge.
        super().rewind(step)
        self._file = None
        self._add([{"step": step + 1, "session_log": {"status": "START"}}], step)

    def write(self, entries: list[Entry]) -> None:
        events = [
            {"step": step, "summary": {"value": [_value(entry) for entry in group]}}
            for step, group in groupby(entries, lambda entry: entry.step)
        ]
        self._add(events, entries[-1].step)

    def _add(self, events: list[dict[str, Any]], step: int) -> None:
        # torch's SummaryWriter would add a thread, whose failures and delays cannot be seen.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        now, file, buffer = time.time(), self._file, io.BytesIO()
        if file is None:
            file = self.path / f"events.out.tfevents.{int(now)}.{len(self.files()):06}.treadle"
            events = [{"file_version": "brain.Event:2"}, *events]
        writer = RecordWriter(buffer)
        for event in events:
            writer.write(Event(wall_time=now, **event).SerializeToString())
        self.append(file, buffer.getvalue(), step)
        self._file = file


def _value(entry: Entry) -> dict[str, Any]:
    _, tag, value = entry
    if isinstance(value, float):
        return {"tag": tag, "simple_value": value}
    if isinstance(value, Picture):
        size = {"width": value.width, "height": value.height, "colorspace": 4}
        return {"tag": tag, "image": size | {"encoded_image_string": value.png}}
    if isinstance(value, PooledHistogram):
        return {"tag": tag, "histo": _histogram(value)}
    text = value if isinstance(value, str) else json.dumps(value, indent=2)
    # TensorBoard reads Markdown, which leaves indented lines as they are.
    code = textwrap.indent(text, "    ").encode(errors="backslashreplace")
    return {
        "tag": tag,
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "string_val": [code]},
    }


def _histogram(pooled: PooledHistogram) -> dict[str, Any]:
    if not pooled.count:
        return {}
    return {
        "min": pooled.minimum,
        "max": pooled.maximum,
        "num": pooled.count,
        "sum": pooled.sum,
        "sum_squares": pooled.sum_of_squares,
        "bucket_limit": pooled.edges[1:].tolist(),
        "bucket": pooled.counts.tolist(),
    }
