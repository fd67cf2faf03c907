import pytest
import torch
import torch.nn.functional as F
import toys
from torch import nn

import treadle as td

WORDS = 12
IDS = torch.randint(1, WORDS, (6, 8), generator=torch.Generator().manual_seed(0))


class Tokens(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.embed, self.drop = kind, nn.Embedding(WORDS, 8), nn.Dropout(0.2)
        self.rnn = nn.GRU(8, 8, batch_first=True)
        self.head, self.calls = nn.Linear(8, WORDS), 0

    def forward(self, ids):
        self.calls += 1
        x = self.drop(self.embed(F.pad(ids[:, :-1], (1, 0)) if self.kind == "shifts" else ids))
        if self.kind == "autoencoder":
            x = self.rnn(x, self.rnn(x)[1])[0]
        elif self.kind == "bidirectional":
            x = x + 0.01 * F.scaled_dot_product_attention(x, x, x)
        elif self.kind == "patches":
            x = x + x.unflatten(1, (-1, 2)).mean(2).repeat_interleave(2, 1)
        elif self.kind != "tokenwise":
            x = self.rnn(x)[0]
        return self.head(x)


def flat(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def transposed():
    return td.Supervised(nn.CrossEntropyLoss(), output=lambda logits: logits.mT)


@pytest.mark.parametrize(
    ("loss", "ids"),
    [(flat, IDS), (transposed(), IDS), (F.cross_entropy, IDS),
     (F.cross_entropy, IDS.repeat(1, 2)[:, :WORDS])],
)  # fmt: skip
def test_a_causal_models_own_ids_are_refused(loss, ids):
    trainer = toys.trainer(Tokens("causal"), loss)
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < 3, -100)
    for call in (trainer.evaluate, trainer.fit):
        with pytest.raises(td.TreadleError, match=r"td\.CausalLM\(\)"):
            call((ids, labels))


@pytest.mark.parametrize(
    ("kind", "loss", "labels"),
    [
        *((kind, flat, IDS) for kind in ("autoencoder", "bidirectional", "patches", "tokenwise")),
        ("shifts", flat, IDS),
        ("causal", flat, IDS.roll(-1, 1)),
        ("causal", lambda logits, labels: flat(logits[:, :-1], labels[:, 1:]), IDS),
        ("causal", lambda logits, labels: flat(logits.roll(1, 1), labels), IDS),
    ],
)
def test_other_models_and_shifted_labels_train_as_in_a_plain_task(kind, loss, labels):
    def task(model, batch):
        return td.Output(loss(model(batch[0]), batch[1]), weight=1)

    pair = toys.trainer(Tokens(kind), loss), toys.trainer(Tokens(kind), task=task)
    for trainer in pair:
        toys.fit(trainer, (IDS, labels), epochs=2)
    assert toys.weights(pair[0].model).equal(toys.weights(pair[1].model))
    assert pair[0].model.calls == 2


def test_a_compiled_fit_is_checked_too(quick_compiler):
    with pytest.raises(td.ModelError, match=r"td\.CausalLM\(\)"):
        toys.fit(toys.trainer(Tokens("causal"), transposed(), compile=True), (IDS, IDS))


def test_hugging_faces_models():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": WORDS, "intermediate_size": 8}
    mask = (torch.arange(8) >= 2).long().expand(6, 8)
    data = {"input_ids": IDS, "attention_mask": mask, "labels": IDS.masked_fill(mask == 0, -100)}

    def evaluate(model):
        return toys.trainer(model, lambda out, labels: flat(out.logits, labels)).evaluate(data)

    assert evaluate(transformers.BertForMaskedLM(transformers.BertConfig(**sizes)))["loss"] > 0
    with pytest.raises(td.ModelError, match=r"td\.CausalLM\(\)"):
        evaluate(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)))
