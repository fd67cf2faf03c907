import numpy as np

from treadle.history import History


def test_a_long_history_is_drawn_thinned_with_a_panel_for_each_metric(tmp_path):
    history, step = History(), np.arange(1, 100_001)
    loss = np.where(step < 500, np.nan, 1 / step)
    history.extend_steps({"step": step, "loss": loss, "lr": step * 1e-6, "grad_norm": loss})
    history.add_epoch({"epoch": 1, "step": 50_000, "train_loss": 0.5})
    history.add_epoch({"epoch": 2, "step": 100_000, "train_loss": 0.2, "valid_top_5": 0.9})
    history.mark_best(100_000)
    figure = history.plot(tmp_path / "new" / "curves.png")
    assert [panel.get_ylabel() for panel in figure.axes] == ["loss", "top_5", "learning rate"]
    assert {panel.get_xlabel() for panel in figure.axes} == {"step"}
    updates, train, _ = figure.axes[0].lines
    assert len(updates.get_xdata()) == 1000
    assert np.isclose(updates.get_ydata()[-1], loss[-100:].mean())
    assert list(train.get_ydata()) == [0.5, 0.2]
    assert (tmp_path / "new" / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_an_empty_history_shows_in_a_notebook_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    figure = History().plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert figure.canvas.manager is None
    assert not list(tmp_path.iterdir())
