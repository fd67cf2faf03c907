"""A storage target sees every file of a run, and each manifest after the files that it lists."""

import json

import runs_by_trainer as runs
import torch
import toys
from torch import nn

import treadle as td
from treadle.checkpoint.backend import Storage


class Bucket(Storage):
    """Mirrors a local folder in a dict, as an object store would."""

    def __init__(self, root, objects):
        self.root, self.objects = root.resolve(), objects

    def list(self, folder):
        prefix = folder.relative_to(self.root)
        return [*{self.root / key.parent for key in self.objects if key.parent.parent == prefix}]

    def fetch(self, path):
        if not path.exists() and (key := path.relative_to(self.root)) in self.objects:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.objects[key])
        return path

    def put(self, path, final):
        self.objects[final.relative_to(self.root)] = path.read_bytes()

    def publish(self, draft, final):
        super().publish(draft, final)
        if final.is_dir():
            listed = json.loads((final / "checkpoint.json").read_text())["files"]
            assert all((final / name).relative_to(self.root) in self.objects for name in listed)
            final /= "checkpoint.json"
        self.put(final, final)

    def remove(self, folder, aside):
        for key in [key for key in self.objects if key.parent == folder.relative_to(self.root)]:
            del self.objects[key]
        super().remove(folder, aside)


def test_a_run_resumes_in_an_empty_folder_from_what_its_storage_was_given(tmp_path):
    def train(folder, epochs):
        run = folder and td.Run(folder, resume=True, save_every=1)
        if run:
            run.storage = Bucket(folder, objects)
        torch.manual_seed(0)
        model = toys.mlp(3, nn.Linear(8, 2048).requires_grad_(False), nn.Linear(2048, 8))
        trainer = toys.trainer(model, run=run)
        toys.fit(trainer, toys.classes(), toys.classes(9), epochs=epochs)
        return trainer

    objects = {}
    train(tmp_path / "first", 4)
    stored = {p.relative_to(tmp_path / "first"): b for p, b in runs.contents(tmp_path).items()}
    assert objects == {key: data for key, data in stored.items() if key.name != ".treadle.lock"}
    resumed = train(tmp_path / "second", 6)
    assert resumed.resumed
    assert runs.outcome(resumed) == runs.outcome(train(None, 6))
