import pytest
import torch
from adapted import DATA, base, logits, lora, trainable
from architectures import build
from safetensors.torch import load_file, save_file

import treadle as td


def disturbed(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += parameter.requires_grad * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "vit"])  # Tied, fused and renamed weights.
def test_a_sharded_folder_is_loaded(name, tmp_path):
    source, model = disturbed(build(name)), build(name)
    source.save_pretrained(tmp_path, max_shard_size=2000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    random = torch.get_rng_state()
    td.load_weights(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


def test_a_folder_without_the_head_reports_what_does_not_fit(tmp_path):
    source, model = disturbed(base()).transformer, base(tie_word_embeddings=False, n_positions=12)
    source.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"extra": torch.ones(1)}, file)
    with pytest.raises(td.RunError, match="strict=False"):
        td.load_weights(model, tmp_path)
    report = td.load_weights(model, tmp_path, strict=False)
    assert (report.missing, report.unexpected) == (["lm_head.weight"], ["extra"])
    assert report.mismatched == {"transformer.wpe.weight": ((16, 8), (12, 8))}
    assert torch.equal(model.transformer.wte.weight, source.wte.weight)


@pytest.mark.parametrize(
    "settings", [{}, {"use_dora": True, "bias": "lora_only"}, {"modules_to_save": ["ln_f"]}]
)
def test_an_adapter_is_loaded(settings, tmp_path):
    source, models = disturbed(lora(**settings)), [lora(**settings) for _ in range(3)]
    source.save_pretrained(tmp_path)
    report = td.load_weights(models[0], tmp_path / "adapter_model.safetensors")
    assert set(report.loaded) == trainable(source) == trainable(models[0])
    td.Trainer(models[1], device="cpu").load(tmp_path)
    for model in models[:2]:
        assert torch.equal(logits(model), logits(source))
    found = td.Trainer(models[2]).evaluate(DATA, at=tmp_path)
    assert found == pytest.approx(td.Trainer(source).evaluate(DATA))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (base, "get_peft_model"),
        (lambda: lora(lora_alpha=3), "lora_alpha=8, but the model's has 3"),
        (lambda: lora(r=3), "2 mismatched"),
        (lambda: lora(target_modules=["c_attn", "c_fc"]), "2 missing"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(model, message, tmp_path):
    lora().save_pretrained(tmp_path)
    with pytest.raises(td.RunError, match=message):
        td.load_weights(model(), tmp_path)
