import toys

import treadle as td
from treadle.report.record import RunRecord

TRAIN = X, Y = toys.classes()


def test_the_best_epochs_matrices_are_stored_and_drawn(tmp_path):
    metrics = ["confusion_matrix", "recall_per_class"]
    trainer = toys.trainer(lr=0.1, metrics=metrics, run=tmp_path / "run")
    valid = {"wrong": (X, (Y + 1) % 3), "right": TRAIN}
    history = toys.fit(trainer, TRAIN, valid, epochs=6, batch_size=8)
    tested = trainer.evaluate(TRAIN, stage="test")["confusion_matrix"]
    best = trainer.evaluate(TRAIN, at="best")["confusion_matrix"]

    record = RunRecord(tmp_path / "run")
    assert record.best["valid_wrong/loss"] == history.epochs["valid_wrong/loss"].min()
    assert record.matrices["valid_right/confusion_matrix, best epoch"].tolist() == best.tolist()
    assert record.matrices["test_confusion_matrix"].tolist() == tested.tolist() != best.tolist()
    page = td.report(tmp_path / "run", tmp_path / "report.html").read_text()
    assert all(f"<figcaption>{title}<" in page for title in [*record.matrices, "recall_per_class"])
    legends = [[t.get_text() for t in p.get_legend().texts] for p in history.plot().axes[:2]]
    assert {"train", "valid wrong", "valid right"} <= set(legends[0])
    assert "valid right 2" in legends[1]
