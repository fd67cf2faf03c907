"""The same training (AdamW, shuffled batches of 64) written for each library.

A contender calls `lap()` after each epoch, and goes on until that raises. The peers have their
progress bars, loggers and checkpoints off, and every AdamW is fused.
"""

import ctypes
import logging
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.workloads import BATCH_SIZE

EPOCHS = 10_000  # More than any benchmark asks for.
KERAS_PYTHON = Path(__file__).parents[1] / ".venv/keras/bin/python"


def adamw(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def loader(data):
    return DataLoader(TensorDataset(*data), BATCH_SIZE, shuffle=True)


def shuffled(data):
    """Return an epoch's batches. Those that are ready-made keep their order."""
    if isinstance(data, list):
        return data
    x, y = data
    return (
        (x[rows], y[rows]) for rows in torch.randperm(len(x), device=x.device).split(BATCH_SIZE)
    )


class Batches:
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(shuffled(self.data))


def never_trim_the_heap():
    """Spare each step its page faults, with the settings of glibc that a treadle fit uses."""
    trim_threshold, mmap_threshold = -1, -3
    for option, value in (trim_threshold, -1), (mmap_threshold, 2**25):
        ctypes.CDLL(None).mallopt(option, value)


def tuned_loop(model, loss, data, lap, device="cpu", precision="fp32"):
    never_trim_the_heap()
    if device != "cpu":
        model, data = model.to(device), tuple(column.to(device) for column in data)
    optimizer = adamw(model)

    def forward(x, y):
        return loss(model(x), y)

    if precision == "bf16":
        forward = torch.autocast(device, torch.bfloat16)(forward)
    while True:
        for x, y in shuffled(data):
            optimizer.zero_grad()
            forward(x, y).backward()
            optimizer.step()
        lap()


def tuned_loop_with_toolbox(model, loss, data, lap):
    (x, y), optimizer = data, adamw(model)
    total = EPOCHS * len(x) // BATCH_SIZE
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=total)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    weights, averages = list(model.parameters()), list(average.parameters())
    while True:
        for rows in torch.randperm(len(x)).split(BATCH_SIZE):
            optimizer.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            optimizer.step()
            schedule.step()
            average.multi_avg_fn(averages, weights, None)
        lap()


def loader_loop(model, loss, data, lap):
    batches, optimizer = loader(data), adamw(model)
    while True:
        for x, y in batches:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
        lap()


def compiled_model(model, loss, data, lap, mode=None, **placement):
    tuned_loop(torch.compile(model, mode=mode), loss, data, lap, **placement)


def quiet_lightning(device="cpu", **settings):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return lightning.Trainer(accelerator=device, devices=1, **dict.fromkeys(off, False), **settings)


def with_lightning(model, loss, data, lap, device="cpu", precision="fp32"):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss(self.model(batch[0]), batch[1])

        def on_train_start(self):
            lap(restart=True)

        def on_train_epoch_end(self):
            lap()

        def configure_optimizers(self):
            return adamw(self)

    precision = {"fp32": "32-true", "bf16": "bf16-mixed"}[precision]
    trainer = quiet_lightning(device, max_epochs=EPOCHS, precision=precision)
    # On a GPU it gets the data where the tuned loop has it, and gathers batches in the same way.
    batches = loader(data) if device == "cpu" else Batches(tuple(part.to(device) for part in data))
    trainer.fit(Module(), batches)


def with_ignite(model, loss, data, lap):
    from ignite.engine import Events, create_supervised_trainer

    engine = create_supervised_trainer(model, adamw(model), loss)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda _: lap())
    lap(restart=True)
    engine.run(loader(data), max_epochs=EPOCHS)


def with_skorch(model, loss, data, lap):
    import skorch

    class Criterion(torch.nn.Module):
        def forward(self, prediction, target):
            return loss(prediction, target)

    class Lap(skorch.callbacks.Callback):
        def on_epoch_end(self, net, **_):
            lap()

    net = skorch.NeuralNet(
        model, Criterion, optimizer=torch.optim.AdamW, optimizer__fused=True, lr=1e-3,
        max_epochs=EPOCHS, batch_size=BATCH_SIZE, iterator_train__shuffle=True, train_split=None,
        callbacks=[Lap()], verbose=0,
    )  # fmt: skip
    lap(restart=True)
    net.fit(*data)


def with_keras(model, loss, data, lap, name, steps_per_execution):
    """Pass the turns on to `keras_peer`, which ends when its input is closed."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "data.npz")
        parameters = sum(parameter.numel() for parameter in model.parameters())
        np.savez(path, x=data[0], y=data[1], parameters=parameters, batch_size=BATCH_SIZE)
        peer = subprocess.Popen(
            [KERAS_PYTHON, "-m", "benchmarks.keras_peer", name, str(steps_per_execution), path],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0,
            env=os.environ | {"KERAS_BACKEND": "jax", "KERAS_HOME": scratch},
        )  # fmt: skip
        peer.stdout.readline()
    lap(restart=True)
    while True:
        peer.stdin.write(b"go\n")
        lap(peak=float(peer.stdout.readline()))


def keras_contenders(name, choices):
    return {
        f"Keras on JAX, {steps} a call": partial(with_keras, name=name, steps_per_execution=steps)
        for steps in choices
    }


def with_treadle(model, loss, data, lap, compile, toolbox=False, device="cpu", precision="fp32"):
    import treadle as td  # Here, so that it is no part of a peer's time or memory.

    class Lap(td.Callback):
        def after_epoch(self, trainer):
            lap(tier=trainer.explain().partition(":")[0])

    extras = {"clip": 1.0, "callbacks": [td.EMA(0.999)]} if toolbox else {}
    trainer = td.Trainer(model, loss, compile=compile, device=device, precision=precision, **extras)
    schedule = td.OneCycle() if toolbox else None
    trainer.fit(data, epochs=EPOCHS, schedule=schedule, callbacks=[Lap()])


# In each race the first contender is the one that the others are measured against.
OURS = {
    "tuned loop": tuned_loop,
    "treadle, compiled": partial(with_treadle, compile=True),
    "treadle, eager": partial(with_treadle, compile=False),
}
PLAIN = OURS | {
    "DataLoader loop": loader_loop,
    "torch.compile(model)": compiled_model,
    "Lightning": with_lightning,
    "Ignite": with_ignite,
    "skorch": with_skorch,
}
TOOLBOX = {
    "tuned loop": tuned_loop_with_toolbox,
    "treadle, compiled": partial(with_treadle, compile=True, toolbox=True),
}
