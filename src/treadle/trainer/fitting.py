"""The verbs that train, score and predict."""

import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, Literal

import torch

from treadle.callbacks.progress import Progress
from treadle.checkpoint.store import Place
from treadle.compile.queued import open_loop
from treadle.data.shard_marks import unmarked
from treadle.engine import evaluation
from treadle.engine.fit import FitSettings
from treadle.engine.loop import Loop
from treadle.errors import DataError, SettingError
from treadle.history import History
from treadle.optim import OneCycle, ScheduleSpec
from treadle.predict.predictor import Predictor
from treadle.protocols import State
from treadle.randomness import derive_seed
from treadle.trainer.arguments import checked_visitors
from treadle.trainer.core import Callbacks, Core, exclusive
from treadle.transfer.reuse import FEATURE_MEMORY, ReuseSetting, reuse_for

BatchSize = int | Literal["auto"] | None


class Fitting(Core):
    """Training, evaluation and prediction."""

    _loop_type: Callable[..., Loop] = staticmethod(open_loop)

    def fit(
        self,
        train: Any,
        valid: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: BatchSize = "auto",
        shuffle: bool = True,
        lr: float | None = None,
        schedule: ScheduleSpec = None,
        valid_every: int | None = None,
        callbacks: Callbacks = (),
        progress: bool = True,
        train_metrics: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
        reuse_features: ReuseSetting = False,
        feature_memory: int = FEATURE_MEMORY,
    ) -> History:
        """Train, going on from the present weights, optimizer state and counters.

        Args:
            train: `(inputs, target)` of arrays or DataFrames, a Dataset, a DataLoader, or any
                iterable of batches.
            valid: Data to score after each epoch, in the same forms.
            epochs: Passes over `train`; 1 if `steps` is not given either.
            steps: Updates to make, cycling through `train`.
            batch_size: `"auto"` is 64 and `None` the whole set. Leave it out for batched data.
            shuffle: Whether data that treadle batches takes a new order in each epoch.
            lr: The rate (a schedule's peak) for this call only.
            schedule: A schedule for the rate, or a dict of schedules.
            valid_every: Validate, and add a row to the history, every so many updates in place
                of after each epoch.
            callbacks: Callbacks and transforms for this call only.
            progress: Whether to show a bar and a table.
            train_metrics: Whether to work out the metrics on the training batches too.
            model_kwargs: Keyword arguments for every call of the model (or of your own task).
            reuse_features: Whether a frozen backbone's features are computed only once. `"auto"`
                does so where checks show that the result is the same; `explain()` tells.
            feature_memory: The most bytes that those features may take.
        """
        settings = FitSettings(
            train, valid, epochs, steps, batch_size, shuffle, lr, schedule, valid_every,
            train_metrics, model_kwargs,
        )  # fmt: skip
        fitting = self._fitting(settings, callbacks, progress, reuse_features, feature_memory)
        with fitting as updates, torch.enable_grad():
            for _ in updates:
                pass
        return self.history

    def steps(
        self,
        train: Any,
        valid: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: BatchSize = "auto",
        shuffle: bool = True,
        lr: float | None = None,
        schedule: ScheduleSpec = None,
        valid_every: int | None = None,
        callbacks: Callbacks = (),
        progress: bool = True,
        train_metrics: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
        reuse_features: ReuseSetting = False,
        feature_memory: int = FEATURE_MEMORY,
    ) -> Generator[State, None, None]:
        """Train as `fit` does, yielding the state after each update. `break` ends the fit.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8)
        >>> [state.step for state in trainer.steps(data, steps=3, progress=False)]
        [1, 2, 3]
        """
        settings = FitSettings(
            train, valid, epochs, steps, batch_size, shuffle, lr, schedule, valid_every,
            train_metrics, model_kwargs,
        )  # fmt: skip

        def states() -> Generator[State, None, None]:
            # The caller may change anything between updates, so no check can vouch for "auto".
            reuse = False if reuse_features == "auto" else reuse_features
            with self._fitting(settings, callbacks, progress, reuse, feature_memory) as updates:
                loop, advance = self._running("steps"), torch.enable_grad()(next)
                while advance(updates, False) is None:
                    # The body of the caller's loop has the caller's random generators.
                    self._parts.random.swap()
                    self._paused = reference
                    try:
                        yield self.state
                    finally:
                        self._paused = None
                        self._parts.random.swap()
                    loop.disturb()
                    loop.agreement.due = True

        generator = states()
        reference = weakref.ref(generator)  # A strong one would keep `break` from closing it.
        return generator

    def fit_one_cycle(
        self, train: Any, valid: Any = None, *, pct_start: float = 0.3, **arguments: Any
    ) -> History:
        """Run `fit` under `td.OneCycle(pct_start=pct_start)`, peaking at `lr`."""
        if "schedule" in arguments:
            raise SettingError("fit_one_cycle brings its own schedule. To pass one, call fit.")
        return self.fit(train, valid, schedule=OneCycle(pct_start=pct_start), **arguments)

    @exclusive
    def evaluate(
        self,
        data: Any,
        *,
        batch_size: BatchSize = "auto",
        metrics: Any = None,
        model_kwargs: Mapping[str, Any] | None = None,
        at: Place | None = None,
        stage: Literal["evaluate", "test"] = "evaluate",
        per_sample: bool = False,
    ) -> dict[str, Any]:
        """Give the loss and the metrics on all of `data`. `metrics` replaces the trainer's.

        `at` uses other weights, and leaves the model's own alone: a snapshot's name, `"initial"`,
        the run's `"best"`, `"newest"` or named checkpoint or its step, a checkpoint, or a path.

        `stage="test"` runs the task's `test` if it has one, and sends the results to the run folder
        and the loggers. `per_sample` adds `"losses"`, an array in input order.
        """
        if stage not in ("evaluate", "test"):
            raise SettingError(f"stage={stage!r} is unknown. Pass 'test', or leave it out.")
        parts = self._parts
        chosen = parts.metric_set(parts.metrics if metrics is None else metrics)
        with parts.layout.group.together():
            source = parts.share(data, "data", batch_size, scored=True)
        if per_sample:
            source.require_order("loss", "")
        forward = parts.forward(model_kwargs, stage)
        forward.per_sample = per_sample
        with self._store.weights_from(at):
            results = evaluation.evaluate(parts, forward, source, chosen, stage)
        if stage == "test" and self._store.checkpointer is not None:
            self._store.checkpointer.record_test(parts, at, results)
        return results

    @exclusive
    def predict(
        self,
        data: Any,
        *,
        batch_size: BatchSize = "auto",
        with_targets: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
        at: Place | None = None,
    ) -> Any:
        """Give the model's output for every sample, in order, as NumPy arrays.

        A tuple is all inputs, while the batches of a Dataset or a loader are split as in `fit`.
        `with_targets` splits a tuple too, and gives `(predictions, targets)`. `at` is as in
        `evaluate`.
        """
        parts = self._parts
        with parts.layout.group.together():
            source = parts.share(data, "data", batch_size, scored=with_targets)
        if not with_targets:
            source.require_order("prediction", ", or ask for with_targets=True")
        forward = parts.forward(model_kwargs)
        all_inputs = isinstance(unmarked(data), tuple) and not with_targets
        predictor = Predictor(forward, all_inputs, with_targets)
        self._predictions += 1  # A model that samples gives new draws in each call.
        seed = derive_seed(parts.seed, "predict", self._predictions)
        with self._store.weights_from(at):
            predictions, targets = evaluation.predict(parts, forward, source, predictor, seed)
        if with_targets and targets is None:
            raise DataError("with_targets=True, but `data` has no target. Pass (inputs, target).")
        return (predictions, targets) if with_targets else predictions

    @contextmanager
    def _fitting(
        self,
        settings: FitSettings,
        callbacks: Callbacks,
        progress: bool,
        reuse_features: ReuseSetting,
        feature_memory: int,
    ) -> Iterator[Generator[None, None, None]]:
        self._settle("Another fit")
        if torch.is_inference_mode_enabled():
            raise SettingError("A fit cannot run under torch.inference_mode(). Call it outside.")
        with self._parts.layout.group.together():
            self._parts.follow_model()
            self._parts.align()
            visitors = checked_visitors(callbacks, self._callbacks) + (
                [Progress()] if progress else []
            )
            loop = self._loop_type(self._parts, settings, self, self._store.attendant())
            self._reuse = reuse = reuse_for(loop, reuse_features, feature_memory)
            self._loop, self._visitors = loop, visitors + ([reuse] if reuse else [])
            try:
                self._use_callbacks()
                with closing(loop.run()) as updates:
                    yield updates
            finally:
                self._explanation = self.explain()
                self._loop, self._reuse, self._visitors = None, None, []
                self._use_callbacks()
