import pytest
import torch
import torch.nn.functional as F
from data.sources import Noisy, NoisyStream, opened
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle as td


@pytest.mark.parametrize("rows", [8, 9, 11])
@pytest.mark.parametrize("make", [lambda rows: (torch.arange(rows),), Noisy, NoisyStream])
def test_drop_last_drops_what_a_dataloader_does(make, rows):
    source = opened(make(rows), batch_size=4, training=True, drop_last=True)
    wanted = [batch.tolist() for batch in DataLoader(range(rows), 4, drop_last=True)]
    assert [batch[-1].tolist() for batch in source.epoch(0)] == wanted


@pytest.mark.parametrize(
    ("data", "size", "message"),
    [
        (torch.zeros(3), 4, "would drop them all"),
        (NoisyStream(3), 4, "would drop them all"),
        (DataLoader(Noisy()), "auto", "Leave drop_last out"),
    ],
)
def test_drop_last_is_refused_where_it_cannot_apply(data, size, message):
    with pytest.raises(td.TreadleError, match=message):
        list(opened(data, batch_size=size, training=True, drop_last=True).epoch(0))


def test_drop_last_spares_validation_and_is_compared_on_resume(tmp_path):
    def fit(epochs, **options):
        trainer = td.Trainer(model, F.mse_loss, seed=0, run=td.Run(tmp_path, resume=True))
        return trainer.fit(data, data, epochs=epochs, batch_size=4, progress=False, **options)

    model, data = nn.Linear(2, 2), TensorDataset(torch.randn(11, 2), torch.randn(11, 2))
    (row,) = fit(1, drop_last=True).rows
    assert row["step"] == 2
    x, y = data.tensors
    assert row["valid_loss"] == pytest.approx(F.mse_loss(model(x), y).item())
    with pytest.raises(td.RunError, match="drop_last"):
        fit(2)
    assert "drop_last" not in opened(data).fingerprint()  # As in older runs.


def test_reused_features_cover_the_rows_that_the_first_epoch_drops():
    def fit(reuse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 4).requires_grad_(False), nn.Linear(4, 2))
        trainer = td.Trainer(model, F.mse_loss, seed=0, compile=False)
        options = {"batch_size": 4, "drop_last": True, "reuse_features": reuse, "progress": False}
        trainer.fit((torch.randn(11, 2), torch.randn(11, 2)), epochs=3, **options)
        return model.state_dict()

    torch.testing.assert_close(fit(True), fit(False))
