"""Saving to URLs and loading from them, and the paths that must be local."""

import json
import re
import secrets
import sys
import tempfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
import runs_by_trainer as runs
import safetensors.torch
import torch
import toys

import treadle as td
from treadle.checkpoint.storage.bucket import Bucket

MEMORY = fsspec.filesystem("memory")


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return f"memory://{secrets.token_hex(4)}"


def trained(**arguments):
    trainer = toys.trainer(**arguments)
    toys.fit(trainer, toys.classes(), toys.classes(9), epochs=2)
    return trainer


def loaded(source):
    td.load_weights(model := toys.mlp(), source)
    return toys.weights(model).tolist()


@pytest.mark.parametrize("name", ["saved", "saved.pt", "saved.safetensors"])
def test_what_is_saved_at_a_url_loads_and_leaves_no_local_file(url, tmp_path, name):
    toys.trainer().save(f"{url}/{name}")
    trainer, other, x = trained(), toys.trainer(), toys.classes()[0]
    saved = trainer.save(f"{url}/{name}")
    assert loaded(saved) == toys.weights(trainer.model).tolist()
    assert np.array_equal(other.predict(x, at=saved), trainer.predict(x))
    other.load(saved)
    assert other.state.step == (0 if name.endswith("tensors") else trainer.state.step)
    assert len(MEMORY.ls(url)) == 1
    assert not runs.contents(tmp_path)


def test_a_run_and_its_checkpoints_load_by_url(url):
    trainer, x = trained(run=url), toys.classes()[0]
    rebuilt = td.Trainer.from_run(url, toys.mlp(), compile=False)
    assert runs.outcome(rebuilt) == runs.outcome(trainer)
    assert np.array_equal(rebuilt.predict(x, at="best"), trainer.predict(x, at="best"))
    newest = td.Run.open(url).checkpoint()
    for source in (url, td.Run(url), newest, f"{url}/checkpoints/{newest.path.name}"):
        (other := toys.trainer()).load(source)
        assert runs.outcome(other) == runs.outcome(trainer)
    with pytest.raises(td.RunError, match=f"{url}/none does not exist"):
        loaded(f"{url}/none")


def test_a_hugging_face_folder_loads_by_url(url):
    model = trained().model
    homes = {key: f"part-{key[0]}.safetensors" for key in model.state_dict()}
    for home in set(homes.values()):
        part = {key: value for key, value in model.state_dict().items() if homes[key] == home}
        MEMORY.pipe_file(f"{url}/{home}", safetensors.torch.save(part))
    index = f"{url}/model.safetensors.index.json"
    MEMORY.pipe_file(index, json.dumps({"weight_map": homes}).encode())
    assert loaded(url) == loaded(index) == toys.weights(model).tolist()
    with pytest.raises(td.RunError, match="not a checkpoint that can be replaced"):
        toys.trainer().save(url)


def test_a_failed_save_keeps_the_old_checkpoint_and_a_local_copy(url, monkeypatch):
    def upload(self, path, name, upload=Bucket.upload):
        if name.endswith("checkpoint.json"):
            raise td.RunError("The link is down.")
        upload(self, path, name)

    before, trainer = loaded(toys.trainer().save(url)), trained()
    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "upload", upload)
        for _ in range(2):
            with pytest.raises(td.RunError, match="link is down") as caught:
                trainer.save(url)
            assert loaded(url) == before
    after = loaded(re.search(r"saved in (.*)\.$", str(caught.value))[1])
    assert after == loaded(trainer.save(url)) == toys.weights(trainer.model).tolist()


def test_paths_that_must_be_local_refuse_urls(url, tmp_path):
    trainer = trained(run=tmp_path / "run")
    uses = [
        lambda url: td.CSVLogger(f"{url}/log.csv"),
        lambda url: td.report(tmp_path / "run", f"{url}/report.html"),
        lambda url: trainer.history.plot(f"{url}/history.png"),
        lambda url: td.Run(Path(url)),
        lambda url: trainer.save(Path(url)),
    ]
    for use in uses:
        with pytest.raises(td.SettingError, match="URL") as caught:
            use("memory://me:hunter2@bucket")
        assert "hunter2" not in str(caught.value)
    assert not list(tmp_path.glob("memory*"))
    assert td.Run((tmp_path / "a b").as_uri()).path == tmp_path / "a b"


def test_a_missing_backend_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(td.SettingError, match="pip install gcsfs"):
        td.Run("gs://bucket/run")
    with pytest.raises(td.SettingError, match="does not know"):
        td.Run("s4://bucket/run")


def test_a_program_is_exported_to_a_url(url):
    trainer, x = toys.trainer(), toys.classes()[0]
    assert trainer.export(x, f"{url}/model.pt2") == f"{url}/model.pt2"
    with fsspec.open(f"{url}/model.pt2") as file:
        torch.testing.assert_close(torch.export.load(file).module()(x), trainer.model(x))


def test_a_hugging_face_folder_is_saved_to_a_url_beside_its_other_files(url):
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(vocab_size=8, n_positions=4, n_layer=1, n_embd=4, n_head=1))
    MEMORY.pipe({f"{url}/model/tokenizer.json": b"{}", f"{url}/lora/adapter_config.json": b"{}"})
    assert td.Trainer(model).save_pretrained(f"{url}/model") == f"{url}/model"
    MEMORY.get(f"{url}/model", "copy", recursive=True)
    torch.testing.assert_close(GPT2Model.from_pretrained("copy").state_dict(), model.state_dict())
    assert Path("copy/tokenizer.json").exists()
    with pytest.raises(td.RunError, match=f"{url}/lora has adapter_config"):
        td.Trainer(model).save_pretrained(f"{url}/lora")
