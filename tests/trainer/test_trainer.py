import copy
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import toys
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from toys import Stream, Wrapped, batches, callback, classes, fit, mlp, weights

import treadle as td


class Samples(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index].numpy(), int(self.y[index])


class SampleStream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def read_only(tensor):
    array = tensor.numpy().copy()
    array.flags.writeable = False
    return array


def mapped(tensor, folder):
    np.save(folder / "x.npy", tensor.numpy())
    return np.load(folder / "x.npy", mmap_mode="r")


UNBATCHED = {
    "tensors": lambda x, y, _: (x, y),
    "float64 and int32": lambda x, y, _: (x.double().numpy(), y.int().numpy()),
    "read-only": lambda x, y, _: (read_only(x), read_only(y)),
    "memory map": lambda x, y, folder: (mapped(x, folder), y.to(torch.uint8)),
    "lists": lambda x, y, _: (x.tolist(), y.tolist()),
    "frame and series": lambda x, y, _: (pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
    "two frames": lambda x, y, _: (pd.DataFrame(x.numpy()), pd.DataFrame({"y": y.numpy() * 1.0})),
    "inputs in a tuple": lambda x, y, _: ((x,), y),
    "inputs in a dict": lambda x, y, _: ({"input": x}, y),
    "one dict": lambda x, y, _: {"input": x, "labels": y},
    "TensorDataset": lambda x, y, _: TensorDataset(x, y),
    "Subset": lambda x, y, _: Subset(TensorDataset(x, y), range(len(x))),
    "Dataset": lambda x, y, _: Samples(x, y),
    "collate": lambda x, y, _: td.Batches(Samples(x, y), collate=torch.utils.data.default_collate),
    "workers": lambda x, y, _: td.Batches(Samples(x, y), workers=1),
    "IterableDataset": lambda x, y, _: SampleStream(x, y),
}
BATCHED = {
    "DataLoader": lambda x, y, _: DataLoader(Samples(x, y), 8),
    "list of batches": lambda x, y, _: batches((x, y), 8),
    "stream": lambda x, y, _: Stream(batches((x, y), 8)),
    "batch sampler": lambda x, y, _: td.Batches(
        Samples(x, y), batch_sampler=[range(8), range(8, 16), range(16, 22)]
    ),
}


@pytest.mark.parametrize("form", UNBATCHED | BATCHED)
def test_every_form_of_data_gives_the_weights_of_a_plain_loop(form, tmp_path):
    x, y = classes()
    reference = mlp()
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for inputs, target in batches((x, y), 8) * 2:
        optimizer.zero_grad()
        F.cross_entropy(reference(inputs), target).backward()
        optimizer.step()

    data = (UNBATCHED | BATCHED)[form](x, y, tmp_path)
    size = {"batch_size": 8} if form in UNBATCHED else {}
    trainer = toys.trainer(optimizer="sgd", lr=0.1, metrics="accuracy")
    history = fit(trainer, data, data, epochs=2, shuffle=False, **size)

    torch.testing.assert_close(weights(trainer.model), weights(reference), atol=1e-6, rtol=0)
    scores = reference(x).detach()
    accuracy = (scores.argmax(1) == y).double().mean().item()
    expected = {"loss": F.cross_entropy(scores, y).item(), "accuracy": accuracy}
    assert trainer.evaluate(data) == pytest.approx(expected, abs=1e-6)
    assert history.rows[-1]["valid_loss"] == pytest.approx(expected["loss"], abs=1e-6)
    predictions, targets = trainer.predict(data, with_targets=True)
    np.testing.assert_allclose(predictions, scores, atol=1e-5)
    np.testing.assert_array_equal(targets.ravel(), y)


def test_arrays_and_a_dataset_are_shuffled_alike():
    first, second = toys.trainer(), toys.trainer()
    fit(first, classes(), epochs=2, batch_size=4)
    fit(second, Samples(*classes()), epochs=2, batch_size=4)
    assert torch.equal(weights(first.model), weights(second.model))


def test_a_model_that_works_in_place_leaves_the_data_alone():
    x, y = classes()
    trainer = toys.trainer(Wrapped(lambda net, x: net(x.mul_(2))))
    for data in ((x, y), [(x, y)]):
        fit(trainer, data, data)
    assert torch.equal(x, classes()[0])


def test_a_stream_is_used_in_full_and_a_schedule_asks_for_steps():
    stream, trainer = Stream(batches(classes(), 4)), toys.trainer()
    assert fit(trainer, stream, epochs=2).step_count == 12
    assert len(trainer.predict(stream)) == 22
    with pytest.raises(td.SettingError, match="steps"):
        fit(trainer, stream, schedule=td.OneCycle())
    assert fit(trainer, stream, steps=8, schedule=td.OneCycle()).step_count == 20


def test_a_generator_that_is_spent_in_its_second_epoch_is_an_error():
    with pytest.raises(td.DataError, match=r"`train`.*generator.*only once"):
        fit(toys.trainer(), (batch for batch in batches(classes(), 4)), epochs=2)


@pytest.mark.parametrize("form", [lambda *data: data, Samples, SampleStream])
def test_a_last_batch_of_one_does_not_crash_batch_norm(form):
    trainer = toys.trainer(mlp(3, nn.BatchNorm1d(8)))
    assert fit(trainer, form(*classes(9)), batch_size=4).step_count == 2


X, Y = classes()
BAD_DATA = {
    "lengths": ((X, Y[:20]), r"`train\[0\]` has 22, `train\[1\]` has 20"),
    "empty": ((X[:0], Y[:0]), "`train` is empty"),
    "text": ((pd.DataFrame(X.numpy()).assign(city="Oslo"), Y), "Column 'city'.*'Oslo'.*Encode"),
    "text labels": ((X, ["cat"] * 22), r"`train\[1\]` holds 'cat'"),
    "class too high": ((X, torch.cat([Y[:-1], torch.tensor([3])])), "holds 3.*from 0 to 2"),
    "class negative": ((X, Y - 1), "holds -1.*from 0 to 2"),
    "class fractional": ((X, Y + 0.5), r"holds \d.5.*whole number"),
    "list": ([X, Y], r"ambiguous.*\(x, y\)"),
    "no target": (X, r"no target.*\(inputs, target\)"),
    "unknown key": ({"input": X, "answer": Y}, r"'answer'.*target=\.\.\."),
    "wrong keyword": ({"x": X, "y": Y}, "unexpected keyword argument 'x'.*as keywords"),
    "too many items": ((X, X, Y), "positional argument.*n_inputs"),
    "width": ((X[:, :3], Y), r"float32\[4, 3\].*first layer"),
    "integer inputs": ((X.long(), Y), r"int64\[4, 4\].*convert it to floats"),
    "path": ("train.csv", "Load the data"),
    "NaN": ((X * torch.nan, Y), "input holds NaN.*Fill or drop"),
}


@pytest.mark.parametrize("fault", BAD_DATA)
def test_bad_data_is_named_before_any_weight_changes(fault):
    data, message = BAD_DATA[fault]
    trainer = toys.trainer()
    with pytest.raises(td.TreadleError, match=message):
        fit(trainer, data, shuffle=False, batch_size="auto" if fault == "list" else 4)
    assert torch.equal(weights(trainer.model), weights(mlp()))
    assert fit(trainer, (X, Y)).step_count == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": nn.Linear}, "instance of nn.Module"),
        ({"loss": nn.CrossEntropyLoss}, r"CrossEntropyLoss\(\)"),
        ({"loss": "mse"}, "not callable"),
        ({"optimizer": "adamm"}, "adamm"),
        ({"lr": -1}, "lr"),
        ({"metrics": ["acuracy"]}, "acuracy.*accuracy"),
        ({"callbacks": [td.Progress]}, r"Progress\(\)"),
        ({"callbacks": [print]}, "no td.Callback"),
        ({"accumulate": 0}, "accumulate=0"),
        ({"precision": "16"}, "'fp32', 'bf16'"),
        ({"compile": "yes"}, "True, False or 'auto'"),
        ({"device": "gpu"}, "device='gpu'"),
        ({"seed": 0.5}, "seed=0.5"),
    ],
)
def test_a_bad_setting_is_refused_at_once(arguments, message):
    with pytest.raises(td.SettingError, match=message):
        toys.trainer(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epochs": 1, "steps": 1}, "Pass one"),
        ({"epochs": 1.5}, "epochs=1.5"),
        ({"valid_every": 0}, "valid_every=0"),
        ({"model_kwargs": [1]}, "must be a dict"),
        ({"batch_size": 0}, "batch_size=0"),
    ],
)
def test_a_bad_argument_of_fit_is_refused(arguments, message):
    with pytest.raises(td.SettingError, match=message):
        fit(toys.trainer(), (X, Y), **arguments)


