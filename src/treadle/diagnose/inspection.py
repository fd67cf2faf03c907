"""`Trainer.summary` and `Trainer.layer_outputs`: a model's layers, shapes and outputs."""

import html
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from treadle.copies import host_copy
from treadle.data import Source
from treadle.diagnose.hooks import Choices, choose, forward_hooks, named_modules
from treadle.diagnose.trial import Subject, scratch
from treadle.engine.error_hints import explain_error
from treadle.engine.eval_mode import evaluating
from treadle.engine.forward import Forward
from treadle.engine.parts import Parts
from treadle.errors import ModelError
from treadle.internals.interception import uncompiled
from treadle.nested import leaves, map_leaves
from treadle.predict.predict import predict
from treadle.predict.predictor import Predictor
from treadle.randomness import derive_seed
from treadle.tasks.supervised import Supervised

if TYPE_CHECKING:
    from pandas import DataFrame


class Layer(NamedTuple):
    """A row of a `Summary`. `parameters` leaves out those that another row has."""

    layer: str
    type: str
    output: str
    parameters: int
    frozen: int


@dataclass(frozen=True, repr=False)
class Summary:
    """A model's layers, with their output shapes and parameters. It prints as a table.

    Attributes:
        rows: Each layer's name, type, output shape, parameters and frozen parameters.
    """

    rows: list[Layer]

    @property
    def parameters(self) -> int:
        """The number of weights. Tied ones count once, and lazy ones not yet."""
        return sum(row.parameters for row in self.rows)

    @property
    def frozen(self) -> int:
        """The number of weights that do not train."""
        return sum(row.frozen for row in self.rows)

    @property
    def frame(self) -> "DataFrame":
        """The rows as a DataFrame."""
        import pandas as pd

        return pd.DataFrame(self.rows, columns=list(Layer._fields))

    def __repr__(self) -> str:
        table = [
            Layer._fields,
            *((*r[:3], f"{r.parameters:,}", f"{r.frozen:,}") for r in self.rows),
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map("{:{}{}}".format, cells, "<<<>>", widths)) for cells in table)
        return "\n".join([*lines, self._totals()])

    def _repr_html_(self) -> str:
        return f"{self.frame.to_html(index=False, escape=True)}<p>{html.escape(self._totals())}</p>"

    def _totals(self) -> str:
        trainable = self.parameters - self.frozen
        return f"{self.parameters:,} parameters: {trainable:,} trainable, {self.frozen:,} frozen"


def summarise(
    trainer: Subject, parts: Parts, data: Any, batch_size: Any, model_kwargs: Any
) -> Summary:
    """List every layer, and any other module that has parameters of its own."""
    model = parts.model
    shapes = {} if data is None else _output_shapes(trainer, parts, data, batch_size, model_kwargs)
    layers, counted, rows = choose(model, None), set(), []
    for name, module in named_modules(model).items():
        own = [p for p in module.parameters(recurse=name in layers) if p not in counted]
        counted.update(own)
        if own or name in layers:
            made = [p for p in own if not nn.parameter.is_lazy(p)]
            size = sum(p.numel() for p in made)
            frozen = sum(p.numel() for p in made if not p.requires_grad)
            rows.append(Layer(name, type(module).__name__, shapes.get(name, ""), size, frozen))
    return Summary(rows)


def _output_shapes(
    trainer: Subject, parts: Parts, data: Any, batch_size: Any, model_kwargs: Any
) -> dict[str, str]:
    """Return each module's output shapes for the first batch of training data."""
    shapes: dict[str, list[str]] = {}

    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        sizes = (tensor.shape for tensor in leaves(output) if not tensor.is_nested)
        shapes.setdefault(name, []).append(", ".join(str(list(size)) for size in sizes))

    with scratch(trainer, parts, "summary", {"data": data}):
        if parts.events.transforms and not parts.status.initialised:
            # A fit of no steps shows them the data, as a scaling needs.
            trainer.fit(data, steps=0, batch_size=batch_size, progress=False)
        forward = parts.forward(model_kwargs)
        with (
            closing(parts.open(data, "data", batch_size).once()) as batches,
            evaluating(parts, parts.seed),
            forward_hooks(parts.model, note, nn.Module),
            uncompiled(),
        ):
            batch = next(batches)
            try:
                _runner(forward)(batch)
            except Exception as error:
                explain_error(error, forward, [batch], True, "predict")
    return {name: "; ".join(dict.fromkeys(calls)) for name, calls in shapes.items()}


def layer_outputs(
    parts: Parts, forward: Forward, source: Source, layers: Choices, all_inputs: bool
) -> dict[str, Any]:
    """Return each chosen module's output for every sample, in NumPy."""
    calls: dict[str, list[Any]] = {}
    predictor = Predictor(forward, all_inputs, False)

    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        output = map_leaves(_padded, output, PackedSequence)
        calls.setdefault(name, []).append(
            map_leaves(host_copy, output)
        )  # A later layer may work in place.

    def outputs(batch: Any) -> tuple[Any, None]:
        calls.clear()
        predictor(batch)
        if not calls:
            raise ModelError(
                f"None of the modules {list(choose(parts.model, layers))!r:.200} ran. Choose ones "
                "that the model calls; a container such as nn.ModuleList is never called."
            )
        return {name: each[0] if len(each) == 1 else each for name, each in calls.items()}, None

    with forward_hooks(parts.model, note, layers), uncompiled():
        seed = derive_seed(parts.seed, "layer outputs")
        return predict(parts, forward, source, outputs, seed)[0]


def _padded(sequences: PackedSequence) -> Tensor:
    return pad_packed_sequence(sequences, batch_first=True)[0]


def _runner(forward: Forward) -> Callable[[Any], Any]:
    """Only a user's task knows how to call the model; otherwise the data may lack a target."""
    if isinstance(forward.task, Supervised):
        return Predictor(forward, False, False)
    return lambda batch: forward(batch, False)
