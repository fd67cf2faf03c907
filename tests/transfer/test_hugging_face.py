"""All that needs transformers, which is slow to import. The models are tiny and untrained."""

import copy
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toys

import treadle as td

TEXT = {
    "vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2,
    "intermediate_size": 8, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0,
}  # fmt: skip
GPT = {
    "vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0,
    "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0,
}  # fmt: skip
T5 = {
    "vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2,
    "dropout_rate": 0.0, "decoder_start_token_id": 0,
}  # fmt: skip
IMAGE = {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 10}
BART = {
    "vocab_size": 20, "d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2,
    "decoder_ffn_dim": 8, "dropout": 0.0, "use_cache": False,
}  # fmt: skip
KINDS = {
    "unshifted": ("BartForCausalLM", BART),
    "causal": ("GPT2LMHeadModel", GPT),
    "masked": ("BertForMaskedLM", TEXT),
    "seq2seq": ("T5ForConditionalGeneration", T5),
    "tokens": ("BertForTokenClassification", TEXT | {"num_labels": 20}),
    "classes": ("BertForSequenceClassification", TEXT | {"num_labels": 20}),
}


def build(name, settings):
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def texts(kind):
    ids = torch.randint(1, 20, (7, 6))
    mask = torch.arange(6) < torch.tensor([6, 6, 5, 2, 2, 3, 2])[:, None]
    labels = ids[:, 0] if kind == "classes" else ids.masked_fill(~mask, -100)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


@pytest.mark.parametrize("kind", KINDS)
def test_small_batches_equal_one_large_one(kind, tmp_path):
    model, data = build(*KINDS[kind]).double(), texts(kind)
    reference = copy.deepcopy(model)
    output = reference(**data)
    trainer = toys.trainer(model, None, optimizer="sgd", lr=0.5, accumulate=3, metrics=["accuracy"])
    assert trainer.evaluate(data, batch_size=3)["loss"] == pytest.approx(output.loss.item())
    np.testing.assert_allclose(trainer.predict(data, batch_size=3).logits, output.logits.detach())

    toys.fit(trainer, data, data, batch_size=3)
    output.loss.backward()
    torch.optim.SGD(reference.parameters(), lr=0.5).step()
    torch.testing.assert_close(toys.weights(model), toys.weights(reference), atol=1e-6, rtol=0)

    fresh = build(*KINDS[kind]).double()
    td.load_weights(fresh, trainer.save(tmp_path / "model.safetensors"))
    assert torch.equal(toys.weights(fresh), toys.weights(model))


@pytest.mark.parametrize("as_tuple", [False, True])
@pytest.mark.parametrize("kind", ["causal", "unshifted"])
def test_metrics_pair_places_and_labels_as_the_models_loss_does(kind, as_tuple):
    def entropy(scores, labels):
        scores, labels = torch.as_tensor(scores), torch.as_tensor(labels)
        return torch.nn.functional.cross_entropy(scores.reshape(-1, 20), labels.flatten())

    trainer = toys.trainer(build(*KINDS[kind]), None, metrics=[entropy])
    found = trainer.evaluate(texts(kind), batch_size=3, model_kwargs={"return_dict": not as_tuple})
    assert found["entropy"] == pytest.approx(found["loss"])


def test_a_causal_model_compiles_whole(quick_compiler):
    def train(compile):
        model = build(*KINDS["causal"]).double()
        trainer = toys.trainer(model, None, optimizer="sgd", lr=0.1, compile=compile)
        toys.fit(trainer, texts("causal"), epochs=3, batch_size=7)
        return trainer

    ours, plain = train(True), train(False)
    assert ours.explain().startswith("whole step compiled")
    assert ours.state_dict(["task"])["task"]["shifts"]
    torch.testing.assert_close(*(toys.weights(t.model) for t in (ours, plain)), atol=1e-6, rtol=0)


@pytest.mark.parametrize("compile", [False, True])
def test_a_probe_keeps_only_the_pooled_output_if_it_must(compile, quick_compiler):
    data = texts("classes")

    def probe(compile, **arguments):
        trainer = toys.trainer(build(*KINDS["classes"]).double(), None, lr=0.05, compile=compile)
        trainer.linear_probe(data, data, epochs=3, batch_size=4, progress=False, **arguments)
        return trainer

    ours, plain = probe(compile, feature_memory=1000), probe(False, reuse_features=False)
    assert ours.explain().startswith("whole step compiled" if compile else "eager")
    assert "features of 'bert' computed once" in ours.explain()
    torch.testing.assert_close(toys.weights(ours.model), toys.weights(plain.model))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments, "--model", "tiny"])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def score(name, printed):
    return float(re.search(rf"{name}: ([-\d.]+)", printed)[1])


def test_the_image_example(run):
    build("ResNetForImageClassification", IMAGE).save_pretrained("tiny")
    images = np.random.default_rng(0).integers(0, 256, (160, 32, 32, 3), np.uint8)
    np.savez("images.npz", x=images, y=np.arange(160, dtype=np.uint8) % 10)
    printed = run("cifar_probe.py", "images.npz", "--epochs", "3")
    assert "features of 'resnet' computed once" in printed
    assert score("Largest weight difference", printed) < 1e-5


def test_the_text_example(run):
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "win", "hello"]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained("tiny")
    build("BertModel", TEXT | {"num_hidden_layers": 4}).save_pretrained("tiny")
    kinds = [("spam", "win "), ("ham", "hello ")]
    lines = [f'{label}\t"{word * (3 + n % 4)}{n}' for n in range(60) for label, word in kinds]
    Path("sms.tsv").write_text("\n".join(lines * 2))
    printed = run("sms.py", "sms.tsv", "--epochs", "8", "--lr", "0.1")
    assert score("Distinct messages", printed) == 120
    assert score("Held-out spam F1", printed) == 1
