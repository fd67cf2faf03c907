"""The verbs that look into a model, and leave no trace."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from treadle.checkpoint.storage.files import PathLike
from treadle.diagnose import checkups, inspection, lr_finder, probe_step
from treadle.diagnose.hooks import Choices
from treadle.trainer.core import exclusive
from treadle.trainer.fitting import BatchSize, Fitting
from treadle.trainer.storing import Storing


class Diagnosing(Fitting, Storing):
    """The rate finder, and the checks to make before a long run."""

    def find_lr(
        self,
        train: Any,
        *,
        start: float = 1e-7,
        end: float = 10.0,
        steps: int = 100,
        scale: lr_finder.Scale = "exponential",
        smoothing: float = lr_finder.SMOOTHING,
        divergence: float | None = 4.0,
        batch_size: BatchSize = "auto",
        shuffle: bool = True,
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> lr_finder.RateSweep:
        """Train at rising rates, undo it, and give the losses with a `suggestion` and a `plot()`.

        Args:
            train: As in `fit`. Short data is cycled.
            start: The first rate.
            end: The last rate.
            steps: The updates to make.
            scale: Whether the rate rises by a factor (`"exponential"`) or by a sum (`"linear"`).
            smoothing: The decay of the moving average of the loss.
            divergence: The sweep ends once that average passes this multiple of its best.
        """
        self._settle("find_lr")
        return lr_finder.find_lr(
            self, self._parts, train, start, end, steps, scale, smoothing, divergence,
            batch_size=batch_size, shuffle=shuffle, model_kwargs=model_kwargs,
        )  # fmt: skip

    @exclusive
    def summary(
        self,
        data: Any = None,
        *,
        batch_size: BatchSize = "auto",
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> inspection.Summary:
        """List the layers and what is frozen and, given data, the shapes that they put out."""
        if data is not None:
            self._parts.layout.refuse("summary with data")
        return inspection.summarise(self, self._parts, data, batch_size, model_kwargs)

    def debug_run(
        self, train: Any, valid: Any = None, *, batches: int = 3, **arguments: Any
    ) -> dict[str, float]:
        """Take a few batches through training, validation and saving, and give their results.

        `arguments` are those of the `fit` that is to be tried out.
        """
        self._settle("debug_run")
        return checkups.debug_run(self, self._parts, train, valid, batches, arguments)

    def profile(
        self, train: Any, valid: Any = None, *, trace: PathLike | None = None, **arguments: Any
    ) -> checkups.Profile:
        """Run `fit(train, valid, **arguments)`, undo it, and say where its time went.

        `trace` names a file for a `torch.profiler` trace, which Perfetto opens.
        """
        self._settle("profile")
        trace = None if self.rank else trace
        return checkups.profile(self, self._parts, train, valid, trace, arguments)

    @exclusive
    def layer_outputs(
        self,
        data: Any,
        layers: Choices = None,
        *,
        batch_size: BatchSize = "auto",
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Give what the chosen modules put out for every sample, by name, as `predict` would."""
        parts = self._parts
        source = parts.open(data, "data", batch_size)
        source.require_order("output", "")
        forward = parts.forward(model_kwargs)
        with self._store.weights_from(None):
            return inspection.layer_outputs(parts, forward, source, layers, isinstance(data, tuple))

    def probe_step(self) -> dict[str, Tensor]:
        """In `before_step` or `after_step`: run the batch eagerly, and give its gradients by name.

        Hooks on the model fire, whatever the tier. Training is not changed by it.
        """
        self._parts.layout.refuse("probe_step, which statistics of layers use,")
        return probe_step.probe(self._running("probe_step"))
