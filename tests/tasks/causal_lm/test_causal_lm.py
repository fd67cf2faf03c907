import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from tiered import quick
from torch import nn

import treadle as td
from treadle.tasks.causal_lm import cross_entropy

VOCABULARY = 41
SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1,
}  # fmt: skip
LLAMA = {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
PROMPT = PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
CHUNKS, PACKED = "logits are computed in chunks", "rows are packed"


def pretrained(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def llama():
    return pretrained("llama", **LLAMA)


def lora(model, targets):
    config = LoraConfig(r=2, target_modules=targets, task_type="CAUSAL_LM", init_lora_weights=False)
    return get_peft_model(model, config)


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


def batches(count=4, rows=5, longest=14, left=False, seed=0):
    generator, made = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        lengths = torch.randint(3, longest, (rows, 1), generator=generator)
        places = torch.arange(int(lengths.max()))
        mask = places < lengths
        ids = torch.randint(2, VOCABULARY, mask.shape, generator=generator) * mask
        batch = {"input_ids": ids, "attention_mask": mask.long()}
        batch["labels"] = ids.where(mask & (places >= lengths // 2), -100)
        for name, tensor in batch.items() if left else ():
            shifts = (len(places) - lengths[:, 0]).tolist()
            batch[name] = torch.stack(
                [row.roll(by) for row, by in zip(tensor, shifts, strict=True)]
            )
        made.append(batch)
    return made


def own_loss(model, batch):
    return model(**batch).loss


def shifted_loss(model, batch, smoothing=0.0):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], label_smoothing=smoothing)


def plain_loop(model, data, loss_of):
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 0.3), []
    for batch in data:
        optimizer.zero_grad()
        (loss := loss_of(model, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def fitted(model, data, task=None, **settings):
    settings = {"optimizer": "sgd", "lr": 0.3, "compile": False, "seed": 0} | settings
    trainer = td.Trainer(model, task=task or td.CausalLM(), **settings)
    trainer.fit(data, progress=False)
    return trainer


def assert_plain(model, data, loss_of=own_loss, task=None, whole=None, **settings):
    twin = copy.deepcopy(model)
    trainer = fitted(model, data, task, **settings)
    losses = plain_loop(twin, whole or data, loss_of)
    assert trainer.history.steps.loss.tolist() == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=2e-5)
    return trainer.explain()


MODELS = {
    "gpt2": (lambda: pretrained("gpt2", **NO_DROPOUT), True, True),
    "llama": (lambda: llama(), True, True),
    "sliding window": (lambda: pretrained("mistral", sliding_window=4, **LLAMA), True, True),
    "head with a bias": (lambda: pretrained("phi", intermediate_size=24), True, True),
    "lora": (lambda: lora(llama(), ["q_proj"]), True, True),
    "checkpointed": (lambda: checkpointed(lora(llama(), ["q_proj"])), True, True),
    "lora on the head": (lambda: lora(llama(), ["lm_head"]), False, True),
    "soft cap": (lambda: pretrained("gemma2", **LLAMA), False, True),
    "scaled logits": (lambda: pretrained("cohere", **LLAMA), False, True),
    "alibi": (lambda: pretrained("bloom"), True, False),
    "state space": (lambda: pretrained("mamba", state_size=2), True, False),
    "auxiliary loss": (
        lambda: pretrained("mixtral", num_local_experts=3, output_router_logits=True, **LLAMA),
        False, False,
    ),
    "prompt tuning": (lambda: get_peft_model(llama(), PROMPT), True, False),
}  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_as_on_the_models_own_loss(name, monkeypatch):
    monkeypatch.setitem(cross_entropy.CHUNK_VALUES, "cpu", 5 * VOCABULARY)
    build, chunks, packs = MODELS[name]
    explanation = assert_plain(build(), batches())
    assert (CHUNKS in explanation, PACKED in explanation) == (chunks, packs), explanation


def test_left_padding_is_kept():
    assert PACKED not in assert_plain(MODELS["gpt2"][0](), batches(left=True))


def test_a_decoder_that_does_not_shift_its_labels_still_predicts_the_next_token():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    assert_plain(pretrained("bart", dropout=0.0, **sizes), batches(), shifted_loss)


@pytest.mark.parametrize("name", ["gpt2", "soft cap", "auxiliary loss"])
def test_label_smoothing(name):
    def smoothed(model, batch):
        added = own_loss(model, batch) - shifted_loss(model, batch)
        return shifted_loss(model, batch, 0.2) + added

    assert_plain(MODELS[name][0](), batches(), smoothed, td.CausalLM(0.2))


def test_accumulation_weights_by_tokens():
    whole = batches(3, rows=9)
    parts = [{k: v[rows] for k, v in b.items()} for b in whole for rows in (slice(2), slice(2, 9))]
    assert_plain(MODELS["llama"][0](), parts, whole=whole, accumulate=2)


@quick
@pytest.mark.parametrize("name", ["gpt2", "lora"])
@pytest.mark.slow
def test_the_shortcuts_are_compiled(name):
    explanation = assert_plain(MODELS[name][0](), batches(6, rows=8), compile=True)
    assert explanation.startswith("whole step compiled")
    assert CHUNKS in explanation
    assert PACKED in explanation


def test_the_full_logits_never_exist_and_padding_is_left_out(monkeypatch):
    logits, tokens, linear = [], [], cross_entropy.linear
    monkeypatch.setitem(cross_entropy.CHUNK_VALUES, "cpu", 20 * VOCABULARY)
    monkeypatch.setattr(
        cross_entropy, "linear", lambda x, *a: logits.append(len(x)) or linear(x, *a)
    )
    model, data = llama(), batches(1, rows=32, longest=30)
    trainer = fitted(model, data)
    logits.clear()
    model.model.norm.register_forward_hook(lambda _, x, y: tokens.append(y[..., 0].numel()))
    trainer.fit(data, progress=False)
    assert max(logits) <= 20
    assert sum(logits) == 2 * (data[0]["labels"] != -100).sum()  # Forwards and backwards.
    assert sum(tokens) <= 1.1 * data[0]["attention_mask"].sum()


@pytest.mark.parametrize("name", ["gpt2", "soft cap"])
def test_scores_are_those_of_all_tokens(name):
    model, data = MODELS[name][0](), batches()
    trainer = fitted(model, data, td.CausalLM(0.1))
    with torch.no_grad():
        logits = [model(**batch).logits[:, :-1] for batch in data]
    labels = [batch["labels"][:, 1:] for batch in data]
    counted = torch.cat([each[at != -100] for each, at in zip(logits, labels, strict=True)])
    targets = torch.cat([each[each != -100] for each in labels])
    scores = trainer.evaluate(data, per_sample=True)
    assert scores["loss"] == pytest.approx(
        F.cross_entropy(counted, targets, label_smoothing=0.1).item()
    )
    assert scores["perplexity"] == pytest.approx(
        F.cross_entropy(counted, targets).exp().item(), rel=1e-5
    )
    assert scores["accuracy"] == pytest.approx(
        (counted.argmax(1) == targets).double().mean().item()
    )
    assert scores["losses"][1] == pytest.approx(
        F.cross_entropy(logits[0][1], labels[0][1]).item(), 1e-5
    )
    row = trainer.history.epochs.iloc[0]
    assert row.train_perplexity == pytest.approx(math.exp(row.train_nll))


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)

    def forward(self, idx):
        return self.head(self.embedding(idx).cumsum(1).tanh())


@pytest.mark.parametrize("form", ["ids", "aligned", "shifted", "tokenized"])
def test_a_plain_model(form):
    ids = list(torch.randint(VOCABULARY, (3, 4, 9)))
    data = {"ids": [(x,) for x in ids], "aligned": [(x, x) for x in ids]}.get(form)
    if form == "tokenized":
        data = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in ids]
    data = data or [(x[:, :-1], x[:, 1:]) for x in ids]
    explanation = assert_plain(
        Bigram(), data, lambda model, x: F.cross_entropy(model(x)[:, :-1].mT, x[:, 1:]),
        td.CausalLM(shift=form != "shifted"), whole=ids,
    )  # fmt: skip
    assert CHUNKS in explanation


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_that_ignores_where_sequences_begin_is_not_packed(precision):
    class Leaky(Bigram):
        def forward(self, ids, attention_mask=None, position_ids=None):
            hidden = self.embedding(ids)
            return self.head(hidden + 0.01 * hidden.cumsum(1))

    assert PACKED not in fitted(Leaky(), batches(), precision=precision).explain()


