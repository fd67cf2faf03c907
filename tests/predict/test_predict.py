import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import treadle as td

X = torch.randn(12, 4, 4, generator=torch.Generator().manual_seed(0))


class Counting(nn.Linear):
    def __init__(self, function):
        super().__init__(1, 1)
        self.function, self.calls = function, []

    def forward(self, x):
        self.calls.append(None)
        return self.function(x)


OUTPUTS = {
    "first": lambda x: x,
    "second": lambda x: x.transpose(0, 1),
    "last": lambda x: {"a": x.permute(1, 2, 0).numpy()},
    "two layers": lambda x: x[:, :2].transpose(0, 1),
    "flattened": lambda x: x.flatten(0, 1),
    "squeezed": lambda x: x.squeeze(),
    "list of outputs": lambda x: [x[:, 0], x[:, :1].transpose(0, 1)],
    "list of samples": lambda x: list(x),
}


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("size", [1, 2, 4])
def test_equal_batches_give_what_one_large_batch_does(name, size):
    model = Counting(OUTPUTS[name])
    trainer = td.Trainer(model, F.mse_loss)
    whole = trainer.predict(X, batch_size=None)
    np.testing.assert_equal(trainer.predict(X, batch_size=size), whole)
    np.testing.assert_equal(trainer.predict(DataLoader(X, size)), whole)
    assert len(model.calls) == 1 + 2 * 12 // size


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_collate_function_shows_its_own_layout(batch_first):
    def collate(samples):
        return tuple(pad_sequence(each, batch_first) for each in zip(*samples, strict=True))

    samples = [(X[0, :3], X[0, :3, 0]), *zip(X[1:], X[1:, :, 0], strict=True)]
    trainer = td.Trainer(Counting(lambda x: x), F.mse_loss)
    for data, size in (
        (td.Batches(samples, collate), 4),
        (
            DataLoader(samples, 4, collate_fn=collate),
            "auto",
        ),
    ):
        found = trainer.predict(data, batch_size=size, with_targets=True)
        np.testing.assert_equal(found, tuple(each.numpy() for each in collate(samples)))


def test_a_model_for_one_batch_size_is_refused_only_where_samples_could_be_mixed_up():
    trainer = td.Trainer(Counting(lambda x: x.view(4, 4, 4)), F.mse_loss)
    with pytest.raises(td.ModelError, match="smaller last batch"):
        trainer.predict(X, batch_size=4)
    trainer = td.Trainer(Counting(lambda x: x.view(1, 1, 16)), F.mse_loss)
    np.testing.assert_array_equal(trainer.predict(X, batch_size=1), X.view(12, 1, 16))


def test_the_extra_batch_leaves_recomputed_statistics_alone():
    model, x = nn.BatchNorm1d(4), X[:, 0]
    td.recompute_batch_norm(td.Trainer(model, F.mse_loss), x, batch_size=4, shuffle=False)
    torch.testing.assert_close(model.running_mean, x.mean(0))
    torch.testing.assert_close(model.running_var, x.view(3, 4, 4).var(1).mean(0))
