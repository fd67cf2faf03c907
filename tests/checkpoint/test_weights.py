import argparse
import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from treadle.checkpoint.format.checkpoint import read_checkpoint
from treadle.checkpoint.format.writer import write_checkpoint
from treadle.checkpoint.storage.folder import RunFolder
from treadle.checkpoint.storage.run import Run
from treadle.checkpoint.weight_files import read_foreign
from treadle.checkpoint.weights import load_weights
from treadle.errors import RunError


def network(width=3):
    return nn.Sequential(OrderedDict(module=nn.Linear(2, 2), head=nn.Linear(2, width)))


def tied():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    return model


def test_every_source(tmp_path):
    weights = network().state_dict()
    save_file(weights, tmp_path / "a.safetensors")
    torch.save(weights, tmp_path / "a.bin")
    torch.save({"model": weights, "loss": np.float32(1)}, tmp_path / "a.pt")
    torch.save({"state_dict": weights, "loss": torch.ones(1)}, tmp_path / "a.ckpt")
    torch.save({"model_state_dict": weights, "model": "mlp"}, tmp_path / "a.pth")
    write_checkpoint(tmp_path / "checkpoint", weights, None, {})
    checkpoint = read_checkpoint(tmp_path / "checkpoint")
    with RunFolder(Run(tmp_path / "run"), {}) as folder:
        folder.save(weights, None, {"step": 0})
    for source in [*tmp_path.iterdir(), weights, checkpoint]:
        model = network()
        assert load_weights(model, source).loaded == list(weights)
        torch.testing.assert_close(model.state_dict(), weights)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.module."])
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_wrappers_go_and_a_real_module_stays(prefix, wrap):
    source, model = network(), network()
    source.register_parameter("weight", nn.Parameter(torch.ones(2, 2)))
    model.register_parameter("weight", nn.Parameter(torch.zeros(2, 2)))
    weights = {
        prefix + key.replace("head.", "head._orig_mod."): value
        for key, value in (source.state_dict() | {"head.total_ops": torch.ones(1)}).items()
    }
    load_weights(wrap(model), weights)
    torch.testing.assert_close(model.state_dict(), source.state_dict())


def test_tied_weights():
    model = tied()
    assert not load_weights(model, {"1.weight": torch.ones(3, 2)}).missing
    assert model[0].weight is model[1].weight
    assert model[0].weight.sum() == 6
    with pytest.raises(RunError, match="tied in the model but differ"):
        load_weights(model, {"0.weight": torch.ones(3, 2), "1.weight": torch.zeros(3, 2)})


def test_a_misfit_is_reported_and_changes_nothing_when_strict():
    model, weights = network(), network(5).state_dict() | {"extra": torch.ones(1)}
    del weights["head.bias"]
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RunError, match=r"head\.weight is \(5, 2\) but the model's is \(3, 2\)"):
        load_weights(model, weights)
    torch.testing.assert_close(model.state_dict(), before)
    report = load_weights(model, weights, strict=False)
    assert report.loaded == ["module.weight", "module.bias"]
    assert (report.missing, report.unexpected) == (["head.bias"], ["extra"])
    with pytest.raises(RunError, match="Nothing in the mapping matches"):
        load_weights(model, {"extra": torch.ones(1)}, strict=False)


def test_a_lazy_model():
    model, source = nn.LazyLinear(3), nn.Linear(2, 3)
    load_weights(model, source.state_dict())
    assert torch.equal(model.weight, source.weight)


def test_bad_files_are_named(tmp_path):
    torch.save({"args": argparse.Namespace()}, tmp_path / "objects.pt")
    torch.save([1], tmp_path / "list.pt")
    for name in ("text.pt", "text.safetensors", "text.csv"):
        (tmp_path / name).write_text("hello")
    for path in [*tmp_path.iterdir(), tmp_path / "absent.pt", tmp_path]:
        with pytest.raises(RunError, match=path.name):
            load_weights(network(), path)


@pytest.mark.parametrize("key", ["optimizer", "optimizer_state_dict", "optimizer_states"])
def test_optimizer_and_epoch(tmp_path, key):
    model = network()
    state = torch.optim.SGD(model.parameters(), lr=0.5).state_dict()
    stored = [state] if key == "optimizer_states" else state
    torch.save({"model": model.state_dict(), key: stored, "epoch": 4}, tmp_path / "a.pt")
    found = read_foreign(tmp_path / "a.pt")
    assert (found.optimizer, found.epoch) == (state, 4)
