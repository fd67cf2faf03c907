import math
import pickle

import pytest
import torch
import toys
from safetensors.torch import load_file

import treadle as td

DATA = toys.classes()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One SQLite store, since making one takes seconds. Its artifacts go to the working folder."""
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.chdir(folder)
        yield f"sqlite:///{folder / 'mlflow.db'}"


@pytest.fixture
def new_logger(store, request, caplog):
    yield lambda **options: td.MLflowLogger(request.node.name, tracking_uri=store, **options)
    assert not [each.message for each in caplog.get_records("call") if "could not" in each.message]


def series(logger, name):
    return sorted((m.step, m.value) for m in logger.client.get_metric_history(logger.run_id, name))


def runs(logger):
    experiment = logger.client.get_experiment_by_name(logger.experiment)
    return logger.client.search_runs([experiment.experiment_id])


def test_everything_arrives(new_logger, tmp_path):
    logger = new_logger(name="first", tags={"team": "a"})
    folder = td.Run(tmp_path / "run", config={"augment": {"flip": 0.5}})
    trainer = toys.trainer(callbacks=[logger, td.LayerHistograms(every=2)], lr=0.01, run=folder)
    toys.fit(trainer, DATA, DATA, epochs=2)
    history = toys.fit(trainer, DATA, DATA, lr=0.5)
    trainer.log("", {"recall@5": 0.25, "nan": math.nan, "é": torch.rand(3, 8, 8), "note": "hello"})

    (run,) = runs(logger)
    assert (run.info.run_name, run.info.status, run.data.tags["team"]) == ("first", "FINISHED", "a")
    assert (run.data.params["lr"], run.data.tags["latest.lr"]) == ("0.01", "0.5")
    assert run.data.params["config.augment.flip"] == "0.5"
    assert series(logger, "valid_loss") == [(r["step"], r["valid_loss"]) for r in history.rows]
    assert series(logger, "_/recall_5") == [(3, 0.25)]
    logger.client.download_artifacts(logger.run_id, "", str(tmp_path))
    assert (tmp_path / "text/_/note/3.txt").read_text() == "hello"
    assert len(list(tmp_path.glob("images/*step*3*.png"))) == 1
    uploaded = load_file(tmp_path / "weights.safetensors")
    torch.testing.assert_close(uploaded, dict(trainer.model.state_dict()), rtol=0, atol=0)
    assert pickle.loads(pickle.dumps(new_logger())).experiment == logger.experiment


@pytest.mark.parametrize("mark", ["kept", "lost"])
def test_a_resume_continues_the_run_and_doubles_nothing(new_logger, tmp_path, mark):
    def script(crash_at=None):
        def crash(trainer):
            if trainer.state.step == crash_at:
                raise ZeroDivisionError

        torch.manual_seed(0)
        logger, run = new_logger(interval=1), td.Run(tmp_path, resume=True, save_every=4)
        trainer = toys.trainer(callbacks=[logger, toys.callback(after_step=crash)], run=run)
        toys.fit(trainer, DATA, DATA, epochs=8)
        trainer.evaluate(DATA, stage="test")
        return logger, trainer.history

    with pytest.raises(ZeroDivisionError):
        script(crash_at=7)
    assert [run.info.status for run in runs(new_logger())] == ["FAILED"]
    if mark == "lost":
        (tmp_path / "mlflow.json").unlink()
    for _ in range(2):  # The second finds the fit finished.
        logger, history = script()
        assert [run.info.status for run in runs(logger)] == ["FINISHED"]
        assert series(logger, "step/loss") == list(enumerate(history.steps["loss"], 1))
        assert [step for step, _ in series(logger, "valid_loss")] == list(range(1, 9))
        assert len(series(logger, "test_loss")) == 1


def test_training_after_a_reset_is_a_new_run(new_logger):
    trainer = toys.trainer(callbacks=[logger := new_logger(weights=False)])
    toys.fit(trainer, DATA, epochs=3)
    trainer.reset()
    toys.fit(trainer, DATA, epochs=2)
    assert len(runs(logger)) == 2
    assert [step for step, _ in series(logger, "train_loss")] == [1, 2]


def test_a_store_that_cannot_be_opened_does_not_end_the_training(store, caplog):
    trainer = toys.trainer(callbacks=[td.MLflowLogger(tracking_uri="misspelt://store")])
    assert toys.fit(trainer, DATA, epochs=2).step_count == 2
    assert "MLflowLogger could not write" in caplog.text
