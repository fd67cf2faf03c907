"""Cold compiles of a transformer, by its number of layers.

python -m benchmarks.compiling LAYERS

It times whichever treadle is first on PYTHONPATH, so `PYTHONPATH=other/src` times another checkout.
"""

import os
import sys
import time

import torch
from torch import nn

from benchmarks.jobs import python
from benchmarks.race import heading, row
from benchmarks.workloads import WORKLOADS, series


def transformer(layers):
    model = WORKLOADS["transformer"].model()
    layer = model.encoder.layers[0]
    model.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    return model


def clocks():
    """Return the wall-clock time, and the CPU time of this process and of its C++ compilers."""
    return time.perf_counter(), sum(os.times()[:4])


def cold_compile(layers):
    """Return the seconds of a fit that ends with its first compiled and verified updates."""
    import treadle as td

    loss = WORKLOADS["transformer"].loss
    trainer = td.Trainer(transformer(layers), loss, compile=True, device="cpu")
    before = clocks()
    trainer.fit(series(640), steps=3, progress=False)
    if not trainer.explain().startswith("whole step"):
        raise RuntimeError(trainer.explain())
    return [after - start for after, start in zip(clocks(), before, strict=True)]


def main():
    heading("cold compile of `transformer`", "seconds", "CPU seconds", "against 3 layers", "target")
    shallow = None
    for layers, target in ((3, ""), (12, "at most 1.5x")):
        wall, cpu = map(float, python("-m", "benchmarks.compiling", str(layers))[1].split())
        shallow = shallow or wall
        row(f"{layers} layers", f"{wall:.1f}", f"{cpu:.1f}", f"{wall / shallow:.2f}x", target)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(*cold_compile(int(sys.argv[1])))
