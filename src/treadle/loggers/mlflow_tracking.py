"""Log to MLflow's tracking server, or to a local store."""

import io
import json
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from treadle.extras import require
from treadle.loggers.entries import Entry, Picture
from treadle.loggers.trackers import TrackerLogger
from treadle.protocols import TrainerView

# MLflow chooses a run's id, so a resume finds the run by this tag.
TAG = "treadle.id"
LONGEST_KEY, LONGEST_VALUE = 250, 6000


class MLflowLogger(TrackerLogger):
    """Send scalars, images, text, the settings and the final weights to MLflow.

    All fits of a trainer are one MLflow run, which a resumed run continues.

    Args:
        experiment: The experiment's name. It is created if need be.
        name: The run's name.
        tracking_uri: A server's URL, or a store such as `"sqlite:///mlflow.db"`. By default
            MLflow's own, which follows `MLFLOW_TRACKING_URI`.
        tags: The run's tags.
        weights: Whether each fit ends by uploading the weights as an artifact.
        interval, log_every: As for `td.Logger`.

    Numbers become metrics, with `_` for a character that MLflow refuses. Settings and the config
    become params; MLflow cannot change one, so a later value is the tag `latest.<name>`. Images,
    strings and, after a fit without an error, `weights.safetensors` are artifacts. Histograms are
    dropped. The status is `FINISHED`, `FAILED` or `KILLED`, as the latest fit ended.

    A resume finds the run by its tag `treadle.id`, which is kept in `mlflow.json` and in
    checkpoints, and sends only the steps that the store lacks. A SQLite store also needs `alembic`,
    or the full `mlflow`. Training waits for each write, and MLflow retries an unreachable server
    for minutes, unless `MLFLOW_HTTP_REQUEST_MAX_RETRIES` shortens that. MLflow itself sends usage
    statistics unless `MLFLOW_DISABLE_TELEMETRY=true`.

    >>> import torch, treadle as td
    >>> logger = td.MLflowLogger("digits", tracking_uri="sqlite:///mlflow.db")
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks=[logger])
    """

    mark_file = "mlflow.json"

    def __init__(
        self,
        experiment: str = "Default",
        *,
        name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, Any] | None = None,
        weights: bool = True,
        interval: int = 50,
        log_every: int | None = None,
    ) -> None:
        require("mlflow", "MLflowLogger")
        super().__init__(weights, interval, log_every)
        self.experiment, self.name, self.tracking_uri = experiment, name, tracking_uri
        self.tags = dict(tags or {})
        self._run_id: str | None = None
        self._stored: dict[str, set[int]] = {}  # Each metric's steps when the run was found.
        self._running, self._ending = False, "FINISHED"

    @property
    def client(self) -> Any:
        """An `mlflow.MlflowClient` for the store. MLflow's own active run is left alone."""
        from mlflow import MlflowClient

        return MlflowClient(self.tracking_uri)

    @property
    def run_id(self) -> str:
        """The id of the MLflow run. A resumed run's is known once the fit has begun."""
        if self._run_id is None:
            client, experiment = self.client, self._experiment_id()
            if found := client.search_runs([experiment], f"tags.`{TAG}` = '{self.id}'"):
                run_id = found[0].info.run_id
                self._stored = {
                    key: {metric.step for metric in client.get_metric_history(run_id, key)}
                    for key in found[0].data.metrics
                }
            else:
                tags = self.tags | {TAG: self.id}
                run_id = client.create_run(experiment, tags=tags, run_name=self.name).info.run_id
            self._run_id = run_id
        return self._run_id

    def holds(self, step: int, name: str) -> bool:
        # The store knows of a write that a kill cut short, or that no file has recorded.
        if self.run_id and (key := _key(name)) in self._stored:
            return step in self._stored[key]
        return super().holds(step, name)

    def write(self, entries: list[Entry]) -> None:
        from mlflow.entities import Metric

        client, run_id, now = self.client, self.run_id, int(time.time() * 1000)
        self._advance(entries)
        if not self._running:
            client.update_run(run_id, status="RUNNING")
            self._running = True
        metrics = [
            Metric(_key(name), value, now, step)
            for step, name, value in entries
            if isinstance(value, float)
        ]
        client.log_batch(run_id, metrics, synchronous=True)
        for step, name, value in entries:
            with self.guarded(f"log {name!r}"):
                if isinstance(value, dict):
                    self._log_settings(value)
                elif isinstance(value, str):
                    client.log_text(run_id, value, f"text/{_key(name)}/{step}.txt")
                elif isinstance(value, Picture):
                    key = re.sub(r"[^ -~]", lambda other: f"u{ord(other[0]):x}", _key(name))
                    image = Image.open(io.BytesIO(value.png))
                    client.log_image(run_id, image, key=key, step=step, synchronous=True)
        if not self._fitting:
            self._end()

    def upload_weights(self, file: Path) -> None:
        self.client.log_artifact(self.run_id, str(file))

    def after_fit(self, trainer: TrainerView) -> None:
        super().after_fit(trainer)
        error = trainer.state.error
        interrupted = not isinstance(error, Exception)
        self._ending = "FINISHED" if error is None else "KILLED" if interrupted else "FAILED"
        self._end()

    def close(self) -> None:
        self._end()
        self._run_id, self._stored = None, {}

    def _end(self) -> None:
        if self._running:
            self._running = False
            with self.guarded("end its run"):
                self.client.set_terminated(self.run_id, self._ending)

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        client = self.client
        if client.get_experiment_by_name(self.experiment) is None:
            try:
                return client.create_experiment(self.experiment)
            except MlflowException as error:  # Another process of a sweep may have been first.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        return client.get_experiment_by_name(self.experiment).experiment_id

    def _log_settings(self, settings: dict[str, Any]) -> None:
        """MLflow refuses to change a param, so a later fit's other values become tags."""
        from mlflow.entities import Param, RunTag

        client, flat = self.client, {_key(k): v[:LONGEST_VALUE] for k, v in _flattened(settings)}
        had = client.get_run(self.run_id).data
        params = [Param(key, value) for key, value in flat.items() if key not in had.params]
        tags = [
            RunTag(tag, value)
            for key, value in flat.items()
            if had.tags.get(tag := _key(f"latest.{key}"), had.params.get(key, value)) != value
        ]
        client.log_batch(self.run_id, params=params, tags=tags, synchronous=True)


def _flattened(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value if isinstance(value, str) else json.dumps(value)


def _key(name: str) -> str:
    """Return a name that MLflow accepts. One that it refuses would fail its whole batch.

    >>> _key("valid_recall@5"), _key("../a//b")
    ('valid_recall_5', '_./a/_/b')
    """
    segments = re.sub(r"[^/\w.\- ]", "_", name)[: LONGEST_KEY - 1].split("/")
    return "/".join(re.sub(r"^\.|^$", "_", segment) for segment in segments)[:LONGEST_KEY]
