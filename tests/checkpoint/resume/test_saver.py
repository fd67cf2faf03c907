import errno
import shutil
from pathlib import Path

import pytest
import runs_by_trainer as runs
import torch
import toys
from runs_by_trainer import Crash, at_step, crash, outcome, steps_saved
from safetensors.torch import load_file
from torch import nn

import treadle as td
from treadle.checkpoint.format import writer
from treadle.checkpoint.resume import saver

DATA = toys.classes(22)
# Its loss falls at first, and rises as the model grows sure.
VALID = DATA[0], torch.cat([DATA[1][:17], (DATA[1][17:] + 1) % 3])


@pytest.fixture
def no_clock(monkeypatch):
    monkeypatch.setattr(saver, "ROW_SECONDS", 1e9)
    monkeypatch.setattr(saver, "STEP_SECONDS", 1e9)


@pytest.mark.parametrize(
    ("every", "expected"),
    [
        (None, [16]),
        (5, [5, 10, 15, 16]),
        (4, [4, 8, 12, 16]),
        ("2 epochs", [8, 16]),
        ("1h", [16]),
        (lambda state: state.step in (3, 4), [3, 4, 16]),
    ],
)
def test_when_checkpoints_are_written(tmp_path, no_clock, every, expected):
    trainer = runs.trainer(tmp_path, run={"save_every": every, "keep": 9})
    toys.fit(trainer, DATA, epochs=4, batch_size=6)
    assert steps_saved(tmp_path) == expected
    assert td.Run.open(tmp_path).history.rows == trainer.history.rows


def test_saving_by_the_clock_changes_no_bits(tmp_path, monkeypatch):
    for name in ("ROW_SECONDS", "STEP_SECONDS", "HISTORY_SECONDS", "SPACING"):
        monkeypatch.setattr(saver, name, 0)
    lengths = []
    read = toys.callback(
        before_epoch=lambda trainer: lengths.append(len(td.Run.open(tmp_path).history.rows))
    )
    kept, plain = (runs.trainer(path, loss=runs.noisy_loss) for path in (tmp_path, None))
    toys.fit(kept, DATA, VALID, epochs=3, batch_size=6, callbacks=[read])
    toys.fit(plain, DATA, VALID, epochs=3, batch_size=6)
    assert outcome(kept) == outcome(plain)
    assert lengths == [0, 1, 2]


@pytest.mark.parametrize("held_bytes", [0, saver.HELD_BYTES])
def test_the_best_are_exact_and_remembered_across_a_crash(
    tmp_path, no_clock, monkeypatch, held_bytes
):
    monkeypatch.setattr(saver, "HELD_BYTES", held_bytes)
    unbroken = runs.trainer(callbacks=[td.Snapshots("epoch")])
    ranked = toys.fit(unbroken, DATA, VALID, epochs=16).epochs.sort_values("valid_loss")
    best = ranked.step[:2].tolist()
    assert max(best) < 13
    crashing = runs.trainer(tmp_path, run={"best": 2}, callbacks=[at_step(14, crash)])
    with pytest.raises(Crash):
        toys.fit(crashing, DATA, VALID, epochs=16)
    trainer = runs.trainer(tmp_path, run={"best": 2})
    toys.fit(trainer, DATA, VALID, epochs=16)
    assert outcome(trainer) == outcome(unbroken)
    assert steps_saved(tmp_path) == sorted([*best, 16])
    assert trainer.evaluate(VALID, at="best") == unbroken.evaluate(VALID, at=f"epoch-{best[0]}")
    trainer.load("best")
    assert trainer.history.step_count == best[0]


def test_a_run_serves_the_weights_that_its_fit_ended_on_and_resumes_from_the_last(tmp_path):
    def script(path, epochs):
        trainer = runs.trainer(path, callbacks=[td.EarlyStopping(patience=99)])
        toys.fit(trainer, DATA, VALID, epochs=epochs)
        return trainer

    trainer, served = script(tmp_path, 15), runs.model()
    assert trainer.history.best_step < 15
    shutil.rmtree(td.Run.open(tmp_path).checkpoint().path)  # As if killed just before it.
    script(tmp_path, 15)
    td.load_weights(served, tmp_path)
    assert runs.same(served.state_dict(), trainer.model.state_dict())
    assert outcome(script(tmp_path, 17)) == outcome(script(None, 17))