def test_a_leak_that_rounding_hides_is_not_packed():
    model = pretrained("lfm2", layer_types=["conv", "full_attention"], **LLAMA).bfloat16()
    trainer = fitted(model, batches(1, rows=12))
    assert "see each other" in trainer.explain()


class NanoGPT(Bigram):
    penalty = 0.0

    def forward(self, idx, targets=None):
        logits = super().forward(idx)
        if targets is None:
            return logits[:, [-1]], None
        return logits, F.cross_entropy(logits.mT, targets, ignore_index=-1) + self.penalty


def test_a_model_that_returns_all_logits_only_for_targets():
    data = [(x[:, :-1], x[:, 1:]) for x in torch.randint(VOCABULARY, (3, 4, 9))]
    model, task = NanoGPT(), td.CausalLM(shift=False)
    assert CHUNKS in assert_plain(model, data, lambda model, batch: model(*batch)[1], task)
    logits = td.Trainer(model, task=td.CausalLM()).predict(data[0][0])
    torch.testing.assert_close(torch.as_tensor(logits), model(*data[0])[0])
    model.penalty = 0.1
    with pytest.raises(td.ModelError, match="not only the cross-entropy"):
        fitted(model, data, td.CausalLM(shift=False))


def test_a_wrapper_that_requires_labels():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = llama()

        def forward(self, input_ids, attention_mask, labels):
            return self.inner(input_ids, attention_mask=attention_mask, labels=labels)

    assert_plain(Wrapper(), batches(2))


