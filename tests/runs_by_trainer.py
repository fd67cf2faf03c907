"""Interrupt fits, and compare what they leave."""

import os
import random
import signal

import numpy as np
import torch
import torch.nn.functional as F
import toys
from torch import nn

import treadle as td


class Crash(Exception):
    pass


def model():
    return toys.mlp(3, nn.BatchNorm1d(8), nn.Dropout(0.3))


def noisy_loss(prediction, target):
    return F.cross_entropy(prediction * (1 + np.random.normal() / 9 + random.random()), target)


def trainer(path=None, net=None, run=None, **arguments):
    """A trainer that resumes the run at `path`, with `run` as its other settings."""
    run = path and td.Run(path, resume=True, **(run or {}))
    return toys.trainer(net or model(), run=run, **{"lr": 0.05} | arguments)


def at_step(step, action):
    return toys.callback(after_step=lambda trainer: trainer.state.step == step and action())


def crash():
    raise Crash


def send(number=signal.SIGINT):
    os.kill(os.getpid(), number)


def outcome(trainer):
    """Everything that must be equal to the bit."""
    history = trainer.history
    rows = [{key: row[key] for key in row if key != "seconds"} for row in history.rows]
    steps = {name: column.tobytes() for name, column in history.step_columns().items()}
    return toys.weights(trainer.model).tolist(), repr(rows), steps, history.best_step


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def steps_saved(folder):
    return [checkpoint.info["step"] for checkpoint in td.Run.open(folder).checkpoints]


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
