"""A fit that changes the model's tensors, its layers or the optimizer's groups can be resumed."""

import pytest
import runs_by_trainer as runs
import torch
import torch.nn.functional as F
import toys
from torch import nn
from torch.nn.utils import prune

import treadle as td

pytestmark = pytest.mark.filterwarnings("error::treadle.TreadleWarning")
X = torch.linspace(-1, 1, 48).view(16, 3).sin()
DATA = X, X[:, :1] * 2


class Net(nn.Module):
    def __init__(self, in_forward=None):
        torch.manual_seed(0)
        super().__init__()
        self.body, self.head = nn.Linear(3, 4), nn.Linear(4, 1)
        self.extra, self.in_forward = None, in_forward
        self.register_buffer("spread", None)
        self.register_buffer("queue", torch.ones(1))
        self.register_parameter("gain", None)

    def forward(self, x):
        if self.in_forward:
            x = x * self.in_forward(self, x)
        return self.head((self.extra or torch.tanh)(self.body(x)))


def filled_buffer(self, x):
    self.spread = x.std() if self.spread is None else self.spread
    return self.spread


def new_buffer(self, x):
    if not hasattr(self, "late"):
        self.register_buffer("late", x.abs().mean(0))
    return self.late


def growing_buffer(self, x):
    self.queue = torch.cat([self.queue, x.mean()[None]])
    return self.queue.mean()


def filled_parameter(self, x):
    if self.gain is None:
        self.gain = nn.Parameter(x.std(0))
    return self.gain


def pruning(trainer):
    prune.l1_unstructured(trainer.model.body, "weight", 2)


def pruning_for_good(trainer):
    pruning(trainer)
    prune.remove(trainer.model.body, "weight")


def widening(trainer):
    model = trainer.model
    width = model.body.out_features + 1
    model.body, model.head = nn.Linear(3, width), nn.Linear(width, 1)


def new_group(trainer):
    if trainer.state.epoch == 1:
        trainer.optimizer.add_param_group({"params": trainer.model.body.parameters(), "lr": 0.003})


def made(change, path=None, allow=(), model=None):
    between = change in (pruning, pruning_for_good, widening, new_group)
    model = model or Net(None if between else change)
    trained = model.head if change is new_group else model
    return td.Trainer(
        model,
        F.mse_loss,
        optimizer=torch.optim.Adam(trained.parameters(), lr=0.02),
        callbacks=[toys.callback(after_epoch=change)] * between,
        seed=0,
        compile=False,
        run=path and td.Run(path, resume=True, save_every=6, allow=allow),
    )


def fit(trainer, *callbacks, epochs=3):
    toys.fit(trainer, DATA, epochs=epochs, batch_size=4, callbacks=callbacks)
    return trainer


def crash(trainer):
    with pytest.raises(runs.Crash):
        fit(trainer, runs.at_step(7, runs.crash))


def assert_same(one, other):
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)


CHANGES = [
    filled_buffer, new_buffer, growing_buffer, filled_parameter, pruning, pruning_for_good,
    widening, new_group,
]  # fmt: skip


@pytest.mark.parametrize("change", CHANGES)
def test_a_resume_a_reset_and_a_load_follow_the_change(tmp_path, change):
    wanted = fit(made(change))
    crash(made(change, tmp_path / "run"))
    assert_same(fit(made(change, tmp_path / "run")), wanted)

    again = fit(made(change))
    again.reset()
    assert_same(again, made(change))
    fit(again, epochs=2).save(tmp_path / "saved")
    assert_same(fit(again, epochs=1), wanted)
    (loaded := made(change)).load(tmp_path / "saved")
    assert_same(fit(loaded, epochs=1), wanted)


def test_a_buffer_that_a_loss_fills_comes_back_and_goes_back(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("spread", None)

        def forward(self, prediction, target):
            return F.mse_loss(prediction, target) / filled_buffer(self, target)

    def script(path=None):
        run = path and td.Run(path, resume=True, save_every=6)
        return td.Trainer(Net(), losses.append(Scaled())[-1], seed=0, compile=False, run=run)

    losses = nn.ModuleList()
    crash(script(tmp_path))
    assert_same(fit(script(tmp_path)), unbroken := fit(script()))
    unbroken.reset()
    assert losses[-1].spread is None


def test_a_load_that_fails_takes_back_the_new_tensors(tmp_path):
    fit(made(pruning)).save(tmp_path / "saved")
    other = Net()
    other.head = nn.Linear(4, 2)
    trainer, keys = made(None, model=other), list(other.state_dict())
    with pytest.raises(td.RunError, match=r"head\.weight"):
        trainer.load(tmp_path / "saved")
    assert list(other.state_dict()) == keys


def new_layer(self, x):
    self.extra = self.extra or nn.PReLU()
    return 1


def test_a_new_layer_is_named_with_a_remedy_that_loses_nothing(tmp_path):
    with pytest.warns(td.TreadleWarning, match=r"model\.<layers>.*Make layers before the fit"):
        crash(made(new_layer, tmp_path))
    with pytest.raises(td.RunError, match=r"layers in model .*allow=\['model', 'optimizer'\]"):
        fit(made(new_layer, tmp_path))
    (model := Net(new_layer))(X)
    resumed = fit(made(new_layer, tmp_path, ["model", "optimizer"], model))
    assert_same(resumed, fit(made(new_layer)))


def test_a_reset_takes_a_new_layer_out_and_puts_it_back():
    trainer, wanted = fit(made(new_layer), epochs=1), fit(made(new_layer))
    trainer.snapshot("first")
    trainer.reset()
    assert trainer.model.extra is None
    trainer.reset("first")
    assert_same(fit(trainer, epochs=2), wanted)


def test_a_group_of_other_tensors_is_named_with_a_remedy(tmp_path):
    def script(path, early=False, allow=()):
        shift, model = torch.zeros((), requires_grad=True), Net()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

        def add(trainer=None):
            if len(optimizer.param_groups) == 1:
                optimizer.add_param_group({"params": [shift]})

        if early:
            add()
        return td.Trainer(
            model,
            lambda prediction, target: F.mse_loss(prediction + shift, target),
            optimizer=optimizer,
            callbacks=[toys.callback(before_epoch=add)],
            seed=0,
            compile=False,
            run=path and td.Run(path, resume=True, save_every=6, allow=allow),
        )

    crash(script(tmp_path))
    with pytest.raises(td.RunError, match=r"added a parameter group.*allow='optimizer'"):
        fit(script(tmp_path))
    assert_same(fit(script(tmp_path, True, "optimizer")), fit(script(None)))
