import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler
from torch import nn

import treadle as td
from treadle.transforms.scales import Moments

QUIET = {"progress": False, "batch_size": 8}


def table(offset=100.0, rows=40):
    noise = np.random.default_rng(0).normal(size=(rows, 3))
    return offset + noise * [1, 20, 0], offset + 5 * noise[:, 0]


def make(model=None, scaling=None, loss=F.mse_loss, **options):
    scaling = scaling or td.Standardize(target=True)
    model = model or nn.Linear(3, 1)
    return td.Trainer(model, loss, lr=0.05, callbacks=[scaling], seed=0, **options)


@pytest.mark.parametrize(("compile", "offset"), [(False, 100.0), (False, 1e9), (True, 1e9)])
def test_it_equals_training_on_data_scaled_by_sklearn(compile, offset, quick_compiler):
    x, y = table(offset)
    inputs, target = StandardScaler().fit(x[:32]), StandardScaler().fit(y[:32, None])
    scaled = inputs.transform(x), target.transform(y[:, None])
    trainer = make(metrics=["mae"], compile=compile)
    plain = td.Trainer(copy.deepcopy(trainer.model), F.mse_loss, lr=0.05, seed=0)
    trainer.fit((x[:32], y[:32]), (x[32:], y[32:]), epochs=3, train_metrics=True, **QUIET)
    plain.fit((scaled[0][:32], scaled[1][:32]), epochs=3, **QUIET)
    assert trainer.explain().startswith("whole step" if compile else "eager")

    expected = target.inverse_transform(plain.predict(scaled[0]).astype(float))
    np.testing.assert_allclose(trainer.predict(x), expected, atol=1e-4, rtol=0)
    scores = trainer.evaluate((x, y))
    assert scores["mae"] == pytest.approx(np.abs(expected[:, 0] - y).mean(), abs=1e-4)
    assert scores["loss"] == pytest.approx(plain.evaluate(scaled)["loss"], abs=1e-5)


@given(st.integers(1, 30), st.sampled_from([0.0, 1e12]))
def test_moments_are_numpys_at_any_batch_size_and_skip_nan(size, offset):
    values = offset + np.random.default_rng(size).normal(size=(30, 4, 2))
    values[:3, :, 0] = np.nan
    moments = Moments(2)
    for batch in torch.from_numpy(values).split(size):
        moments.add(batch)
    scale, centred = moments.scale(), values - offset
    np.testing.assert_allclose(scale.mean.flatten(), offset + np.nanmean(centred, (0, 1)), 1e-12)
    np.testing.assert_allclose(scale.deviation.flatten(), np.nanstd(centred, (0, 1)), 1e-12)


def test_integer_images_are_scaled_by_channel():
    images = torch.randint(256, (16, 3, 2, 2), dtype=torch.uint8)
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    trainer = make(model, td.Standardize(), F.cross_entropy)
    trainer.fit((images, [0, 1] * 8), **QUIET)
    expected = model(F.batch_norm(images.float(), None, None, training=True))
    np.testing.assert_allclose(trainer.predict(images), expected.detach(), atol=1e-5)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.embed = nn.Linear(3, 1), nn.Embedding(2, 1)

    def forward(self, x, ids):
        return self.linear(x) + self.embed(ids), x


@pytest.mark.parametrize("form", ["flat", "grouped", "keywords", "dict"])
def test_ids_and_further_outputs_are_left_alone(form):
    (x, y), ids = table(), np.arange(40) % 2
    named = {"x": x, "ids": ids}
    data, new = {
        "flat": ((x, ids, y), (x, ids)),
        "grouped": (((x, ids), y), (x, ids)),
        "keywords": ((named, y), named),
        "dict": (named | {"y": y}, named),
    }[form]
    trainer = make(Pair())
    trainer.fit(data, **QUIET)
    scaled = torch.tensor(StandardScaler().fit_transform(x)).float()
    expected = trainer.model(scaled, torch.tensor(ids))[0].detach().numpy() * y.std() + y.mean()
    prediction, seen = trainer.predict(new)
    np.testing.assert_allclose(prediction, expected, rtol=1e-5)
    np.testing.assert_allclose(seen, scaled, atol=1e-6)


