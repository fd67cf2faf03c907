"""Finding a device's backend, and keeping its code apart in torch's cache."""

import inspect
import sys
from pathlib import Path

import torch

from treadle.compile import backends
from treadle.compile.backends import cpu, inductor


def test_code_for_another_number_of_threads_is_cached_apart(monkeypatch):
    one = inductor.cache_tag()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    assert inductor.cache_tag() != one


def test_an_edit_of_any_kernel_or_backend_changes_the_cache_key(monkeypatch):
    package = Path(backends.__file__).parent.parent
    files = {*package.glob("kernels/*.py"), *package.glob("backends/*.py")}
    files |= set(package.glob("internals/*.py"))
    for table in (cpu.PLAIN, cpu.THREADED, cpu.TUNED, cpu.SMALL):
        functions = [getattr(each, "func", each) for each in table.values()]
        files |= {Path(inspect.getfile(function)) for function in functions}
    source_hash, read = inductor._source_hash.__wrapped__, Path.read_bytes
    before = source_hash()
    for edited in files:
        monkeypatch.setattr(Path, "read_bytes", lambda f, e=edited: read(f) + b"#" * (f == e))
        assert source_hash() != before, edited


def test_one_file_adds_a_device(tmp_path, monkeypatch):
    device = torch.device("hpu")
    assert backends.device_obstacle(device) == "treadle does not compile for hpu devices"
    (tmp_path / "hpu.py").write_text(Path(backends.__file__).with_name("xpu.py").read_text())
    monkeypatch.setattr(backends, "__path__", [*backends.__path__, str(tmp_path)])
    try:
        assert backends.device_obstacle(device) is None
    finally:
        sys.modules.pop("treadle.compile.backends.hpu", None)
