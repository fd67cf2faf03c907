import copy
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from data.sources import opened, plain
from torch import nn
from torch.utils.data import Subset

import treadle as td
from treadle.data import arrow, huggingface
from treadle.data.datasets import DatasetSource, stack_samples

datasets = pytest.importorskip("datasets")
transformers = pytest.importorskip("transformers")
QUIET = {"progress": False, "shuffle": False, "batch_size": 4}


def reviews(rows=12, ragged=False):
    random = np.random.default_rng(0)
    ids = [random.integers(1, 20, 2 + row % 4 if ragged else 5).tolist() for row in range(rows)]
    return datasets.Dataset.from_dict(
        {
            "text": [f"review {row}" for row in range(rows)],
            "words": [["word"] * (row % 3) for row in range(rows)],
            "idx": list(range(rows)),
            "input_ids": ids,
            "attention_mask": [[1] * len(each) for each in ids],
            "label": [int(row % 3 == 0) for row in range(rows)],
        }
    )


def bert():
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=1,
        intermediate_size=8, hidden_dropout_prob=0, attention_probs_dropout_prob=0,
    )  # fmt: skip
    return transformers.BertForSequenceClassification(config)


def padding():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    return transformers.DataCollatorWithPadding(tokenizer)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 2)

    def forward(self, input_ids):
        return self.embedding(input_ids).mean(1)


class Keys(td.Callback):
    def after_step(self, trainer):
        self.seen = set(trainer.state.batch)


def keys_of(model, data, loss=None, **options):
    keys = Keys()
    trainer = td.Trainer(model, loss, compile=False, **options)
    trainer.fit(data, steps=1, callbacks=[keys], **QUIET)
    return keys.seen


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
def test_training_equals_a_plain_loop_over_the_trainers_batches(ragged, streamed):
    data, model = reviews(ragged=ragged), bert()
    twin, collate = copy.deepcopy(model), padding() if ragged else None
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    kept = data.select_columns(["input_ids", "attention_mask", "label"]).to_list()
    for start in range(0, 12, 4):
        optimizer.zero_grad()
        twin(
            **(collate or transformers.default_data_collator)(kept[start : start + 4])
        ).loss.backward()
        optimizer.step()

    data = data.to_iterable_dataset() if streamed else data
    trainer = td.Trainer(model, optimizer="sgd", lr=0.1, compile=False)
    trainer.fit(td.Batches(data, collate) if ragged else data, **QUIET)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_the_signature_is_found_through_wrappers():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["query"])
    wanted = {"input_ids", "attention_mask", "labels"}
    assert keys_of(peft.get_peft_model(bert(), config), reviews()) == wanted
    compiled = torch.compile(Bag(), backend="eager")
    assert keys_of(compiled, reviews(), F.cross_entropy) == {"input_ids", "labels"}


def test_a_named_target_keeps_its_name():
    assert keys_of(Bag(), reviews(), td.Supervised(F.cross_entropy, target="label")) == {
        "input_ids",
        "label",
    }


def test_a_language_model_needs_no_labels():
    model = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 20))
    data = reviews().remove_columns(["label", "attention_mask"])
    assert keys_of(model, data, task=td.CausalLM()) == {"input_ids"}


def test_nothing_is_left_out_for_code_that_may_read_any_column():
    class Own(td.Supervised):
        def __call__(self, model, batch):
            return F.cross_entropy(model(batch["input_ids"]), batch["label"])

    class Select(td.Transform):
        def on_batch(self, batch, training):
            return batch["input_ids"], batch["idx"] % 2

    class Open(Bag):
        def forward(self, **batch):
            return super().forward(batch["input_ids"] * batch["attention_mask"])

    data = reviews()
    every = set(data.column_names)
    assert keys_of(Bag(), data, task=lambda model, batch: Own()(model, batch)) == every
    assert keys_of(Bag(), data, task=Own()) == every
    assert keys_of(Bag(), data, F.cross_entropy, callbacks=[Select()]) == every
    assert keys_of(Open(), data, F.cross_entropy) == every - {"label"} | {"labels"}


