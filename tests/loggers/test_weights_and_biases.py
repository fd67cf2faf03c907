import json
import struct

import pytest
import torch
import toys
from matplotlib.figure import Figure
from safetensors.torch import load_file

import treadle as td

DATA = toys.classes()


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_SILENT", "true")
        patch.setenv("WANDB_CONSOLE", "off")
        home = tmp_path_factory.mktemp("wandb")
        for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(home))
        yield
        import wandb

        wandb.teardown()


def records(folder, kind):
    """Read wandb's own files: LevelDB logs, in blocks of 32 kB after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("**/offline-run-*/*.wandb")):
        data, at, whole = file.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (room := -at % 2**15) < 7:
                at += room
            _, length, part = struct.unpack_from("<IHB", data, at)
            whole += data[at + 7 : at + 7 + length]
            at += 7 + length
            if part in (1, 4):
                record, whole = Record.FromString(whole), b""
                if record.HasField(kind):
                    yield getattr(record, kind)


def as_dict(items):
    return {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}


def series(folder, name):
    rows = (as_dict(row.item) for row in records(folder, "history"))
    return [(row["trainer/step"], row[name]) for row in rows if name in row]


def test_everything_arrives(tmp_path):
    logger = td.WandbLogger("toys", name="first", notes="a note", config={"width": 8}, interval=2)
    callbacks = [logger, td.LayerHistograms(every=2), td.KeepBest(mode="max")]
    trainer = toys.trainer(callbacks=callbacks, lr=0.01, run=tmp_path)
    history = toys.fit(trainer, DATA, DATA, epochs=4)
    trainer.log("picture", Figure((2, 1), dpi=50))
    trainer.log("tensor", torch.rand(3, 8, 9))
    logger.close()

    run = next(records(tmp_path, "run"))
    assert (run.project, run.display_name, run.notes) == ("toys", "first", "a note")
    assert as_dict(run.config.update)["width"] == 8
    assert any(
        as_dict(each.update).get("treadle", {}).get("lr") == 0.01
        for each in records(tmp_path, "config")
    )
    assert series(tmp_path, "valid_loss") == [(r["step"], r["valid_loss"]) for r in history.rows]
    for name, count in {"gradients/0.weight": 32, "parameters/2.bias": 3, "outputs/1": 176}.items():
        found = series(tmp_path, f"{name}.values")
        assert [(step, sum(counts)) for step, counts in found] == [(2, count), (4, count)]
    assert series(tmp_path, "picture.width") == [(4, 100)]
    assert series(tmp_path, "tensor.width") == [(4, 9)]
    (artifact,) = records(tmp_path, "artifact")
    uploaded = load_file(artifact.manifest.contents[0].local_path)
    torch.testing.assert_close(uploaded, dict(trainer.model.state_dict()), rtol=0, atol=0)


def test_a_resume_keeps_the_id_and_doubles_nothing(tmp_path):
    def script(attempt, crash_at=None):
        def crash(trainer):
            if trainer.state.step == crash_at:
                raise RuntimeError("crash")

        (tmp_path / attempt).mkdir()
        logger = td.WandbLogger(interval=1, dir=tmp_path / attempt)
        run = td.Run(tmp_path / "run", resume=True, save_every=5)
        trainer = toys.trainer(callbacks=[logger, toys.callback(after_step=crash)], run=run)
        try:
            for _ in range(2):
                toys.fit(trainer, DATA, DATA, epochs=2, batch_size=4)
                trainer.evaluate(DATA, stage="test")
        finally:
            logger.close()
        return trainer.history

    for attempt, step in (("a", 3), ("b", 19)):  # Before any checkpoint, and past the one at 15.
        with pytest.raises(RuntimeError, match="crash"):
            script(attempt, step)
    script("c")
    history = script("d")
    assert len({run.run_id for run in records(tmp_path, "run")}) == 1
    assert series(tmp_path, "step/loss") == list(enumerate(history.steps.loss, 1))
    assert [step for step, _ in series(tmp_path, "valid_loss")] == [6, 12, 18, 24]
    assert [step for step, _ in series(tmp_path, "test_loss")] == [12, 24]
    assert len(list(records(tmp_path, "artifact"))) == 2


def test_fits_share_a_run_until_a_reset(tmp_path):
    trainer = toys.trainer(run=tmp_path)
    first, second = (td.WandbLogger(interval=1, weights=False) for _ in range(2))
    toys.fit(trainer, DATA, steps=2, callbacks=[first])
    toys.fit(trainer, DATA, steps=2, callbacks=[second])
    assert first.id == second.id
    trainer.reset()
    toys.fit(trainer, DATA, steps=2, callbacks=[second])
    second.close()
    assert first.id != second.id
    assert sorted(step for step, _ in series(tmp_path, "step/loss")) == [1, 1, 2, 2, 3, 4]


def test_a_run_that_cannot_start_does_not_end_the_training(caplog):
    trainer = toys.trainer(callbacks=[td.WandbLogger("no/such:name")])
    assert toys.fit(trainer, DATA, epochs=4).step_count == 4
    assert "WandbLogger could not write" in caplog.text


def test_the_id_is_the_loggers_to_set():
    with pytest.raises(td.SettingError, match=r"sets \['id'\] itself"):
        td.WandbLogger(id="mine")
