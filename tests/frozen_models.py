"""A model with a frozen base, and a measure of what a callback copies of it."""

import torch
from by_hand import fit, snapshot, trainer_for
from torch import nn

import treadle as td
from treadle.distributed.dtensor import local
from treadle.internals.copy_on_write import address
from treadle.nested import leaves


class Rising(td.Callback):
    """Makes the first epoch the best, keeps its weights, and then calls `change`."""

    def __init__(self, change=lambda model: None):
        self.change = change

    def after_epoch(self, trainer):
        trainer.history.rows[-1]["valid_loss"] = float(trainer.state.epoch)
        if trainer.state.epoch == 1:
            self.best = snapshot(trainer.model)

    def before_epoch(self, trainer):
        if trainer.state.epoch == 1:
            self.change(trainer.model)


def frozen_base():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Tanh(), nn.Linear(64, 2))
    return model, (torch.randn(8, 64), torch.randn(8, 2))


def extra_values(callback, model):
    """Count the values that the callback holds in memory other than the model's."""
    own = {address(local(parameter.detach())) for parameter in model.parameters()}
    held = {address(t): t.numel() for t in map(local, leaves(callback.state_dict()))}
    return sum(size for where, size in held.items() if where not in own)


def most_extra_values(callback, model, data, **arguments):
    class Measure(td.Callback):
        order = 1000

        def after_epoch(self, trainer):
            sizes.append(extra_values(callback, model))

    sizes = []
    trainer = trainer_for(model, optimizer="sgd", callbacks=[callback, Measure()], **arguments)
    fit(trainer, data, data, epochs=3)
    return max(sizes)


def sharded_job(parallel, _):
    kinds = [td.KeepBest, td.EMA, td.Lookahead]
    sizes = [most_extra_values(kind(), *frozen_base(), parallel=parallel) for kind in kinds]
    model, data = frozen_base()
    rising = Rising(lambda model: local(model[0].weight.data).mul_(2))
    trainer = trainer_for(model, callbacks=[td.KeepBest(), rising], parallel=parallel)
    fit(trainer, data, data, epochs=2)
    return sizes, all(local(v).equal(local(rising.best[k])) for k, v in model.state_dict().items())