@pytest.mark.parametrize("key", ["label", "targets", None])
def test_labels_count_wherever_the_batch_has_them(key):
    data = batches(2)
    pairs = [({k: v for k, v in b.items() if k != "labels"}, b["labels"]) for b in data]
    moved = [inputs | {key: labels, "position_ids": None} for inputs, labels in pairs]
    assert_plain(llama(), moved if key else pairs, whole=data)


def test_a_model_that_sees_the_next_token_is_refused():
    fitted(pretrained("bert", intermediate_size=8, is_decoder=True), batches(1, left=True))
    trainer = td.Trainer(pretrained("bert", intermediate_size=8), task=td.CausalLM())
    for verb in (trainer.fit, trainer.evaluate):
        with pytest.raises(td.ModelError, match="not causal"):
            verb(batches(1))


def test_it_is_not_a_loss():
    with pytest.raises(td.SettingError, match="task=CausalLM"):
        td.Trainer(Bigram(), td.CausalLM())


def test_mixed_precision_and_dropout_keep_the_shortcuts():
    explanation = fitted(pretrained("gpt2"), batches(), precision="bf16").explain()
    assert CHUNKS in explanation
    assert PACKED in explanation


def test_a_resume_is_bit_for_bit(tmp_path):
    def train(epochs, run=None):
        trainer = td.Trainer(pretrained("gpt2"), task=td.CausalLM(), seed=0, run=run)
        trainer.fit(batches(6), batches(2, seed=1), epochs=epochs, progress=False)
        return trainer.model.state_dict()

    train(1, tmp_path)
    torch.testing.assert_close(train(3, td.Run(tmp_path, resume=True)), train(3), rtol=0, atol=0)


IDS = torch.arange(12).view(2, 6)


@pytest.mark.parametrize(
    ("batch", "shift", "message"),
    [
        ((IDS, IDS + 1), True, "shift=False"),
        ((IDS, IDS), False, "learn to copy"),
        ((IDS, (IDS % 6 < 4).long()), True, "an attention mask"),
        ((IDS.where(IDS % 2 == 0, 40), IDS.where(IDS % 2 == 1, -100)), True, "mlm=False"),
        ({"text": ["a", "b"]}, True, "Tokenize"),
        ((IDS, IDS[:, 0]), True, "a label for each token"),
        ((IDS, IDS * VOCABULARY), True, f"(has {VOCABULARY} tokens|out of bounds)"),
    ],
)
def test_bad_batches_are_refused(batch, shift, message):
    with pytest.raises(td.TreadleError, match=message):
        fitted(Bigram(), [batch], td.CausalLM(shift=shift))


def test_the_loss_curve_is_that_of_hugging_faces_trainer(tmp_path):
    class Batched(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(torch.utils.data.DataLoader(data, batch_size=None))

    data = batches(90)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=30, learning_rate=0.01, weight_decay=0.0, lr_scheduler_type="constant",
        gradient_accumulation_steps=3, logging_steps=1, save_strategy="no", report_to="none",
        disable_tqdm=True, use_cpu=True,
    )  # fmt: skip
    theirs = Batched(MODELS["lora"][0](), arguments, train_dataset=data)
    theirs.train()
    optimizer = td.Optimizer("adamw", weight_decay=0.0)
    ours = fitted(MODELS["lora"][0](), data, optimizer=optimizer, lr=0.01, clip=1.0, accumulate=3)
    curve = [entry["loss"] for entry in theirs.state.log_history if "loss" in entry]
    assert ours.history.steps.loss.tolist() == pytest.approx(curve, abs=1e-4)
