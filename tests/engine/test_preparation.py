import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle as td

X = torch.arange(40.0).reshape(20, 2) / 40
DATA = X, X[:, :1]


def make(**arguments):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(0.3), nn.Linear(2, 1))
    return td.Trainer(model, None if "task" in arguments else F.mse_loss, seed=0, **arguments)


class Reader(td.Transform):
    def __init__(self):
        self.sums = []

    def prepare(self, batches):
        torch.rand(3)
        next(iter(batches))
        self.sums.append(sum(x.sum().item() for x, _ in batches))


class Double(td.Transform):
    def on_batch(self, batch, training):
        return batch if training else (2 * batch[0], batch[1])


class Initialising:
    def prepare(self, model, batches):
        print("prepared")  # A checkpoint or a reset would restore a counter.
        model[1].bias.copy_(torch.cat([y for _, y in batches]).mean())

    def __call__(self, model, batch):
        return F.mse_loss(model(batch[0]), batch[1])


@pytest.fixture
def prepared(capsys):
    """Return a function that counts the calls of `prepare` since it was last called."""
    return lambda: capsys.readouterr().out.count("prepared")


class Positioned:
    at = 0

    def __iter__(self):
        for _ in range(5):
            self.at += 1
            yield X * self.at, DATA[1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def loader(generator=None):
    return DataLoader(TensorDataset(*DATA), 4, shuffle=True, generator=generator)


@pytest.mark.parametrize(
    "data", [lambda: DATA, loader, lambda: loader(torch.Generator().manual_seed(1)), Positioned]
)
def test_reading_leaves_the_fit_as_it_was(data):
    plain, read = make(), make(callbacks=[Reader()])
    for trainer in (plain, read):
        trainer.fit(data(), epochs=2, progress=False)
    assert plain.history.steps.equals(read.history.steps)


def test_batches_have_been_through_the_earlier_transforms_only():
    before, after = Reader(), Reader()
    make(callbacks=[before, Double(), after]).fit(DATA, batch_size=6, progress=False)
    assert before.sums + after.sums == pytest.approx([19.5, 39])


def test_a_generator_cannot_be_read_twice():
    with pytest.raises(td.DataError, match=r"Reader\.prepare reads .* only once"):
        make(callbacks=[Reader()]).fit(iter([DATA]), progress=False)


def test_an_endless_stream_is_read_as_far_as_the_fit_goes():
    class Endless:
        def __iter__(self):
            return itertools.repeat(DATA)

    make(callbacks=[reader := Reader()]).fit(Endless(), steps=3, progress=False)
    assert reader.sums == pytest.approx([3 * 19.5])


def test_a_resume_prepares_nothing(tmp_path, prepared):
    for epochs, calls in ((1, 1), (2, 0)):
        task, reader = Initialising(), Reader()
        trainer = make(task=task, callbacks=[reader], run=td.Run(tmp_path, resume=True))
        trainer.fit(DATA, epochs=epochs, progress=False)
        assert prepared() == calls
        assert len(reader.sums) == 1  # The resume brings back the first, and adds none.


def test_a_task_prepares_once_and_again_after_a_reset(prepared):
    trainer = make(task=Initialising(), callbacks=[reader := Reader()])
    trainer.fit(DATA, steps=0, progress=False)
    assert trainer.model[1].bias.item() == pytest.approx(DATA[1].mean())
    trainer.fit(DATA, progress=False)
    assert (prepared(), len(reader.sums)) == (1, 2)
    trainer.reset()
    trainer.fit(DATA, progress=False)
    assert prepared() == 1


@pytest.mark.parametrize("name", ["saved", "saved.safetensors"])
def test_loaded_weights_are_not_initialised(tmp_path, name, prepared):
    trained = make(task=Initialising())
    trained.fit(DATA, progress=False)
    trainer = make(task=Initialising())
    trainer.load(trained.save(tmp_path / name))
    trainer.fit(DATA, progress=False)
    assert prepared() == 1  # That of the first trainer.


@pytest.mark.parametrize("way", ["load", "transfer", "freeze"])
def test_prepare_leaves_pretrained_weights_and_sets_the_rest(way):
    class Filling(Initialising):
        def prepare(self, model, batches):
            for tensor in model.state_dict().values():
                tensor.fill_(7)

    source = nn.BatchNorm1d(2)
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    if way == "load":
        td.load_weights(model[0], source.state_dict())
    elif way == "transfer":
        td.transfer_weights(model, source, rename={"": "0"})
    trainer = td.Trainer(model.double(), task=Filling())
    if way == "freeze":
        trainer.freeze("0")
    with pytest.warns(td.TreadleWarning, match=r"prepare changed \['0.weight'.* put back"):
        trainer.fit(DATA, steps=0, progress=False)
    torch.testing.assert_close(model[0].state_dict(), source.double().state_dict())
    assert model[1].weight.eq(7).all()


class Sevens(Initialising):
    def prepare(self, model, batches):
        for parameter in model.parameters():
            parameter.fill_(7)


def layers():
    return nn.Sequential(
        nn.Sequential(nn.Linear(2, 3, bias=False), nn.LayerNorm(3)), nn.Linear(3, 1)
    )


@pytest.mark.parametrize(
    "way", ["own initialisation", "load_state_dict", "a trainer that was reset"]
)
def test_prepare_sets_what_treadle_did_not_load_whatever_has_written_to_it(way):
    model = layers()
    if way == "load_state_dict":
        model.load_state_dict(layers().state_dict())
    elif way == "a trainer that was reset":
        (trainer := td.Trainer(model, F.mse_loss)).fit(DATA, epochs=2, progress=False)
        trainer.reset()
    else:
        for parameter in model.parameters():
            nn.init.normal_(parameter)
    td.Trainer(model, task=Sevens()).fit(DATA, steps=0, progress=False)
    assert all(parameter.eq(7).all() for parameter in model.parameters())


def test_prepare_leaves_what_another_trainer_trained_and_sets_a_new_head():
    td.Trainer(model := layers(), F.mse_loss).fit(DATA, epochs=2, progress=False)
    trained, model[1] = model[0][0].weight.clone(), nn.Linear(3, 1)
    with pytest.warns(td.TreadleWarning, match="put back"):
        td.Trainer(model, task=Sevens()).fit(DATA, steps=0, progress=False)
    assert model[0][0].weight.equal(trained)
    assert model[1].weight.eq(7).all()


def test_prepare_leaves_what_from_pretrained_read_and_sets_what_it_lacked(tmp_path):
    from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2Model

    config = GPT2Config(vocab_size=8, n_positions=4, n_layer=1, n_embd=4, n_head=1)
    (source := GPT2Model(config)).save_pretrained(tmp_path)
    model = GPT2ForSequenceClassification.from_pretrained(tmp_path)
    with pytest.warns(td.TreadleWarning, match="put back"):
        td.Trainer(model, task=Sevens()).fit(DATA, steps=0, progress=False)
    torch.testing.assert_close(model.transformer.state_dict(), source.state_dict())
    assert model.score.weight.eq(7).all()
    td.Trainer(source, task=Sevens()).fit(DATA, steps=0, progress=False)
    assert source.wte.weight.eq(7).all()


def test_the_copies_of_a_cross_validation_are_as_loaded_as_their_model():
    td.transfer_weights(model := layers(), layers())
    with pytest.warns(td.TreadleWarning, match="put back"):
        found = td.cross_validate(model, None, DATA, task=Sevens(), cv=2, lr=0, progress=False)
    torch.testing.assert_close(found.ensemble.models[1].state_dict(), model.state_dict())
