"""What people do, and get wrong, when they port a script."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from toys import classes, mlp

import treadle as td

DATA = classes(13)


def objective(model, batch):
    loss = F.cross_entropy(model(batch[0]), batch[1])
    return td.Output(loss, logs={"kl": loss})


def trainer(**arguments):
    return td.Trainer(mlp(), F.cross_entropy, **arguments)


MISTAKES = {
    "task=objective": lambda: td.Trainer(mlp(), objective),
    "as loss=": lambda: td.Trainer(mlp(), task=nn.MSELoss()),
    "optimizer=optimizer": lambda: td.Trainer(m := mlp(), torch.optim.SGD(m.parameters())),
    "schedule=": lambda: trainer(callbacks=[td.ReduceOnPlateau()]),
    "as one tuple": lambda: td.split(*DATA),
    r"trainer\.export": lambda: trainer().save("model.onnx"),
    r"trainer\.model": lambda: td.export(trainer(), DATA[0], "model.pt2"),
    "nn.Module.*weights.pt": lambda: td.transfer_weights("weights.pt", mlp()),
    "run inside it, such as 'first'": lambda: (trainer(run="first").fit(DATA), td.report(".")),
    "ignore_index": lambda: trainer().fit((DATA[0], DATA[1] - 1)),
    "log_directions": lambda: td.Trainer(mlp(), task=objective).fit(
        DATA, DATA, callbacks=td.EarlyStopping("valid_kl")
    ),
}


@pytest.mark.parametrize("remedy", MISTAKES)
def test_a_usual_mistake_is_told_its_remedy(remedy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(td.TreadleError, match=remedy):
        MISTAKES[remedy]()


def test_a_scalar_in_place_of_its_tensor_is_pointed_out():
    beta = td.Scalar()
    with pytest.raises(TypeError, match=r"beta\.tensor"):
        td.Trainer(mlp(), task=lambda model, batch: beta * model(batch[0]).sum()).fit(DATA)


def test_batches_padded_to_their_own_lengths_give_an_array_for_each_sample():
    model = nn.Embedding(3, 2)
    batches = [(tokens, tokens) for tokens in (torch.randint(3, (4, 5)), torch.randint(3, (2, 7)))]
    found, targets = td.Trainer(model, F.cross_entropy).predict(batches, with_targets=True)
    rows = [row for tokens, _ in batches for row in tokens]
    for scores, target, row in zip(found, targets, rows, strict=True):
        np.testing.assert_array_equal(scores, model(row).detach())
        np.testing.assert_array_equal(target, row)


def test_a_layer_that_gives_packed_sequences_is_read_padded():
    class Packing(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(2, 5, batch_first=True)

        def forward(self, x, lengths):
            return self.rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][0]

    model, x = Packing(), torch.randn(3, 4, 2)
    found = td.Trainer(model, F.mse_loss).layer_outputs((x, torch.tensor([2, 4, 1])), "rnn")
    np.testing.assert_allclose(found["rnn"][0][0, :2], model.rnn(x[0, :2])[0].detach(), atol=1e-6)
    assert not found["rnn"][0][0, 2:].any()


def test_a_fit_that_is_passed_over_says_so(tmp_path, caplog):
    for passed_over in (False, True):
        trainer(run=td.Run(tmp_path, resume=True)).fit(DATA, progress=False)
        assert ("fit 1 has already ended" in caplog.text) == passed_over


def test_the_report_has_the_default_name_of_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer(run="run").fit(DATA, progress=False)
    assert td.report("run").samefile(tmp_path / "report.html")


def test_a_schedule_shows_in_a_notebook_without_pyplot(tmp_path):
    figure = td.Cosine().plot(10, path=tmp_path / "rate.png")
    assert figure._repr_png_()[:4] == (tmp_path / "rate.png").read_bytes()[:4] == b"\x89PNG"


def test_the_bar_leaves_out_the_validation_of_an_earlier_fit(capsys, monkeypatch):
    fitted = trainer()
    fitted.fit(DATA, DATA, progress=False)
    monkeypatch.setattr("treadle.callbacks.progress._in_notebook", lambda: True)
    fitted.fit(DATA)
    shown = capsys.readouterr().out
    assert "loss=" in shown
    assert "valid_loss" not in shown


def test_layers_in_a_plain_list_are_named_unless_they_are_frozen(recwarn):
    model = mlp()
    model.blocks = [nn.Linear(2, 2)]
    with pytest.warns(td.TreadleWarning, match=r"'blocks' will not be trained.*nn\.ModuleList"):
        td.Trainer(model, F.cross_entropy)
    model.blocks[0].requires_grad_(False)
    td.Trainer(model, F.cross_entropy)
    assert not recwarn.list


def test_freeze_takes_a_list_as_its_except_does():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(3)))
    td.Trainer(model).freeze(["0", "1"])
    assert [layer.weight.requires_grad for layer in model] == [False, False, True]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_torchscript_model_trains_as_the_plain_one():
    def fit(wrap):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double())
        x = torch.randn(40, 3)
        trainer = td.Trainer(model, nn.MSELoss(), optimizer="sgd", lr=0.1, seed=0)
        trainer.fit((x, x.sum(1)), (x, x.sum(1)), epochs=2, batch_size=8, progress=False)
        return trainer.state_dict()["model"]

    with warnings.catch_warnings(action="ignore"):  # torch has deprecated it.
        torch.testing.assert_close(fit(torch.jit.script), fit(lambda model: model))


def test_bfloat16_weights_bring_a_warning_only_if_they_train():
    model = mlp().bfloat16()
    with pytest.warns(td.TreadleWarning, match="rounded away"):
        td.Trainer(model, F.cross_entropy)
    model.requires_grad_(False)[-1].float().requires_grad_(True)
    with warnings.catch_warnings(action="error"):
        td.Trainer(model, F.cross_entropy)
