"""Stand-ins for platforms that the tests cannot run on, which enforce those platforms' rules."""

import errno
import fcntl
import os
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MPS = torch.device("mps", 0)
aten = torch.ops.aten


def _tensors(value):
    found = (each for each in tree_leaves(value) if isinstance(each, Tensor))
    return [each for each in found if each.layout == torch.strided]


def on_mps(tensor):
    """Return whether a tensor, which is really on the CPU, counts as on Apple's GPU."""
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "apple", False)


def _place(result, mps):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(result):
            while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                tensor = torch._C._functorch.get_unwrapped(tensor)
            if mps and tensor.dtype in (torch.float64, torch.complex128):
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            tensor.untyped_storage().apple = mps
    return result


class _Devices(TorchFunctionMode):
    """Answers questions about a tensor's device, and takes requests for one."""

    def __init__(self, kernels):
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(getattr(func, "__self__", None), "__name__", None)
        answers = {"device": MPS, "is_mps": True, "is_cpu": False}
        if name in answers and on_mps(args[0]):
            return answers[name]
        if func in (Tensor.numpy, Tensor.__array__) and on_mps(args[0]):
            raise TypeError("can't convert mps:0 device type tensor to numpy")
        if func is Tensor.cpu:
            func, args = Tensor.to, (args[0], "cpu")
        wanted = kwargs.get("device")
        if func is Tensor.to:
            copy = kwargs.pop("copy", False)
            wanted, dtype, _, layout = torch._C._nn._parse_to(*args[1:], **kwargs)
            if args[1:] and isinstance(args[1], Tensor) and on_mps(args[1]):
                wanted = MPS
            moves = wanted is not None and (wanted.type == "mps") != on_mps(args[0])
            args, kwargs = args[:1], {"dtype": dtype, "copy": copy or moves}
            kwargs |= {"memory_format": layout or torch.preserve_format}
        elif func is Tensor.new_tensor and wanted is None and on_mps(args[0]):
            wanted = MPS
        if wanted is None or func is torch._C._nn._parse_to or str(wanted) == "meta":
            return func(*args, **kwargs | ({"device": wanted} if wanted else {}))
        self._kernels.moving = True
        try:
            result = func(*args, **kwargs | {"device": "cpu"})
            mps = torch.device(wanted).type == "mps"
            if func is torch.as_tensor and mps != on_mps(result):
                result = result.clone()
            return _place(result, mps)
        finally:
            self._kernels.moving = False


class _Kernels(TorchDispatchMode):
    """Puts each result where its operands are, and refuses operands on both devices."""

    moving = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = _tensors((args, kwargs))
        result = func(*args, **kwargs or {})
        if self.moving or func is aten.copy_.default or not any(map(on_mps, given)):
            return result
        indexes = "index" in func.name() and on_mps(given[0])  # An index may be on the CPU.
        backward = torch._C._current_autograd_node() is not None  # It sees the real device.
        if not (indexes or backward) and any(each.ndim and not on_mps(each) for each in given):
            raise RuntimeError(f"{func}: expected all tensors to be on the same device")
        return _place(result, True)


@contextmanager
def apple_gpu():
    """Have this thread see an MPS device, which has no float64 and shares no memory with NumPy."""
    generator, kernels = torch.Generator, _Kernels()

    class AnyGenerator(type):
        def __call__(cls, device="cpu"):
            return generator()

        def __instancecheck__(cls, value):
            return isinstance(value, generator)

    state = generator()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
        patch.setattr(torch.accelerator, "current_stream", lambda *_: torch.Stream("cpu"))
        patch.setattr(torch, "Generator", AnyGenerator("Generator", (), {}))
        patch.setattr(torch.mps, "get_rng_state", lambda device: state.get_state())
        patch.setattr(torch.mps, "set_rng_state", lambda new, device: state.set_state(new))
        patch.setattr(torch.mps, "synchronize", lambda: None)
        with kernels, _Devices(kernels):
            yield


class _WindowsOS:
    """The `os` module as treadle's own code finds it on Windows."""

    name = "nt"
    LACKS = ("fork", "setpgrp", "killpg", "getuid", "uname", "sched_getaffinity", "sysconf")
    LACKS += ("pread", "pwrite", "fdatasync", "register_at_fork", "O_DIRECTORY", "O_NOFOLLOW")

    def __getattr__(self, name):
        if name in self.LACKS:
            raise AttributeError(name)
        return getattr(os, name)

    def open(self, path, *arguments, **options):
        if Path(path).is_dir():
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return os.open(path, *arguments, **options)

    def fsync(self, descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")


def _unless_open(change):
    """Windows neither renames nor deletes a file that is open or mapped, nor its folder."""

    def guarded(*paths, **options):
        held = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
        for link in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                held += [str(link.readlink())] if link.is_file() else []
        folder = options.get("dir_fd")
        base = Path.cwd() if folder is None else Path(f"/proc/self/fd/{folder}").readlink()
        for path in (base / each for each in paths):
            if path.suffix != ".lock" and any(f"{each}/".startswith(f"{path}/") for each in held):
                raise PermissionError(errno.EACCES, "The file is in use", str(path))
        return change(*paths, **options)

    return guarded


@contextmanager
def windows():
    """Take away what Windows lacks of POSIX, and add its rules for open files."""
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("treadle") and getattr(module, "os", None) is os:
                patch.setattr(module, "os", _WindowsOS())
        for name in ("SIGCHLD", "SIGKILL", "SIGHUP", "SIGUSR1", "pthread_kill"):
            patch.delattr(signal, name)
        for name in ("replace", "rename", "unlink", "remove"):
            patch.setattr(os, name, _unless_open(getattr(os, name)))
        yield
