"""Log to a CSV file."""

import csv
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from treadle.errors import SettingError
from treadle.loggers.entries import Entry, Picture
from treadle.loggers.files import FileLogger, Record
from treadle.metrics.histograms import PooledHistogram

HEADER = b"step,name,value,text\n"
_START = re.compile(rb'(\d+),"((?:[^"]|"")*)",')  # The `csv` module refuses to read a long text.


class CSVLogger(FileLogger):
    """Write a line for each value, with the columns `step`, `name`, `value` and `text`.

    Numbers go in `value`. `text` has strings, JSON for settings and histograms, and for an image
    the path of its PNG file.

    Args:
        path: The file. By default, `logs.csv` in the run folder.
        interval, log_every: As for `td.Logger`.

    A name or string that does not begin with a letter or `{` gets an apostrophe in front, as do
    `true` and `false`, so that a spreadsheet takes none for a formula or a number. Line breaks are
    escaped.

    >>> import tempfile, pandas as pd, torch, treadle as td
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     logger = td.CSVLogger(f"{folder}/logs.csv")
    ...     trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks=[logger])
    ...     _ = trainer.fit((torch.ones(8, 1), torch.ones(8, 1)), epochs=3, progress=False)
    ...     pd.read_csv(logger.path).query("name == 'train_loss'")["step"].tolist()
    [1, 2, 3]
    """

    default_name = "logs.csv"

    def files(self) -> list[Path]:
        if self.path.is_dir():
            raise SettingError(f"{self.path} is a folder. Pass CSVLogger the path of a file.")
        return [self.path] if self.path.exists() else []

    def records(self, data: bytes) -> Iterator[Record]:
        if not HEADER.startswith(data[: len(HEADER)]):
            raise SettingError(f"{self.path} was not written by a CSVLogger. Choose another path.")
        if data.startswith(HEADER):
            yield Record(0, [], HEADER)
        for line in data.split(b"\n")[1:-1]:
            if not (start := _START.match(line)):
                raise SettingError(f"{self.path} was changed by another program. Move it away.")
            yield Record(int(start[1]), [start[2].decode().replace('""', '"')], line + b"\n")

    def holds(self, step: int, name: str) -> bool:
        return super().holds(step, as_text(name))

    def write(self, entries: list[Entry]) -> None:
        lines = io.StringIO()
        writer = csv.writer(lines, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        for entry in entries:
            step, name, value = entry
            cells = (value, "") if isinstance(value, float) else ("", as_text(self._text(entry)))
            writer.writerow([step, as_text(name), *cells])
        header = b"" if self.path.exists() and self.path.stat().st_size else HEADER
        data = lines.getvalue().encode(errors="backslashreplace")
        self.append(self.path, header + data, entries[-1].step)

    def _text(self, entry: Entry) -> str:
        step, name, value = entry
        if isinstance(value, Picture):
            label = re.sub(r"\W", "_", name, flags=re.ASCII)[:80]
            file = f"{self.path.stem}-figures/{step}-{label}-{zlib.crc32(value.png):08x}.png"
            (self.path.parent / file).parent.mkdir(parents=True, exist_ok=True)
            (self.path.parent / file).write_bytes(value.png)
            return file
        if isinstance(value, PooledHistogram):
            value = {"edges": value.edges.tolist(), "counts": value.counts.tolist()}
        return value if isinstance(value, str) else json.dumps(value)


def as_text(text: str) -> str:
    r"""Keep text on one line, and keep a spreadsheet from taking it for a formula or a number.

    >>> as_text("=1+1"), as_text("007"), as_text("two\nlines")
    ("'=1+1", "'007", 'two\\nlines')
    """
    plain = not text or text[0].isalpha() or text[0] == "{"
    mark = "" if plain and text.lower() not in ("true", "false") else "'"
    return mark + text.replace("\n", "\\n").replace("\r", "\\r")
