import copy

import peft
import pytest
import torch
from adapted import DATA, QUIET, base, lora, trainable

import treadle as td


def reloaded(trainer, folder):
    trainer.unfreeze()
    trainer.load(trainer.save(folder / "state"))


def reset(trainer, folder):
    trainer.fine_tune(DATA, **QUIET)
    trainer.reset()


VERBS = {
    "unfreeze": lambda t, _: t.unfreeze(),
    "unfreeze a block": lambda t, _: t.unfreeze("*.h.0"),
    "freeze and unfreeze": lambda t, _: (t.freeze("*"), t.unfreeze()),
    "spare a block": lambda t, _: t.freeze(except_="*.h.0"),
    "probe a block": lambda t, _: t.linear_probe(DATA, head="*.h.0", **QUIET),
    "fine-tune gradually": lambda t, _: t.fine_tune(DATA, gradual=1, layer_decay=0.5, **QUIET),
    "find_lr": lambda t, _: t.find_lr(DATA, steps=12, end=0.1),
    "load": reloaded,
    "reset": reset,
}


@pytest.mark.parametrize("verb", VERBS)
def test_the_base_stays_frozen(verb, tmp_path):
    model = lora(base(tie_word_embeddings=False), bias="lora_only")
    adapters, before = trainable(model), copy.deepcopy(model.state_dict())
    trainer = td.Trainer(model, task=td.CausalLM(), lr=0.01, compile=False)
    VERBS[verb](trainer, tmp_path)
    trainer.fit(DATA, **QUIET)
    changed = {
        key for key, value in model.state_dict().items() if not value.cpu().equal(before[key])
    }
    assert changed == adapters == trainable(model)


def adalora():
    config = peft.AdaLoraConfig(total_step=10, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(base(), config)


@pytest.mark.parametrize("build", [adalora, lambda: lora(trainable_token_indices=[5, 6])])
def test_fine_tune_trains_what_peft_does(build):
    model = build()
    adapters = trainable(model)
    td.Trainer(model, compile=False).fine_tune(DATA, **QUIET)
    assert trainable(model) == adapters


def test_the_base_stays_frozen_in_an_ensemble():
    models = [lora(), lora()]
    adapters, before = trainable(models[0]), copy.deepcopy(models[0].state_dict())
    td.Ensemble(models, lr=0.01, compile=False, device="cpu").fit(DATA, epochs=2, **QUIET)
    for model in models:
        assert {k for k, v in model.state_dict().items() if not v.equal(before[k])} == adapters


def test_a_part_of_the_base_trains_only_if_it_is_named():
    model = lora(base(tie_word_embeddings=False))
    adapters, trainer = trainable(model), td.Trainer(model)
    with pytest.raises(td.SettingError, match=r"frozen base.*modules_to_save"):
        trainer.linear_probe(DATA, **QUIET)
    assert trainable(model) == adapters
    trainer.unfreeze("*.lm_head")
    assert trainable(model) - adapters == {"base_model.model.lm_head.weight"}


def test_a_probe_trains_the_adapters_copy_of_the_head():
    model = lora(base(tie_word_embeddings=False), modules_to_save=["lm_head"])
    td.Trainer(model, compile=False).linear_probe(DATA, **QUIET)
    assert trainable(model) == {"base_model.model.lm_head.modules_to_save.default.weight"}


@pytest.mark.filterwarnings("ignore:The normalisation layers")
@pytest.mark.parametrize("saved", [None, ["1"]])
def test_the_adapter_holds_the_whole_result_despite_a_norm_without_parameters(tmp_path, saved):
    def net():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4, affine=False))

    x, config = torch.randn(16, 4), peft.LoraConfig(target_modules=["0"], modules_to_save=saved)
    trainer = td.Trainer(peft.get_peft_model(net(), config), torch.nn.MSELoss(), lr=0.1)
    trainer.fit((x, x), epochs=3, progress=False)
    trainer.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(net(), tmp_path).eval()
    torch.testing.assert_close(loaded(x), trainer.model(x))
