import pytest
import torch
from adapted import DATA, QUIET, base, lora
from tiered import (
    MODEL,
    REGIONS,
    WHOLE,
    OwnAdamW,
    assert_compiled_means_the_same,
    assert_same,
    quick,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import treadle as td
from treadle.compile.internals import compile_time

pytestmark = [
    pytest.mark.skipif(not compile_time.may_patch(), reason="torch is patched only where tested"),
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated"),
]
# An older Dynamo breaks the graph at some of these, and must train the same weights.
BEST = WHOLE if torch.__version__ >= "2.13" else REGIONS


def fitted(checkpointed, task, optimizer):
    model = base(dropout=0.2)
    if checkpointed:
        model.gradient_checkpointing_enable()
    model = lora(model, lora_dropout=0.2).double()
    settings = {"optimizer": optimizer, "lr": 0.01, "compile": True, "device": "cpu", "seed": 0}
    trainer = td.Trainer(model, task=task and task(), **settings)
    trainer.fit(DATA, steps=4, **QUIET)
    return trainer


@quick
def test_lora_with_dropout_compiles_whole_and_draws_the_same_masks_again():
    plain, checkpointed = (fitted(each, td.CausalLM, "adamw") for each in (False, True))
    assert checkpointed.explain().startswith(WHOLE), checkpointed.explain()
    assert_same(checkpointed.model, plain.model)


@quick
def test_the_input_hook_does_not_stop_the_model_tier():
    explained = fitted(True, None, OwnAdamW).explain()
    assert explained.startswith(MODEL), explained
    assert "verified" in explained


@quick
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_after_frozen_layers_compiles_whole(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            x = self[0](x).requires_grad_()
            return self[2](checkpoint(self[1], x, use_reentrant=reentrant))

    model = Checkpointed(nn.Linear(4, 5).requires_grad_(False), nn.Linear(5, 5), nn.Linear(5, 3))
    assert_compiled_means_the_same(model.double(), BEST)


@quick
@pytest.mark.parametrize("restores", [True, False])
def test_a_checkpointed_block_may_set_only_what_it_puts_back(restores):
    class Shared:
        def __init__(self):
            self.scale = None

    shared = Shared()

    class Checkpointed(nn.Linear):
        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=False)

        def block(self, x):
            shared.scale = x.abs().mean()
            try:
                return super().forward(x) * shared.scale
            finally:
                if restores:
                    shared.scale = None

    assert_compiled_means_the_same(Checkpointed(4, 3).double(), BEST if restores else REGIONS)


@quick
@pytest.mark.parametrize("spelling", ["method", "attribute"])
def test_a_loss_on_the_gradient_of_the_input_compiles_whole(spelling):
    def physics(model, batch):
        x = batch[0]
        if spelling == "attribute":
            x.requires_grad = True
        else:
            x.requires_grad_(True)
        u = model(x)
        (slope,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
        (curve,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curve + u - x.sin()).square().mean()

    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    assert_compiled_means_the_same(model, BEST, loss=None, task=physics)
