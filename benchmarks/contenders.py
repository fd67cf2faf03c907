"""The same training (AdamW, shuffled batches of 64) written for each library.

A contender calls `lap()` after each epoch, and goes on until that raises. The peers have their
progress bars, loggers and checkpoints off, and every AdamW is fused.
"""

import logging
from functools import partial

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

import treadle as td
from benchmarks.workloads import BATCH_SIZE

EPOCHS = 10_000  # More than any benchmark asks for.


def adamw(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def loader(data):
    return DataLoader(TensorDataset(*data), BATCH_SIZE, shuffle=True)


def tuned_loop(model, loss, data, lap):
    (x, y), optimizer = data, adamw(model)
    while True:
        for rows in torch.randperm(len(x)).split(BATCH_SIZE):
            optimizer.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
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


def compiled_model(model, loss, data, lap):
    tuned_loop(torch.compile(model), loss, data, lap)


def quiet_lightning(**settings):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return lightning.Trainer(accelerator="cpu", **dict.fromkeys(off, False), **settings)


def with_lightning(model, loss, data, lap):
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

    quiet_lightning(max_epochs=EPOCHS).fit(Module(), loader(data))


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


def with_treadle(model, loss, data, lap, compile, toolbox=False):
    class Lap(td.Callback):
        def after_epoch(self, trainer):
            if compile and not trainer.explain().startswith("whole step"):
                raise RuntimeError(trainer.explain())
            lap()

    extras = {"clip": 1.0, "callbacks": [td.EMA(0.999)]} if toolbox else {}
    trainer = td.Trainer(model, loss, compile=compile, device="cpu", **extras)
    schedule = td.OneCycle() if toolbox else None
    trainer.fit(data, epochs=EPOCHS, schedule=schedule, callbacks=[Lap()])


# In each race the first contender is the one that the others are measured against.
PLAIN = {
    "tuned loop": tuned_loop,
    "treadle, compiled": partial(with_treadle, compile=True),
    "treadle, eager": partial(with_treadle, compile=False),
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
