import numpy as np
import pytest
import torch
import toys
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import classes, mlp, weights

import treadle as td


def test_summary_has_shapes_and_leaves_no_trace():
    model = mlp(3, nn.BatchNorm1d(8))
    trainer = toys.trainer(model, callbacks=[td.Standardize()])
    trainer.freeze("0")
    before = weights(model)
    summary = trainer.summary(classes(), batch_size=5)
    assert summary.rows == [
        ("0", "Linear", "[5, 8]", 40, 40),
        ("1", "BatchNorm1d", "[5, 8]", 16, 0),
        ("2", "Tanh", "[5, 8]", 0, 0),
        ("3", "Linear", "[5, 3]", 27, 0),
    ]
    assert repr(summary).endswith("83 parameters: 43 trainable, 40 frozen")
    assert torch.equal(before, weights(model))
    assert model.training


def test_summary_counts_each_weight_once_and_escapes_names():
    model = nn.ModuleDict({"<script>": nn.Linear(4, 4), "tied": nn.Linear(4, 4)})
    model["tied"].weight = model["<script>"].weight
    model["attention"] = nn.MultiheadAttention(4, 1)
    model.position = nn.Parameter(torch.zeros(7))
    summary = toys.trainer(model).summary()
    assert summary.parameters == sum(parameter.numel() for parameter in model.parameters())
    assert "<script>" not in summary._repr_html_()


def test_summary_runs_a_users_task():
    trainer = toys.trainer(task=lambda model, batch: model(batch["x"][:2]).sum())
    assert trainer.summary({"x": classes()[0]}).rows[-1].output == "[2, 3]"


@pytest.mark.parametrize("loader", [False, True])
def test_layer_outputs_are_in_order_and_from_before_in_place_layers(loader):
    model, (x, y) = mlp(3, nn.ReLU(inplace=True), nn.Dropout()), classes(70)
    data = DataLoader(TensorDataset(x, y), 8) if loader else x.numpy()
    found = toys.trainer(model).layer_outputs(data, ["0", nn.Dropout])
    expected = model[0](x).detach()
    np.testing.assert_allclose(found["0"], expected, atol=1e-6)
    np.testing.assert_allclose(found["2"], expected.relu(), atol=1e-6)


def test_a_layer_that_runs_twice_gives_a_list():
    x, net = classes(70)[0], nn.Linear(4, 4)
    model = toys.Wrapped(lambda net, x: net(net(x)), net)
    model.idle = nn.ReLU()
    first, second = toys.trainer(model).layer_outputs(x, "net")["net"]
    np.testing.assert_allclose([first, second], [net(x).detach(), model(x).detach()], atol=1e-6)
    with pytest.raises(td.ModelError, match=r"None of the modules \['idle'\] ran"):
        toys.trainer(model).layer_outputs(x, "idle")


def test_a_shuffling_loader_is_refused():
    with pytest.raises(td.DataError, match="shuffles"):
        toys.trainer().layer_outputs(DataLoader(TensorDataset(*classes()), shuffle=True))
