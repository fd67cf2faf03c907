import pytest
import torch
import toys
from runs_by_trainer import same
from staged import Net
from torch import nn

import treadle as td


@pytest.mark.parametrize("kind", ["model", "wrapped", "file", "run", "opened"])
def test_from_every_source(tmp_path, kind):
    old, new = Net(seed=1), Net()
    trainer = toys.trainer(old, run=tmp_path / "run")
    toys.fit(trainer, toys.classes())
    source = {
        "model": old,
        "wrapped": nn.DataParallel(old),
        "file": trainer.save(tmp_path / "weights.safetensors"),
        "run": tmp_path / "run",
        "opened": td.Run.open(tmp_path / "run"),
    }[kind]
    report = td.transfer_weights(new, source, exclude="head")
    assert same(new.body.state_dict(), old.body.state_dict())
    assert same(new.head.state_dict(), Net().head.state_dict())
    assert str(report) == "9 loaded; 2 excluded (head.weight, head.bias)"


def test_a_head_of_another_shape_is_reported():
    report = td.transfer_weights(Net(classes=5), Net())
    assert report.mismatched == {"head.weight": ((3, 8), (5, 8)), "head.bias": ((3,), (5,))}


def test_head_is_a_whole_name():
    def make():
        return nn.ModuleDict({name: nn.Linear(2, 2) for name in ("multihead_attention", "head")})

    report = td.transfer_weights(make(), make(), exclude="head")
    assert report.loaded == ["multihead_attention.weight", "multihead_attention.bias"]


def test_matching_nothing_is_an_error():
    with pytest.raises(td.RunError, match="Nothing in the Linear matches"):
        td.transfer_weights(Net(), nn.Linear(1, 1))
    with pytest.raises(td.RunError, match="apart from counters"):
        td.transfer_weights(nn.BatchNorm1d(2), nn.BatchNorm1d(3))
    with pytest.raises(td.RunError, match="leaves out everything"):
        td.transfer_weights(Net(), Net(), exclude="*")
    with pytest.raises(td.SettingError, match="named 'haed'"):
        td.transfer_weights(Net(), Net(), exclude="haed")


def test_rename():
    old, new = Net(seed=1), Net()
    report = td.transfer_weights(new, old.body, rename={"": "body"})
    assert same(new.body.state_dict(), old.body.state_dict())
    assert report.missing == ["head.weight", "head.bias"]


def test_a_tied_head_follows_its_embedding():
    def make():
        return nn.ModuleDict({"embed": nn.Embedding(5, 3), "head": nn.Linear(3, 5)})

    old, new = make(), make()
    new.head.weight = new.embed.weight
    report = td.transfer_weights(new, old, exclude="head")
    assert new.head.weight is new.embed.weight
    assert torch.equal(new.embed.weight, old.embed.weight)
    assert (report.loaded, report.excluded) == (["embed.weight", "head.weight"], ["head.bias"])


def test_the_source_may_be_the_run_that_a_trainer_was_given(tmp_path):
    run, old, new = td.Run(tmp_path), nn.Linear(2, 1), nn.Linear(2, 1)
    data = torch.randn(4, 2), torch.randn(4, 1)
    td.Trainer(old, nn.MSELoss(), run=run).fit(data, progress=False)
    td.transfer_weights(new, run)
    assert torch.equal(new.weight, old.weight)
