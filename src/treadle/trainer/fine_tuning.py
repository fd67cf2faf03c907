"""The verbs for a pretrained model."""

from functools import partial
from typing import Any

from treadle.history import History
from treadle.optim.groups import Layers
from treadle.trainer.fitting import Fitting
from treadle.transfer import freezing, stages
from treadle.transfer.names import Patterns


class FineTuning(Fitting):
    """Freezing, probing and fine-tuning."""

    def freeze(self, *names: str, except_: Patterns | None = None, eval_mode: bool = True) -> None:
        """Stop parts of the model from training: by default, all but its head.

        Args:
            *names: Modules or parameters, by name or pattern. Without any, everything.
            except_: What is to train. `"head"`, the default where no names are given, is the
                model's `head`, `fc` or `classifier`.
            eval_mode: Whether the frozen modules stay in eval mode during a fit.

        >>> import treadle as td
        >>> from torch import nn
        >>> model = nn.ModuleDict({"body": nn.Linear(4, 8), "fc": nn.Linear(8, 2)})
        >>> td.Trainer(model).freeze()
        >>> [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        ['fc.weight', 'fc.bias']
        """
        freezing.freeze(self.model, self._parts.modes, names, except_, eval_mode)
        self._follow_freezing()

    def unfreeze(self, *names: str) -> None:
        """Let parts of the model train again, by name or pattern: by default, all of it."""
        freezing.unfreeze(self.model, self._parts.modes, names)
        self._follow_freezing()

    def linear_probe(
        self, train: Any, valid: Any = None, *, head: Patterns = "head", **arguments: Any
    ) -> History:
        """Freeze all but `head`, and run `fit_one_cycle`. The rest of the model stays frozen.

        Here `reuse_features` is `"auto"` by default.
        """
        self._settle("linear_probe")
        self.freeze(except_=head)
        arguments.setdefault("reuse_features", "auto")
        return self.fit_one_cycle(train, valid, **arguments)

    def fine_tune(
        self,
        train: Any,
        valid: Any = None,
        *,
        freeze_epochs: int = 1,
        freeze_steps: int | None = None,
        head: Patterns = "head",
        gradual: int = 0,
        layer_decay: float | None = None,
        layers: Layers | None = None,
        **arguments: Any,
    ) -> History:
        """Run one cycle on the head at `lr`, then one on everything at `lr / 2`.

        All ends thawed, except the base of a model with adapters, which never trains.

        Args:
            freeze_epochs: Epochs on the head alone.
            freeze_steps: Updates on the head alone, in place of that. A stream needs it.
            head: Its name or names, if it has none of the usual ones.
            gradual: Between the two, thaw a layer at a time, with a cycle of so many epochs each.
            layer_decay: Each layer's rate is this multiple of the next layer's.
            layers: For those two: a pattern or a list of patterns for each layer, from input to
                output. By default the layers are found in the model.
            **arguments: Those of `fit_one_cycle`. `epochs` or `steps` is for the last stage.
        """
        self._settle("fine_tune")
        stages.fine_tune(
            self._parts, partial(self.fit_one_cycle, train, valid), arguments, head=head,
            freeze_epochs=freeze_epochs, freeze_steps=freeze_steps, gradual=gradual,
            layer_decay=layer_decay, layers=layers,
        )  # fmt: skip
        return self.history

    def _follow_freezing(self) -> None:
        if self._loop is not None and self.model.training:
            self._parts.modes.apply()