def test_a_full_disk_is_an_error_and_the_checkpoint_before_serves(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fill = at_step(3, lambda: monkeypatch.setattr(writer, "write_tensors", full))
    with pytest.raises(td.RunError, match="No space left"):
        toys.fit(runs.trainer(tmp_path, run={"save_every": 1}), DATA, epochs=5, callbacks=[fill])
    monkeypatch.undo()
    assert steps_saved(tmp_path) == [1, 2]
    assert toys.fit(runs.trainer(tmp_path), DATA, epochs=5).step_count == 5


def test_a_damaged_newest_checkpoint_gives_way_and_other_files_stay(tmp_path):
    first = runs.trainer(tmp_path, run={"save_every": 1})
    toys.fit(first, DATA, epochs=4)
    older, newest = td.Run.open(tmp_path).checkpoints
    (newest.path / "state.safetensors").write_bytes(b"torn")
    (older.path / "notes.txt").write_text("mine")
    trainer = runs.trainer(tmp_path, run={"save_every": 1})
    with pytest.warns(td.TreadleWarning, match="Skipped the checkpoint.*state.safetensors"):
        toys.fit(trainer, DATA, epochs=4)
    assert outcome(trainer) == outcome(first)
    toys.fit(trainer, DATA, epochs=3)
    assert (older.path / "notes.txt").read_text() == "mine"


def test_a_run_is_never_overwritten(tmp_path):
    first, second = toys.trainer(run=tmp_path), toys.trainer(run=tmp_path)
    toys.fit(first, DATA)
    for refused in (lambda: toys.trainer(run=tmp_path), lambda: toys.fit(second, DATA)):
        with pytest.raises(td.RunError, match=r"already holds a run.*resume=True"):
            refused()
    toys.fit(first, DATA)


def test_two_trainers_take_turns_but_do_not_interleave(tmp_path):
    def intrude():
        with pytest.raises(td.RunError, match="in use"):
            toys.fit(runs.trainer(tmp_path), DATA)

    first = runs.trainer(tmp_path)
    toys.fit(first, DATA, callbacks=[at_step(1, intrude)])
    toys.fit(runs.trainer(tmp_path), DATA, epochs=2)
    with pytest.raises(td.RunError, match="changed by something else"):
        toys.fit(first, DATA)


def test_a_fit_that_fails_at_once_leaves_the_folder_free(tmp_path):
    with pytest.raises(td.TreadleError):
        toys.fit(toys.trainer(run=tmp_path), (DATA[0][:, :3], DATA[1]))
    with pytest.raises(td.SettingError, match="monitor='valid_los'"):
        toys.fit(toys.trainer(run=td.Run(tmp_path, monitor="valid_los")), DATA, DATA)
    toys.fit(toys.trainer(run=tmp_path), DATA)


def test_state_that_cannot_be_stored_is_refused_after_one_update(tmp_path):
    trainer = runs.trainer(tmp_path, callbacks=[toys.callback(state_dict=lambda: {"x": object()})])
    with pytest.raises(td.RunError, match="callbacks/Custom/x"):
        toys.fit(trainer, DATA, epochs=50)
    assert trainer.state.step == 1


def test_served_weights_are_averaged_and_have_the_plain_keys(tmp_path):
    plain, ema = runs.model(), td.EMA(0.5)
    wrapped = torch.compile(plain, backend="eager")
    with torch.compiler.set_stance("force_eager"):
        toys.fit(runs.trainer(tmp_path, wrapped, callbacks=[ema]), DATA, epochs=3)
    served = load_file(td.Run.open(tmp_path).checkpoint().path / "model.safetensors")
    assert not runs.same(served, plain.state_dict())
    ema.copy_to(wrapped)
    assert runs.same(served, plain.state_dict())


def test_lazy_layers_resume(tmp_path):
    def script(path, epochs):
        torch.manual_seed(0)
        trainer = runs.trainer(path, nn.Sequential(nn.LazyLinear(3)))
        toys.fit(trainer, DATA, epochs=epochs)
        return trainer

    script(tmp_path, 2)
    assert outcome(script(tmp_path, 4)) == outcome(script(None, 4))


def test_before_any_fit_a_resuming_trainer_predicts_with_the_stored_weights(tmp_path):
    trained = runs.trainer(tmp_path)
    toys.fit(trained, DATA, epochs=3)
    with pytest.warns(td.TreadleWarning, match="newest checkpoint stands in"):
        assert runs.trainer(tmp_path).evaluate(DATA) == trained.evaluate(DATA)


def test_named_checkpoints_stay_and_are_not_written_twice(tmp_path):
    def script():
        trainer = runs.trainer(tmp_path, run={"save_every": 1})
        toys.fit(trainer, DATA, epochs=5, callbacks=[at_step(2, lambda: trainer.checkpoint("two"))])
        trainer.checkpoint("five")
        toys.fit(trainer, DATA, epochs=5)
        return [
            (each.info["name"], each.info["step"]) for each in td.Run.open(tmp_path).checkpoints
        ]

    assert script() == [("two", 2), (None, 5), ("five", 5), (None, 9), (None, 10)] == script()
    with pytest.raises(td.SettingError, match="needs a run folder"):
        runs.trainer().checkpoint("name")


def test_a_trainer_is_rebuilt_from_its_run(tmp_path):
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    first = runs.trainer(tmp_path, loss=loss, metrics=["accuracy"], clip=0.5, accumulate=2)
    toys.fit(first, DATA, epochs=2, batch_size=6, schedule=td.OneCycle())
    first.checkpoint("early")
    early = first.evaluate(DATA)
    toys.fit(first, DATA, batch_size=6, lr=0.3)
    on_disk = runs.contents(tmp_path)
    rebuilt = td.Trainer.from_run(td.Run.open(tmp_path), runs.model(), device="cpu")
    assert rebuilt.evaluate(DATA, at="early") == early
    toys.fit(rebuilt, DATA, batch_size=6)
    assert runs.contents(tmp_path) == on_disk
    toys.fit(first, DATA, batch_size=6)
    assert outcome(rebuilt) == outcome(first)


def test_rebuilding_asks_for_code_that_it_lacks(tmp_path):
    toys.fit(runs.trainer(tmp_path, loss=runs.noisy_loss), DATA)
    with pytest.raises(td.RunError, match=r"'noisy_loss'.*loss=\.\.\."):
        td.Trainer.from_run(tmp_path, runs.model())
    assert td.Trainer.from_run(tmp_path, runs.model(), runs.noisy_loss).state.step == 1


@pytest.mark.filterwarnings("ignore:The run goes on, but not bit for bit")
def test_the_stored_run_of_format_1_opens_loads_and_resumes(tmp_path):
    from fixtures import make_run

    folder = shutil.copytree(Path(make_run.__file__).with_name("run_format_1"), tmp_path / "run")
    stored, fresh = td.Run.open(folder), make_run.train(None, epochs=2)
    assert stored.settings["lr"] == 0.1
    assert stored.history.epochs.step.tolist() == [2, 4]
    loaded = make_run.model()
    td.load_weights(loaded, stored.checkpoint("best"))
    rebuilt = td.Trainer.from_run(folder, loaded, device="cpu")
    assert rebuilt.evaluate(make_run.DATA) == pytest.approx(fresh.evaluate(make_run.DATA), 1e-4)
    resumed, unbroken = make_run.train(folder, epochs=3), make_run.train(None, epochs=3)
    torch.testing.assert_close(resumed.history.step_columns(), unbroken.history.step_columns())


def test_weights_that_turn_nan_after_the_update_are_never_saved(tmp_path):
    model = toys.mlp()
    model.register_parameter("unused", torch.nn.Parameter(torch.tensor([torch.nan])))
    spoil = runs.at_step(3, lambda: model[2].bias.data.fill_(torch.nan))
    trainer = runs.trainer(tmp_path, model, {"save_every": 1}, callbacks=[spoil])
    with pytest.raises(td.NonFiniteError, match=r"'2\.bias' holds NaN after step 3"):
        toys.fit(trainer, toys.classes(), steps=5)
    assert [each.info["step"] for each in td.Run.open(tmp_path).checkpoints] == [1, 2]
