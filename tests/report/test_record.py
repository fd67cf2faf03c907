import toys

import treadle as td
from treadle.report.record import RunRecord, find_runs

DATA = toys.classes(40)


def test_the_best_epoch_follows_the_runs_monitor(tmp_path):
    scores = iter([0.0, 0.2, 0.9, 0.1, 0.3])
    run = td.Run(tmp_path, monitor="luck", mode="max")
    trainer = toys.trainer(metrics={"luck": lambda *_: next(scores)}, run=run)
    epochs = toys.fit(trainer, DATA, DATA, epochs=4).epochs
    summary = RunRecord(tmp_path).summary()
    assert summary["best_epoch"] == epochs.valid_luck.idxmax() + 1 != 4
    assert summary["valid_luck"] == 0.9


def test_a_fit_that_was_left_or_stopped_says_so(tmp_path):
    for _ in toys.trainer(run=tmp_path / "left").steps(DATA, epochs=5, progress=False):
        break
    assert RunRecord(tmp_path / "left").status == "stopped"
    stop = toys.callback(after_step=lambda trainer: trainer.stop("enough"))
    toys.fit(toys.trainer(run=tmp_path / "early", callbacks=[stop]), DATA, epochs=5)
    assert RunRecord(tmp_path / "early").notes == ["Stopped early: enough"]


def test_weights_are_not_read(tmp_path):
    toys.fit(toys.trainer(run=tmp_path, callbacks=[td.Activations()]), DATA)
    for weights in tmp_path.rglob("model.safetensors"):
        weights.unlink()
    [record] = RunRecord(tmp_path).measurements.activations
    assert record.layers == ["0", "1", "2"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    toys.fit(toys.trainer(run=tmp_path / "elsewhere"), DATA)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "runs" / "circle").symlink_to(tmp_path / "runs")
    assert find_runs(str(tmp_path / "runs")) == {"linked": tmp_path / "runs" / "linked"}
