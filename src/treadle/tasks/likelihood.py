"""Maximum-likelihood training of density models and normalizing flows."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from treadle.data import batch_length
from treadle.errors import ModelError, SettingError
from treadle.nested import leaves, map_leaves
from treadle.optim import checks
from treadle.protocols import Output
from treadle.tasks.supervised import HALF_TYPES, Supervised


class Likelihood:
    """A task that minimizes the mean negative log-likelihood, in nats.

    The model (or its `log_prob` method, if it has one) is called on the whole batch. It returns
    either each sample's log-density, of shape `(N,)`, or `(z, log_det)` as a normalizing flow does.
    `log_det` has shape `(N,)`, or is a list or dict with one for each layer; a scalar applies to
    every sample. The task logs `bits_per_dim` and `log_det`.

    Args:
        log_prob: `log_prob(model, batch)` replaces the call of the model.
        base: The distribution of a flow's `z`, or a function from `z` to its log-density. By
            default the standard normal.
        dimensions: What `bits_per_dim` divides by: a number, or `dimensions(batch)` for each
            sample's. By default the elements in one sample of the batch's first tensor.
        per_dimension: Whether the log-density is already divided by the dimensions.
        prepare: `prepare(model, batches)` is a data-dependent initialization, run before the
            first fit.

    `bits_per_dim` is each sample's negative log-likelihood divided by its dimensions and by ln 2,
    averaged over the samples, and can be monitored. Under `td.Standardize`, it and the loss are
    those of the scaled data.

    >>> identity_flow = lambda x: (x, torch.zeros(len(x)))
    >>> output = Likelihood()(identity_flow, torch.zeros(5, 2))
    >>> output.loss, output.logs["bits_per_dim"]
    (tensor(1.8379), tensor(1.3257))
    """

    log_directions = MappingProxyType({"bits_per_dim": "min"})

    def __init__(
        self,
        log_prob: Callable[..., Any] | None = None,
        *,
        base: torch.distributions.Distribution | Callable[[Tensor], Tensor] | None = None,
        dimensions: int | Callable[[Any], Tensor | int] | None = None,
        per_dimension: bool = False,
        prepare: Callable[[Any, Iterable[Any]], None] | None = None,
    ) -> None:
        if dimensions is not None and not callable(dimensions):
            dimensions = checks.count("dimensions", dimensions, low=1)
        if dimensions is not None and per_dimension:
            raise SettingError("With per_dimension=True nothing is divided. Leave dimensions out.")
        self.log_prob = log_prob
        self.base = base
        self._moved: tuple[Any, Any] = None, None  # A base, and its copy on the device.
        self.dimensions = dimensions
        self.per_dimension = per_dimension
        self.prepare = prepare
        self._caller = Supervised()

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Copy the base distribution to the model's device. The caller's object is unchanged."""
        self._moved = self.base, self.base if device.type == "cpu" else _moved(self.base, device)

    def __call__(self, model: Any, batch: Any, /, **model_kwargs: Any) -> Output:
        if self.log_prob is not None:
            result = self.log_prob(model, batch, **model_kwargs)
        else:
            result = self._caller.call(getattr(model, "log_prob", model), batch, model_kwargs)
        result = map_leaves(lambda t: t.float() if t.dtype in HALF_TYPES else t, result)
        samples = batch_length(batch)
        logs: dict[str, Any] = {}
        if isinstance(result, Tensor):
            density = _for_each_sample(result, samples, "log-density")
        elif isinstance(result, (tuple, list)) and len(result) == 2:
            density, logs["log_det"] = self._flow_density(result[0], result[1], samples)
        else:
            raise ModelError(
                f"The model returned a {type(result).__name__}, but td.Likelihood takes each "
                "sample's log-density, or (z, log_det). Wrap it: "
                "td.Likelihood(lambda model, batch: ...)."
            )
        losses = -density
        logs = {"bits_per_dim": (losses / self._dimensions(batch)).mean() / math.log(2)} | logs
        return Output(losses.mean(), samples, logs=logs, losses=losses)

    def _flow_density(self, latents: Any, log_det: Any, samples: int) -> tuple[Tensor, Any]:
        """Return the log-density of each sample, and the mean log-determinant of each layer."""
        terms = [self._base_density(z).reshape(samples, -1).sum(1) for z in leaves(latents)]
        for layer in leaves(log_det, (Tensor, int, float)):
            constant = not isinstance(layer, Tensor) or layer.ndim == 0
            terms.append(layer if constant else _for_each_sample(layer, samples, "log_det"))
        return sum(terms[1:], terms[0]), _means(log_det)

    def _base_density(self, z: Tensor) -> Tensor:
        base = self._moved[1] if self._moved[0] is self.base else self.base
        if base is None:
            return -0.5 * (z.square() + math.log(2 * math.pi))
        density: Any = getattr(base, "log_prob", base)
        return density(z)

    def _dimensions(self, batch: Any) -> Tensor | int:
        if self.per_dimension:
            return 1
        if not callable(self.dimensions):
            return self.dimensions or math.prod(leaves(batch)[0].shape[1:])
        counts = self.dimensions(batch)
        if isinstance(counts, Tensor) and counts.ndim:
            return _for_each_sample(counts, batch_length(batch), "dimensions")
        return counts


def _moved(value: Any, device: torch.device) -> Any:
    kinds = (Tensor, torch.distributions.Distribution, torch.distributions.Transform)

    def move(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.to(device)
        twin = copy.copy(item)
        vars(twin).update(map_leaves(move, vars(twin), kinds))
        return twin

    return map_leaves(move, value, kinds)


def _for_each_sample(values: Tensor, samples: int, name: str) -> Tensor:
    # Any other shape may need a sum or may already be a mean, and a wrong guess would be silent.
    if values.shape not in ((samples,), (samples, 1)) and (values.ndim or samples != 1):
        raise ModelError(
            f"The {name} has shape {tuple(values.shape)}, but the batch has {samples} samples. "
            "Return one number for each sample: sum over the other axes, as in .flatten(1).sum(1)."
        )
    return values.reshape(samples)


def _means(log_det: Any) -> Any:
    if isinstance(log_det, (tuple, list)):
        log_det = dict(enumerate(log_det))
    if isinstance(log_det, Mapping):
        return {str(name): _means(layer) for name, layer in log_det.items()}
    return log_det.mean() if isinstance(log_det, Tensor) else log_det
