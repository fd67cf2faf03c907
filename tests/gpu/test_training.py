"""Training on a GPU, against the CPU and against itself. Run with `pytest --gpu tests/gpu`."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle as td
from treadle.compile.backends import cuda

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and --gpu")


def rows(spoilt=()):
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(170, 6, generator=generator), torch.randn(170, 1, generator=generator)
    x[list(spoilt)] = torch.nan
    return x, y


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), *middle, nn.Linear(8, 1))


def train(model, data=None, schedule=None, epochs=4, **settings):
    trainer = td.Trainer(model, F.mse_loss, **{"lr": 0.01, "seed": 0} | settings)
    size = {} if isinstance(data, DataLoader) else {"batch_size": 16}
    trainer.fit(data or rows(), rows(), epochs=epochs, schedule=schedule, progress=False, **size)
    return trainer


def assert_alike(one, other, tolerance=1e-3):
    close = {"rtol": tolerance, "atol": tolerance / 10, "check_device": False}
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), **close)
    for table, column in (("steps", "loss"), ("epochs", "valid_loss")):
        columns = [getattr(each.history, table)[column].tolist() for each in (one, other)]
        torch.testing.assert_close(*columns, **close)


@pytest.fixture
def replays(monkeypatch):
    """A list that gains an item for each replay of a CUDA graph."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: seen.append(replay(self)))
    return seen


SETTINGS = {
    "adamw": lambda model: {},
    "built adamw": lambda model: {"optimizer": torch.optim.AdamW(model.parameters())},
    "momentum": lambda model: {"optimizer": td.Optimizer("sgd", momentum=0.9)},
    "nadam": lambda model: {"optimizer": "nadam"},
    "rmsprop": lambda model: {"optimizer": "rmsprop", "lr": 1e-3},
    "adadelta": lambda model: {"optimizer": "adadelta"},
    "adagrad": lambda model: {"optimizer": "adagrad"},
    "accumulation": lambda model: {"accumulate": 2},
    "loader": lambda model: {"data": DataLoader(TensorDataset(*rows()), 16, pin_memory=True)},
    "toolbox": lambda model: {"schedule": td.OneCycle(), "clip": 0.5, "callbacks": [td.EMA(0.9)]},
    "skipping": lambda model: {"data": rows([77]), "callbacks": [td.SkipNonFinite()]},
}


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_gpu_matches_the_cpu(name, compile, replays):
    model = network(nn.Tanh())
    twin = copy.deepcopy(model)
    expected = train(twin, device="cpu", compile=False, **SETTINGS[name](twin))
    trainer = train(model, compile=compile, **SETTINGS[name](model))
    assert model[0].weight.is_cuda
    assert trainer.explain().startswith("whole step" if compile else "eager"), trainer.explain()
    assert (len(replays) > 20) == compile
    assert_alike(trainer, expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_replay_gives_the_bits_of_a_plain_call(precision, replays, monkeypatch):
    replayed = train(network(nn.Dropout(0.3)), compile=True, precision=precision)
    assert len(replays) > 20
    replays.clear()
    monkeypatch.setattr(cuda, "MOST_MEMORY_SHARE", 0)
    assert_alike(replayed, train(network(nn.Dropout(0.3)), compile=True, precision=precision), 0)
    assert not replays


@pytest.mark.parametrize("compile", [False, True])
def test_a_resume_is_exact(compile, tmp_path):
    class Crash(td.Callback):
        every, armed = 19, False

        def after_step(self, trainer):
            if Crash.armed:
                raise OSError

    def fit(folder):
        run = td.Run(tmp_path / folder, resume=True, save_every=7)
        callbacks = [Crash(), td.EMA(0.9), td.SkipNonFinite()]
        model = network(nn.Dropout(0.3))
        return train(model, rows([5]), td.OneCycle(), compile=compile, run=run, callbacks=callbacks)

    unbroken = fit("unbroken")
    Crash.armed = True
    with pytest.raises(OSError):  # noqa: PT011
        fit("broken")
    Crash.armed = False
    assert_alike(fit("broken"), unbroken, 0)


@pytest.mark.parametrize("compile", [False, True])
def test_a_bad_row_is_named_and_never_reaches_the_weights(compile):
    trainers = []
    for settings in ({"device": "cpu", "compile": False}, {"compile": compile}):
        trainers.append(td.Trainer(network(), F.mse_loss, **settings))
        with pytest.raises(td.NonFiniteError) as caught:
            trainers[-1].fit(rows([50]), batch_size=4, shuffle=False, progress=False)
        assert (caught.value.step, caught.value.rows) == (13, [50])
    states = [trainer.model.state_dict() for trainer in trainers]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4, check_device=False)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count += self.training
        return x


def test_a_buffer_that_is_assigned_to_stays_the_same_tensor(replays):
    model = network(counting := Counting()).cuda()
    count = counting.count
    assert train(model, compile=True).state.step == count
    assert counting.count is count
    assert len(replays) > 20


class Whiten(nn.Module):
    """To find its eigenvalues, the host waits for the device."""

    def forward(self, x):
        spread = x.T @ x + torch.eye(x.shape[1], device=x.device)
        return x / torch.linalg.eigvalsh(spread.detach())[-1].sqrt()


def test_a_step_that_waits_for_the_device_is_not_recorded(replays):
    trainer = train(network(Whiten()), compile=True)
    assert not replays
    assert_alike(trainer, train(network(Whiten()), device="cpu", compile=False))


