import numpy as np
import pytest
import torch
import torch.nn.functional as F
from adapted import DATA, IDS, QUIET, lora
from torch import nn

import treadle as td


def served(path):
    return torch.export.load(path).module()


@pytest.mark.parametrize("at", [None, "early"])
def test_the_program_has_the_average_and_the_scaling(at, tmp_path):
    x = 1e6 + np.random.default_rng(0).normal(size=(32, 3))  # float32 would lose its digits.
    data = x, 50 + 20 * (x[:, :1] - 1e6)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.BatchNorm1d(4), nn.Linear(4, 1))
    callbacks = [td.Standardize(target=True), td.EMA(0.9)]
    trainer = td.Trainer(model, F.mse_loss, lr=0.1, callbacks=callbacks, device="cpu")
    trainer.fit(data, **QUIET)
    trainer.snapshot("early")
    trainer.fit(data, **QUIET)
    before, wanted = trainer.predict(x), trainer.predict(x, at=at)
    program = served(trainer.export(x[:1], tmp_path / "m.pt2", at=at))
    np.testing.assert_allclose(program(torch.tensor(x)).detach(), wanted, rtol=1e-5)
    np.testing.assert_array_equal(trainer.predict(x), before)


def test_a_target_in_the_example_is_no_input_of_the_program(tmp_path):
    model, x, y = nn.Linear(4, 3), torch.randn(8, 4), torch.randint(3, (8,))
    trainer, path = td.Trainer(model, F.cross_entropy, device="cpu"), tmp_path / "m.pt2"
    program = served(trainer.export(torch.utils.data.TensorDataset(x, y), path))
    torch.testing.assert_close(program(x), model(x))
    program = served(trainer.export({"input": x, "labels": y}, path))
    torch.testing.assert_close(program(input=x), model(x))


def test_a_tuple_is_passed_as_arguments_with_the_fixed_keywords(tmp_path):
    class Scaled(nn.Bilinear):
        def forward(self, left, right, scale):
            return scale * super().forward(left, right)

    trainer, inputs = td.Trainer(Scaled(2, 2, 1), F.mse_loss, device="cpu"), torch.randn(2, 5, 2)
    fixed = {"model_kwargs": {"scale": 3}}
    program = served(trainer.export(tuple(inputs[:, :2]), tmp_path / "m.pt2", **fixed))
    wanted = trainer.predict(tuple(inputs), **fixed)
    np.testing.assert_allclose(program(*inputs).detach(), wanted, rtol=1e-5)


@pytest.mark.parametrize("task", [None, td.CausalLM])
def test_a_language_model_takes_other_lengths(task, tmp_path):
    trainer = td.Trainer(lora(), task=task and task(), lr=0.1, compile=False, device="cpu")
    trainer.fit(DATA, **QUIET)
    example = {"input_ids": IDS[:2, :4], "attention_mask": torch.ones(2, 4, dtype=torch.long)}
    program = served(trainer.export(example, tmp_path / "m.pt2"))
    batch = {"input_ids": IDS, "attention_mask": (torch.arange(10) < 3 + IDS[:, :1]).long()}
    found, wanted = program(**batch), trainer.predict(batch)
    if task is None:
        found, wanted = found["logits"], wanted["logits"]
    np.testing.assert_allclose(found.detach(), wanted, atol=1e-5)