@pytest.mark.parametrize("refit", [False, True])
def test_a_second_fit_keeps_the_statistics_unless_asked_and_at_has_its_own(refit):
    x, y = table()
    scaling = td.Standardize(target=True, refit=refit)
    trainer = make(scaling=scaling)
    trainer.fit((x, y), **QUIET)
    first, name = trainer.predict(x), trainer.snapshot()
    trainer.fit((x + 7, y), **QUIET)
    np.testing.assert_array_equal(trainer.predict(x, at=name), first)
    np.testing.assert_allclose(scaling.state_dict()["inputs"]["0"][0][0], x.mean(0) + 7 * refit)


@pytest.mark.parametrize("name", ["saved", "saved.pt"])
def test_a_fresh_trainer_that_loads_predicts_alike(name, tmp_path):
    x, y = table(1e9)
    trainer = make()
    trainer.fit((x, y), **QUIET)
    path, fresh = trainer.save(tmp_path / name), make()
    np.testing.assert_array_equal(fresh.predict(x, at=path), trainer.predict(x))
    fresh.load(path)
    np.testing.assert_array_equal(fresh.predict(x), trainer.predict(x))
    with pytest.raises(td.RunError, match="Standardize"):
        td.Trainer(nn.Linear(3, 1), F.mse_loss).load(path)
    with pytest.raises(td.RunError, match="target=True"):
        make(scaling=td.Standardize()).load(path)


def test_a_resume_equals_an_unbroken_run(tmp_path):
    data, model = table(), nn.Linear(3, 1)

    def start(**options):
        trainer = make(copy.deepcopy(model), **options)
        trainer.add_callback(td.Mixup())
        trainer.add_callback(td.Augment(lambda x: x + torch.randn_like(x)))
        return trainer

    whole = start()
    whole.fit(data, epochs=2, **QUIET)
    for state in start(run=td.Run(tmp_path, save_every=1)).steps(data, epochs=2, **QUIET):
        if state.step == 3:
            break
    resumed = start(run=td.Run(tmp_path, resume=True))
    resumed.fit(data, epochs=2, **QUIET)
    np.testing.assert_array_equal(resumed.predict(data[0]), whole.predict(data[0]))


def test_wrap_builds_the_scaling_in_and_exports(tmp_path):
    x, y = table()
    scaling = td.Standardize(target=True)
    trainer = make(scaling=scaling)
    trainer.fit((x, y), **QUIET)
    whole, inputs = scaling.wrap(trainer.model), torch.tensor(x)
    np.testing.assert_allclose(whole(inputs).detach(), trainer.predict(x), rtol=1e-6)
    program = torch.export.load(td.export(whole, inputs[:2], tmp_path / "model.pt2")).module()
    np.testing.assert_allclose(program(inputs.float()).detach(), trainer.predict(x), rtol=1e-5)


def test_misuse_is_refused():
    x, y = table()
    with pytest.raises(td.SettingError, match="no statistics yet"):
        make().predict(x)
    with pytest.raises(td.SettingError, match="takes classes"):
        make(loss=F.cross_entropy).fit((x, y), **QUIET)
    with pytest.raises(td.SettingError, match="Standardize"):
        td.Trainer(nn.Linear(3, 1), F.mse_loss).fit((x, y), callbacks=[td.Standardize()])
    with pytest.raises(td.DataError, match=r"inputs=\['z'\], but the batch has"):
        make(scaling=td.Standardize(inputs=["z"])).fit((x, y), **QUIET)
    trainer = make()
    trainer.fit((x, y), **QUIET)
    with pytest.raises(td.DataError, match=r"fitted on \(any, 3\)"):
        trainer.predict(x[:, :1])
