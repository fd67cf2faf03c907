import pytest
import torch
import toys
from runs_by_trainer import at_step, same
from staged import Net, trainable
from torch import nn

import treadle as td

DATA = toys.classes()


def modes_in_fit(trainer):
    seen = set()
    modules = list(trainer.model.named_modules())
    look = toys.callback(after_step=lambda _: seen.update(n for n, m in modules if m.training))
    toys.fit(trainer, DATA, callbacks=[look])
    return seen


@pytest.mark.parametrize("name", ["head", "fc", "classifier"])
def test_usual_heads_are_found_also_in_a_wrapper(name):
    inner = nn.ModuleDict({"multihead_attention": nn.Linear(1, 1), name: nn.Linear(1, 1)})
    for model, prefix in ((inner, ""), (nn.Sequential(nn.Identity(), inner), "1.")):
        toys.trainer(model).freeze(except_="head")
        assert trainable(model) == {prefix + name}


def test_no_such_head_lists_the_children():
    block = nn.ModuleDict({"fc": nn.Linear(1, 1)})
    trainer = toys.trainer(nn.ModuleDict({"block": block, "out": nn.Linear(1, 1)}))
    with pytest.raises(td.SettingError, match=r"no head .* children are \['block', 'out'\]"):
        trainer.freeze()
    with pytest.raises(td.SettingError, match=r"named 'fc'. For that name at any depth"):
        trainer.freeze("fc")
    assert trainable(trainer.model) == {"block.fc", "out"}


def test_names_and_patterns():
    trainer = toys.trainer(Net())
    trainer.freeze("body", except_="body.[34]")
    assert trainable(trainer.model) == {"body.3", "head"}
    trainer.freeze("head")
    trainer.unfreeze("*.1")
    assert trainable(trainer.model) == {"body.1", "body.3"}


def test_modes_follow_freezing():
    trainer = toys.trainer(Net())
    everything = {name for name, _ in trainer.model.named_modules()}
    trainer.freeze()
    assert modes_in_fit(trainer) == modes_in_fit(trainer) == {"", "head"}
    trainer.freeze(eval_mode=False)
    assert modes_in_fit(trainer) == everything
    trainer.freeze()
    trainer.model.requires_grad_(True)
    assert modes_in_fit(trainer) == everything


def test_freezing_from_a_callback_takes_effect_at_once():
    trainer, kept = toys.trainer(Net()), {}

    def freeze():
        trainer.freeze()
        kept.update({key: value.clone() for key, value in trainer.model.body.state_dict().items()})

    toys.fit(trainer, DATA, epochs=4, callbacks=[at_step(2, freeze)])
    assert same(kept, trainer.model.body.state_dict())


def test_a_weight_tied_to_the_backbone_stays_frozen():
    model = nn.ModuleDict({"embed": nn.Embedding(5, 3), "lm_head": nn.Linear(3, 5)})
    model.lm_head.weight = model.embed.weight
    trainer = toys.trainer(model)
    with pytest.warns(td.TreadleWarning, match="lm_head.weight is tied to embed.weight"):
        trainer.freeze()
    assert not model.embed.weight.requires_grad
    model.lm_head.bias = None
    with pytest.raises(td.SettingError, match=r"nothing in \['lm_head'\] could train"):
        trainer.freeze()
    trainer.freeze(except_=["lm_head", "embed"])
    assert model.embed.weight.requires_grad


def test_whole_numbers_are_not_thawed():
    model = Net()
    model.order = nn.Parameter(torch.arange(3), requires_grad=False)
    toys.trainer(model).unfreeze()
    assert not model.order.requires_grad
