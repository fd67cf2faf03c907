import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from torch import nn
from toys import batches, classes, fit, mlp, weights

import treadle as td
from treadle.internals import has_forward_hooks


class Awkward(nn.Module):
    """Nested modules, a tuple output, an in-place ReLU, and a module that is called twice."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.BatchNorm1d(6))
        self.twice, self.rnn = nn.Linear(6, 6), nn.GRU(6, 3)

    def forward(self, x):
        return self.rnn(self.twice(self.twice(self.body(x.mul_(9)) * 9)))[0]


class Restless(nn.Module):
    """Each call changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.net = mlp(3, nn.BatchNorm1d(8), nn.Dropout())
        self.calls, self.generator = 0, torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.net[0].weight.data.mul_(0.99)
        noise = torch.rand(x.shape, generator=self.generator) + np.random.rand()
        return self.net(x.add_(noise / self.calls))


def test_statistics_equal_a_plain_loop():
    model = Awkward().eval()
    plain, data = copy.deepcopy(model).train(), batches(classes(24), 8)
    seen = td.Activations(every=1)
    trainer = toys.trainer(model, optimizer="sgd", lr=0.1, callbacks=[seen])
    fit(trainer, copy.deepcopy(data), classes())
    assert seen.record.layers == ["body.0", "body.1", "body.2", "twice", "rnn"]
    assert not any(map(has_forward_hooks, model.modules()))

    outputs = {plain.get_submodule(name): [] for name in seen.record.layers}
    for module in outputs:
        module.register_forward_hook(
            lambda m, _, out: outputs[m].append((out[0] if m is plain.rnn else out).clone())
        )
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for index, (x, y) in enumerate(data):
        optimizer.zero_grad()
        F.cross_entropy(plain(x), y).backward()
        for name, (module, calls) in zip(seen.record.layers, outputs.items(), strict=True):
            values = torch.cat(calls).detach()
            calls.clear()
            counts = values.abs().clamp(max=10).histc(40, 0, 10)
            expected = [index + 1, values.mean(), values.std(), counts[0] / counts.sum()]
            if own := list(module.parameters()):
                norm = torch.cat([p.grad.flatten() for p in own]).norm()
                expected += [norm, 0.1 * norm / nn.utils.parameters_to_vector(own).detach().norm()]
            found = [column[index] for column in seen.record.columns(name).values()]
            expected = [*map(float, expected), np.nan, np.nan][:6]
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)
            assert seen.record.histogram(name)[index].tolist() == counts.tolist()
        optimizer.step()
    assert seen.record.histogram("body.0")[:, -1].any()


@pytest.mark.parametrize("settings", [{}, {"accumulate": 2}, {"precision": "fp16"}])
def test_training_keeps_its_bits(settings):
    results = []
    for extra in ([], [td.Activations(every=2)]):
        callbacks = [td.Mixup(), td.EMA(0.9), *extra]
        trainer = toys.trainer(Restless(), callbacks=callbacks, **settings)
        fit(trainer, classes(), steps=8, batch_size=4)
        results.append(weights(trainer.model))
    assert torch.equal(*results)
    assert np.isfinite(extra[0].record.columns("net.0")["grad_norm"]).all()


def test_a_compiled_step_stays_as_it_is(quick_compiler, compiles):
    results = []
    for callbacks in ([], [td.Activations(every=3)]):
        model = mlp(3, nn.BatchNorm1d(8), nn.Dropout())
        trainer = toys.trainer(model, compile=True, callbacks=callbacks)
        fit(trainer, classes(40), steps=10, batch_size=4)
        assert trainer.explain().startswith("whole step compiled")
        results.append(weights(model))
    assert torch.equal(*results)
    assert len(compiles) == 2
    assert callbacks[0].record.columns("0")["step"].tolist() == [1, 3, 6, 9]


def test_the_record_survives_a_resume(tmp_path):
    def train(epochs, run):
        seen = td.Activations(every=2, keep=5)
        trainer = toys.trainer(mlp(3, nn.Dropout()), callbacks=[seen], run=run)
        fit(trainer, classes(), epochs=epochs, batch_size=4)
        return seen.frame

    train(2, tmp_path)
    assert train(4, td.Run(tmp_path, resume=True)).equals(train(4, None))


def test_loggers_get_scalars_and_histograms():
    logs = {}
    logger = toys.callback(on_log=lambda _, name, value: logs.update({name: value}))
    seen = td.Activations("1")
    fit(toys.trainer(callbacks=[seen, logger]), classes())
    assert logs["activations/1/std"] == seen.frame["std"].item()
    assert "activations/1/grad_norm" not in logs
    histogram = logs["activations/1/histogram"]
    assert (histogram.count, histogram.edges.tolist()) == (22 * 8, np.linspace(0, 10, 41).tolist())


def test_lazy_layers_and_skipped_steps():
    x, y = classes(16)
    x[8] = torch.nan
    seen = td.Activations(every=1)
    model = nn.Sequential(nn.LazyLinear(3))
    fit(toys.trainer(model, callbacks=[seen, td.SkipNonFinite()]), batches((x, y), 4))
    assert seen.frame["step"].tolist() == [2, 3]
    assert not seen.frame.isna().any(axis=None)


def test_a_frozen_backbone_is_seen_while_its_features_are_reused():
    seen = td.Activations(every=2)
    trainer = toys.trainer(callbacks=[seen])
    trainer.freeze(except_="2")
    fit(trainer, classes(), epochs=4, reuse_features=True)
    assert "computed once and reused" in trainer.explain()
    assert seen.record.columns("0")["step"].tolist() == [1, 2, 4]


def test_each_phase_gives_its_own_gradients():
    def task(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    seen = td.Activations(nn.Linear)
    phases = td.Phases(first=td.Phase(task, "0"), second=td.Phase(task, "2"))
    fit(toys.trainer(task=phases, callbacks=[seen]), classes())
    assert (seen.frame[["grad_norm", "update_ratio"]] > 0).all(axis=None)


def test_bad_data_gets_the_usual_message():
    x, y = classes()
    with pytest.raises(td.DataError, match="class"):
        fit(toys.trainer(callbacks=[td.Activations()]), (x, y + 5))