def test_a_batch_size_for_batched_data_is_refused():
    with pytest.raises(td.SettingError, match="already batched"):
        fit(toys.trainer(), batches((X, Y), 4), batch_size=4)


def test_reordered_columns_are_never_read_by_position():
    frame, trainer = pd.DataFrame(X.numpy(), columns=list("abcd")), toys.trainer()
    other = frame[list("dcba")]
    fit(trainer, (frame, Y))
    for call in (
        lambda: trainer.predict(other),
        lambda: trainer.evaluate((other, Y)),
        lambda: fit(trainer, (frame, Y), (other, Y)),
        lambda: fit(trainer, (other, Y)),
    ):
        with pytest.raises(td.DataError, match="same order"):
            call()


def test_two_trainers_share_nothing():
    first, second = td.Trainer(mlp(), F.cross_entropy), td.Trainer(mlp(), F.cross_entropy)
    first.add_callback(callback())
    fit(first, (X, Y))
    assert (second.callbacks, second.history.rows, second.state.step) == ((), [], 0)
    assert not second.state.metrics
    assert not second.optimizer.state


def noisy(net, x):
    return net(F.dropout(x, 0.3) + np.random.normal() * random.random())


def test_a_seed_gives_the_same_bits_twice():
    def run(seed, outer):
        trainer = toys.trainer(Wrapped(noisy), seed=seed)
        torch.manual_seed(outer), np.random.seed(outer), random.seed(outer)
        fit(trainer, DataLoader(TensorDataset(X, Y), 4, shuffle=True), (X, Y), epochs=2)
        scores = [row["valid_loss"] for row in trainer.history.rows]
        return weights(trainer.model).tolist(), scores, trainer.predict(X).tolist()

    assert run(1, outer=0) == run(1, outer=5) != run(2, outer=0)