def test_a_collate_function_and_a_transform_of_the_users_get_every_column():
    def encode(texts):
        return [[len(text)] for text in texts]

    def collate(samples):
        batch = stack_samples(samples)
        return batch | {"input_ids": torch.tensor(encode(batch["text"]))}

    raw = reviews().remove_columns("input_ids")
    lazy = raw.with_transform(lambda rows: rows | {"input_ids": encode(rows["text"])})
    for data in td.Batches(raw, collate), lazy, Subset(reviews(), range(8)):
        assert keys_of(Bag(), data, F.cross_entropy) == {"input_ids", "labels"}


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
@pytest.mark.parametrize("combined", [0, 2**20])
def test_batches_from_arrow_equal_the_stacked_samples(form, combined, monkeypatch):
    monkeypatch.setattr(arrow, "COMBINED_BYTES", combined)
    random = np.random.default_rng(0)
    part = datasets.Dataset.from_dict(
        {
            "text": list("abcdefg"),
            "flag": random.random(7) < 0.5,
            "small": random.integers(9, size=7).astype(np.int8),
            "nested": random.random((7, 2, 3)).tolist(),
            "image": random.integers(9, size=(7, 2, 2)).tolist(),
        }
    ).cast_column("image", datasets.Array2D((2, 2), "uint8"))
    data = datasets.concatenate_datasets([part, part]).shuffle(0).select(range(12))
    data = data.with_format(form)
    found = list(opened(data, batch_size=4, dtype=torch.float64).epoch(0))
    samples = [data[row] for row in range(12)]
    wanted = list(opened(td.Batches(samples), batch_size=4, dtype=torch.float64).epoch(0))
    assert plain(found) == plain(wanted)
    assert found[0]["small"].dtype == found[0]["image"].dtype == torch.int64


def test_predictions_are_in_order_with_workers_too():
    data, model = reviews().shuffle(0), Bag()
    found = td.Trainer(model, F.cross_entropy).predict(td.Batches(data, workers=1), batch_size=5)
    np.testing.assert_allclose(found, model(torch.tensor(data["input_ids"][:])).detach(), 1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: datasets.DatasetDict(train=reviews()), r"dataset\['train'\]"),
        (lambda: td.Batches(datasets.DatasetDict(train=reviews())), r"dataset\['train'\]"),
        (lambda: reviews(ragged=True), "'input_ids'.*DataCollatorWithPadding"),
        (lambda: reviews(ragged=True).to_iterable_dataset(), "'input_ids'.*DataCollator"),
        (lambda: reviews().remove_columns("input_ids"), r"takes \['input_ids'\]. Tokenize"),
    ],
)
def test_errors_name_the_remedy(make, message):
    with pytest.raises(td.DataError, match=message):
        td.Trainer(Bag(), F.cross_entropy).fit(make(), **QUIET)


def resume(folder, data, epochs):
    torch.manual_seed(0)
    trainer = td.Trainer(Bag(), F.cross_entropy, seed=0, run=td.Run(folder, resume=True))
    trainer.fit(data, epochs=epochs, batch_size=32, progress=False)
    return trainer


def test_a_resume_goes_by_the_contents(tmp_path):
    data = reviews(64).shuffle(0)
    resume(tmp_path, data, 1)
    relabelled = data.map(lambda row, at: {"label": row["label"] ^ (at == 3)}, with_indices=True)
    with pytest.raises(td.RunError, match="checksum"):
        resume(tmp_path, relabelled, 2)
    assert resume(tmp_path, data.flatten_indices(), 2).state.epoch == 2


def test_a_run_without_the_checksum_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(huggingface.HuggingFaceSource, "fingerprint", DatasetSource.fingerprint)
        resume(tmp_path, reviews(), 1)
    assert resume(tmp_path, reviews(), 2).state.epoch == 2


@pytest.mark.parametrize(
    ("column", "stratify"), [("label", True), ("kind", True), ("kind", "kind")]
)
def test_split_finds_the_labels_and_keeps_the_kind(column, stratify):
    data = reviews(60).cast_column("label", datasets.ClassLabel(2)).shuffle(0)
    data = data if column == "label" else data.rename_column("label", column)
    train, valid = td.split(data.with_format("torch"), 0.25, stratify=stratify)
    assert type(train) is type(valid) is datasets.Dataset
    assert (valid[column][:].sum(), train[column][:].sum()) == (5, 15)
    assert sorted([*train["idx"][:].tolist(), *valid["idx"][:].tolist()]) == list(range(60))


def test_split_asks_for_a_column_that_it_cannot_find():
    with pytest.raises(td.SettingError, match="name of the column"):
        td.split(reviews().remove_columns("label"), stratify=True)
    with pytest.raises(td.DataError, match="lists of different lengths"):
        td.split(reviews(ragged=True), stratify="input_ids")


@pytest.mark.parametrize("by", [True, "attention_mask", "idx", "text"])
def test_lengths_from_arrow_equal_those_of_the_samples(by):
    data = reviews(40, ragged=True).shuffle(0)
    orders = [
        opened(td.Batches(each, list, group_by_length=by), batch_size=4, training=True).order
        for each in (data, data.to_list())
    ]
    assert orders[0].of_epoch(0).tolist() == orders[1].of_epoch(0).tolist() != list(range(40))


def test_other_data_does_not_import_datasets(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)  # An import would raise.
    train, _ = td.split(td.Batches([{"input_ids": [row], "y": 0} for row in range(8)]))
    assert keys_of(Bag(), train, F.cross_entropy) == {"input_ids", "y"}
