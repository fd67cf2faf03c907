import pytest
from adapted import DATA, QUIET, base, lora
from tiered import MODEL, WHOLE, OwnAdamW, assert_same, quick

import treadle as td
from treadle.compile.internals import compile_time

pytestmark = [
    pytest.mark.skipif(not compile_time.may_patch(), reason="torch is patched only where tested"),
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated"),
]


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