def test_a_drawn_seed_follows_torch_and_is_recorded():
    seeds = [toys.trainer(seed=None).seed for _ in range(2)]  # Making the model seeds torch.
    assert seeds[0] == seeds[1] != td.Trainer(nn.Linear(1, 1), F.mse_loss).seed


def test_a_refused_prediction_uses_up_no_draws():
    x = torch.ones(8, 4)
    one, other = (td.Trainer(Wrapped(lambda _, x: torch.rand_like(x)), seed=0) for _ in range(2))
    with pytest.raises(td.TreadleError):
        one.predict(x, batch_size=0)
    assert np.array_equal(one.predict(x), other.predict(x))
    assert not np.array_equal(one.predict(x), one.predict(x))


def test_validation_does_not_change_what_is_trained():
    first, second = toys.trainer(Wrapped(noisy)), toys.trainer(Wrapped(noisy))
    fit(first, (X, Y), epochs=3, batch_size=8)
    fit(second, (X, Y), (X, Y), epochs=3, batch_size=8)
    assert torch.equal(weights(first.model), weights(second.model))


def test_global_generators_and_grad_mode_are_left_alone():
    def draw():
        return torch.rand(1).item(), np.random.normal(), random.random()

    def start():
        torch.manual_seed(3), np.random.seed(3), random.seed(3)
        return [draw()]  # NumPy now holds the second of a pair of normal draws.

    trainer = toys.trainer(Wrapped(noisy))
    expected = start() + [draw() for _ in range(6)]
    drawn = start()
    with torch.no_grad():
        fit(trainer, Samples(X, Y), (X, Y))
        drawn.append(draw())
        for _ in trainer.steps((X, Y), steps=3, progress=False):
            assert not torch.is_grad_enabled()
            drawn.append(draw())
        trainer.evaluate(Samples(X, Y))
        drawn.append(draw())
        trainer.predict(X)
        drawn.append(draw())
        assert not torch.is_grad_enabled()
    assert drawn == expected


def test_lazy_modules_are_trained():
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
    history = fit(toys.trainer(model, lr=0.05), (X, Y), (X, Y), epochs=10)
    assert history.rows[-1]["train_loss"] < history.rows[0]["train_loss"] / 2


def test_tied_weights_stay_tied_and_get_both_gradients():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    reference = copy.deepcopy(model)
    F.cross_entropy(reference(X), Y).backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    fit(toys.trainer(model, optimizer="sgd", lr=0.1), (X, Y))
    assert model[2].weight is model[0].weight
    torch.testing.assert_close(weights(model), weights(reference), atol=1e-6, rtol=0)


def test_model_kwargs_reach_the_model_in_every_verb():
    seen = []
    trainer = toys.trainer(Wrapped(lambda net, x, tag=None: seen.append(tag) or net(x)))
    fit(trainer, (X, Y), (X, Y), model_kwargs={"tag": "fit"})
    trainer.evaluate((X, Y), model_kwargs={"tag": "evaluate"})
    trainer.predict(X, model_kwargs={"tag": "predict"})
    trainer.predict(X)
    assert seen == ["fit", "fit", "evaluate", "predict", None]


def test_output_to_a_file_is_a_line_an_epoch(capsys):
    toys.trainer().fit(classes(400), epochs=3, batch_size=2)
    printed = capsys.readouterr()
    assert len(printed.out.splitlines()) == 4
    assert not {"\r", "\x1b"} & set(printed.out + printed.err)


def test_importing_treadle_imports_nothing_heavy():
    code = "import sys, torch; old = {*sys.modules}; import treadle; print(*{*sys.modules} - old)"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    heavy = {"pandas", "matplotlib", "torchmetrics", "tqdm", "safetensors", "filelock", "sklearn"}
    heavy |= {"scipy", "sympy", "torch._dynamo", "torch._inductor"}
    assert not heavy & set(result.stdout.split())