def test_a_scheduled_scalar_is_not_frozen_into_a_recording():
    def fit(**settings):
        share = td.Scalar(1.0, name="share")

        def task(model, batch):
            return share.tensor * F.mse_loss(model(batch[0]), batch[1])

        trainer = td.Trainer(network(), task=task, optimizer="sgd", lr=0.1, seed=0, **settings)
        trainer.fit(rows(), rows(), epochs=9, schedule={share: td.Cosine()}, progress=False)
        return trainer

    assert_alike(fit(compile=True), fit(device="cpu", compile=False))


def test_training_goes_on_after_weights_and_state_are_loaded(tmp_path, replays):
    def fit(**settings):
        trainer = train(network(), **settings)
        trainer.save(tmp_path / trainer.model[0].weight.device.type)
        trainer.fit(rows(), rows(), batch_size=16, epochs=2, progress=False)
        trainer.load(tmp_path / trainer.model[0].weight.device.type)
        replays.clear()
        trainer.fit(rows(), rows(), batch_size=16, epochs=2, progress=False)
        return trainer

    expected = fit(device="cpu", compile=False)
    assert_alike(fit(compile=True), expected)
    assert len(replays) > 10


@pytest.mark.parametrize("compile", [False, True])
def test_evaluation_and_prediction_match_the_model_on_the_cpu(compile):
    x, y = (column.repeat(9, 1) for column in rows())
    model = network(nn.Tanh()).eval()
    expected = model(x).detach()
    trainer = td.Trainer(model, F.mse_loss, metrics=["mae"], compile=compile)
    scores = {"loss": F.mse_loss(expected, y).item(), "mae": F.l1_loss(expected, y).item()}
    for _ in range(2):
        assert trainer.evaluate((x, y), batch_size=32) == pytest.approx(scores, rel=1e-5)
        torch.testing.assert_close(trainer.predict(x, batch_size=32), expected.numpy())


def test_convolutions_match_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def fit(**settings):
        images = [nn.Linear(8, 3 * 64), nn.Unflatten(1, (3, 8, 8)), nn.Conv2d(3, 72, 3, padding=1)]
        images += [nn.BatchNorm2d(72), nn.Tanh(), nn.Conv2d(72, 80, 4, 4), nn.Flatten()]
        return train(network(*images, nn.Linear(320, 8)), optimizer="sgd", epochs=2, **settings)

    torch.manual_seed(0)
    expected = fit(device="cpu", compile=False)
    torch.manual_seed(0)
    assert_alike(fit(compile=True), expected)


def test_a_loaded_average_serves_a_model_that_the_user_has_moved(tmp_path):
    first = train(network(), compile=False, callbacks=[td.EMA(0.5)])
    second = td.Trainer(network(), F.mse_loss, callbacks=[td.EMA(0.5)])
    second.load(first.save(tmp_path / "saved"))
    second.model.cpu()
    assert second.evaluate(rows()) == first.evaluate(rows())


def test_a_new_layer_is_moved_before_a_state_is_loaded(tmp_path):
    trainer = train(network(), compile=False)
    trainer.save(tmp_path / "saved")
    twin = train(network(), compile=False, epochs=1)
    twin.model[2] = nn.Linear(8, 1)
    twin.load(tmp_path / "saved")
    for each in (trainer, twin):
        each.fit(rows(), rows(), progress=False)
    assert_alike(trainer, twin, 0)


def test_a_checkpoint_from_a_gpu_goes_on_on_the_cpu(tmp_path):
    first = train(network(), compile=True, optimizer="rmsprop", lr=1e-3)
    first.save(tmp_path / "saved")
    second = td.Trainer(network(), F.mse_loss, optimizer="rmsprop", lr=1e-3, seed=0, device="cpu")
    second.load(tmp_path / "saved")
    for trainer in (first, second):
        trainer.fit(rows(), rows(), batch_size=16, progress=False)
    assert_alike(first, second)


def test_with_deterministic_algorithms_an_embedding_trains_to_the_same_bits(request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)

    def fit():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 32), nn.Flatten(), nn.Linear(32 * 50, 1))
        trainer = td.Trainer(model, F.mse_loss, compile=True, seed=0)
        trainer.fit((torch.randint(5, (640, 50)), torch.randn(640, 1)), epochs=3, progress=False)
        return model.state_dict()

    torch.testing.assert_close(fit(), fit(), rtol=0, atol=0)


@pytest.mark.parametrize("compile", [False, True])
def test_an_ensemble_matches_its_members_on_the_cpu(compile, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def member():
        layers = [nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 4, 2, bias=False), nn.BatchNorm2d(4)]
        return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.Linear(8, 1))

    def fit(**settings):
        torch.manual_seed(0)
        ensemble = td.Ensemble([member() for _ in range(3)], F.mse_loss, seed=0, **settings)
        ensemble.fit(rows(), batch_size=16, epochs=4, progress=False)
        assert "vectorised" in ensemble.explain()
        return ensemble.predict(rows()[0])

    expected = fit(device="cpu", compile=False)
    torch.testing.assert_close(fit(compile=compile), expected, rtol=1e-3, atol=1e-4)


def test_two_processes_on_one_gpu_match_one(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    expected = train(nn.Sequential(*network()[::2]), device="cpu", compile=False)
    for found in td.launch(_share_the_gpu, 2, tmp_path / "store"):
        torch.testing.assert_close(found, expected.predict(rows()[0]), rtol=1e-3, atol=1e-4)


def _share_the_gpu(store):
    rank = torch.distributed.get_rank()
    torch.distributed.destroy_process_group()  # NCCL wants a GPU for each process.
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    return train(nn.Sequential(*network()[::2]), compile=True).predict(rows()[0])
