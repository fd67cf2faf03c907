"""A fit leaves the process as it found it."""

import subprocess
import sys
from pathlib import Path

import pytest

# In a process of its own, since an earlier test's fit would hide whatever is done only once.
SCRIPT = """
import gc, logging, os, random, signal, sys, threading, warnings
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

# torch's own first compile, vmap and optimizer register kernels, loggers and filters.
torch.compile(lambda x: x @ x)(torch.ones(3, 3))
torch.vmap(torch.sin)(torch.ones(3))
torch.optim.SGD([torch.ones(1)]).step()
from torch._inductor import lowering
from torch._inductor.codegen import common


def settings():
    modules = [each for name, each in list(sys.modules.items()) if name.split(".")[0] == "torch"]
    owners = modules + [c for m in modules for c in vars(m).values() if type(c) is type]
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    names = torch._C._dispatch_get_all_op_names()
    attention = torch.ops.aten.scaled_dot_product_attention.default
    return {
        "functions": {
            (id(owner), name): value for owner in owners for name, value in vars(owner).items()
            if type(value).__name__ in ("function", "staticmethod", "partial")
        },
        "config": {
            (m.__name__, name): sorted(map(repr, value)) if type(value) is set else repr(value)
            for m in modules if "ConfigModule" in type(m).__name__
            for name, value in m.get_config_copy().items()
        },
        "dispatcher": {name: torch._C._dispatch_dump(name) for name in names if "aten::" in name},
        "lowerings": dict(lowering.lowerings),
        "environment": dict(os.environ),
        "loggers": {
            each.name: (each.level, each.propagate, [*each.handlers], [*each.filters])
            for each in loggers if isinstance(each, logging.Logger)
        },
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "other": dict(enumerate([
            torch.get_num_threads(), torch.get_default_dtype(), torch.get_default_device(),
            torch.is_grad_enabled(), torch.is_anomaly_enabled(), torch.is_autocast_enabled("cpu"),
            torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision(),
            torch.backends.mkldnn.enabled, torch.backends.cudnn.benchmark,
            torch.backends.mha.get_fastpath_enabled(), torch.compiler.is_compiling(),
            torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack(),
            (torch.tensor(1e-40) * 1).item(), dict(attention.py_kernels),
            vars(common.device_codegens["cpu"]).copy(),
            [*torch._dynamo.callback_handler.start_callbacks],
            torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate(),
            gc.isenabled(), gc.get_threshold(), sys.getrecursionlimit(), sys.getswitchinterval(),
            sys.excepthook, sys.stdout, sys.gettrace(), os.getcwd(), np.geterr(),
            [*warnings.filters], [t for t in threading.enumerate() if not t.daemon and
                                  not t.name.startswith(("Inductor", "ThreadPoolExecutor"))],
        ])),
    }


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        x = F.dropout(F.max_pool2d(self.linear(x), (2, 1)), 0.1, self.training)
        return F.scaled_dot_product_attention(x, x, x).mean((1, 2))


import treadle as td
from tiered import without_building
from treadle.compile.internals import compiler

data = torch.randn(64, 1, 4, 4), torch.randn(64, 4)
models, members = [Net(), Net()], [nn.Linear(4, 4), nn.Linear(4, 4)]
sys.setrecursionlimit(1000)
before = settings()
for model, compile in zip(models, (False, True)):
    trainer = td.Trainer(model, F.mse_loss, compile=compile, seed=0)
    trainer.fit(data, data, batch_size=16, progress=False)
assert trainer.explain().startswith("whole"), trainer.explain()
compiler.inductor = without_building  # It is quicker.
ensemble = td.Ensemble(members, F.mse_loss, compile=True, seed=0)
ensemble.fit((data[1], data[1]), batch_size=16, progress=False)
after = settings()

inductors = "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"  # Set when any C++ kernel is loaded.
# Imports may add functions, settings and loggers, but no variable to the environment.
changes = [
    f"{kind} {key}: {value!s:.200} became {after[kind].get(key)!s:.300}"
    for kind, values in before.items() for key, value in values.items()
    if after[kind].get(key) != value and key != inductors
]
changes += after["environment"].keys() - {*before["environment"], inductors}
assert not changes, changes
"""


@pytest.mark.slow
def test_eager_and_compiled_fits_change_no_global_state():
    command, folder = [sys.executable, "-c", SCRIPT], Path(__file__).parent
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
