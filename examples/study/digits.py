"""The model and the data that study.yaml names."""

import os
import signal

from sklearn.datasets import load_digits
from torch import nn

import treadle as td


def make_model(width: int = 32, dropout: float = 0.0) -> nn.Module:
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10))


def load_data(held_out: float = 0.2) -> dict:
    pixels, labels = load_digits(return_X_y=True)
    rest, test = td.split((pixels.astype("float32"), labels), held_out, stratify=True)
    train, valid = td.split(rest, held_out, stratify=True)
    return {"train": train, "valid": valid, "test": test}


class Preemption(td.Callback):
    """Stands in for a lost machine: if PREEMPT is set, kills the sweep in its second run."""

    def after_epoch(self, trainer):
        if "PREEMPT" in os.environ and trainer.state.epoch == 7:
            config = trainer.settings["config"]
            if (config["trainer"]["lr"], config["model"]["init_args"]["width"]) == (1e-2, 16):
                os.kill(os.getpid(), signal.SIGKILL)
