import peft
import pytest
import torch
import transformers
from adapted import DATA, IDS, QUIET, base, logits, lora, saved_by_ranks
from jobs import on_ranks  # noqa: F401
from torch import nn

import treadle as td


def loaded(folder, model=None):
    if (folder / "adapter_config.json").exists():
        return peft.PeftModel.from_pretrained(model or base(), folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def loss_of(model):
    return model.eval()(IDS, labels=IDS).loss.item()


def prompted():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(base(), config)


@pytest.mark.parametrize("build", [base, lora, prompted])
def test_the_folder_holds_the_average_or_the_weights_asked_for(build, tmp_path):
    model = build()
    settings = {"lr": 0.05, "callbacks": [td.EMA(0.9)], "compile": False, "device": "cpu"}
    trainer = td.Trainer(model, task=td.CausalLM(), run=tmp_path / "run", **settings)
    trainer.fit(DATA, **QUIET)
    early = trainer.evaluate(DATA)["loss"]
    trainer.checkpoint("early")
    trainer.fit(DATA, epochs=3, **QUIET)
    live, averaged, folder = logits(model), trainer.evaluate(DATA)["loss"], tmp_path / "out"
    for at, wanted in [(None, averaged), ("early", early)]:
        trainer.save_pretrained(folder, at=at)
        found = td.Trainer(loaded(folder), task=td.CausalLM()).evaluate(DATA)["loss"]
        assert found == pytest.approx(wanted, abs=1e-6)
    assert torch.equal(logits(model), live)
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_many_ranks_write_one_folder(kind, on_ranks, tmp_path):  # noqa: F811
    for name, loss in on_ranks(saved_by_ranks, 2, kind, tmp_path)[0].items():
        assert loss_of(loaded(tmp_path / name)) == pytest.approx(loss, abs=1e-5)


def test_no_weight_that_trains_is_left_out(tmp_path):
    model = lora()
    trainer = td.Trainer(model, lr=0.05, compile=False, device="cpu")
    trainer.unfreeze("*.wte")
    trainer.fit(DATA, **QUIET)
    torch.testing.assert_close(logits(loaded(trainer.save_pretrained(tmp_path))), logits(model))
    trainer.unfreeze("*.ln_f")
    with pytest.raises(td.ModelError, match=r"ln_f.*modules_to_save"):
        trainer.save_pretrained(tmp_path)


def test_a_merged_model_is_not_written_as_an_adapter_or_beside_one(tmp_path):
    model = lora()
    trainer = td.Trainer(model)
    trainer.save_pretrained(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    merged = model.merge_and_unload()
    with pytest.raises(td.ModelError, match="no weights left"):
        trainer.save_pretrained(tmp_path)
    with pytest.raises(td.RunError, match="another folder"):
        td.Trainer(merged).save_pretrained(tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_plain_model_is_refused(tmp_path):
    with pytest.raises(td.ModelError, match=r"trainer\.save\("):
        td.Trainer(nn.Linear(1, 1)).save_pretrained(tmp_path)
