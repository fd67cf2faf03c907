"""The task for next-token training."""

import math
import sys
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any, ClassVar

from torch import Tensor, nn

from treadle.errors import SettingError
from treadle.internals.tracing import is_tracing
from treadle.optim import checks
from treadle.protocols import Output, Stateful
from treadle.tasks.causal_lm.batches import IGNORED, check_alignment, read
from treadle.tasks.causal_lm.scoring import Call, bypassing, run, score, takes
from treadle.tasks.causal_lm.shortcuts import Shortcuts, has_next_token_loss, placeholder_for


class CausalLM(Stateful):
    """Train a language model to predict each next token.

    A batch is a tensor of token ids of shape `(batch, length)`, a tuple `(ids, labels)`, or a dict
    with `input_ids` and any of `labels`, `attention_mask` and the model's other arguments. Without
    labels, every token that is attended to is one. A label of -100 does not count. The model must
    be causal. It gets the ids by position, and may return `(logits, loss)` as nanoGPT does.

    The loss is the mean over all counted tokens, also under gradient accumulation and on many
    ranks. The history gets `nll`, `perplexity` and `accuracy`. Logits are computed only for counted
    tokens, a chunk at a time, and padded rows are packed, where checks on real batches show that
    the model's own loss and gradients stay the same. `trainer.explain()` says which is done.

    Args:
        label_smoothing: As in `torch.nn.CrossEntropyLoss`. Perplexity is reported without it.
        shift: Whether labels are aligned with the ids, as Hugging Face has them. Pass `False` if
            each label is the next token already.

    A token at which `position_ids` start again does not count, and nor does the first real token
    under prompt tuning, though peft's own loss counts it. Labels that are seen to contradict
    `shift` are an error. `predict` returns the logits, while other metrics get the predicted ids.

    Chunking needs logits that come straight from one plain `nn.Linear`, with no soft cap, scale,
    hook or adapter. Packing needs a model that takes `position_ids` and keeps packed sequences
    apart. It leaves alone a batch with left padding or other inputs than ids and mask, and packed
    rows draw other dropout masks. Neither is used under FSDP, with weights of a tensor subclass,
    with reentrant checkpointing, or in a compiled step behind a batch transform. A model whose loss
    is more than the cross-entropy keeps that loss, on full logits and padded rows.

    The checks run with dropout off, on a part of batches 1, 16, 256 and so on, in each evaluation,
    and for packing when sequences get twice as long. They leave no trace. A shortcut that differs
    by more than rounding is dropped for the rest of training.

    >>> import torch, treadle as td
    >>> model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 5))
    >>> ids = torch.arange(40).view(4, 10) % 5
    >>> trainer = td.Trainer(model, task=td.CausalLM(), lr=0.1, seed=0)
    >>> history = trainer.fit(ids, epochs=30, progress=False)
    >>> scores = trainer.evaluate(ids)
    >>> scores["accuracy"], round(scores["perplexity"], 1)
    (1.0, 1.0)
    """

    ignore_index = IGNORED
    # The keys of a dict batch that it reads itself. It passes all others to the model.
    batch_keys = ("input_ids", "labels", "attention_mask", "position_ids")
    weight_unit = "tokens"
    log_directions: ClassVar = {"nll": "min", "perplexity": "min", "accuracy": "max"}

    def __init__(self, label_smoothing: float = 0.0, *, shift: bool = True) -> None:
        self.label_smoothing = checks.number("label_smoothing", label_smoothing)
        if self.label_smoothing > 1:
            raise SettingError(f"label_smoothing={label_smoothing!r} must be between 0 and 1.")
        self.shift = shift
        # Of training, and of the evaluation in progress.
        self._shortcuts = {True: Shortcuts(), False: Shortcuts()}
        # Whether to give the model the labels, for its own loss. Its first eager call settles it.
        self._labels: bool | None = None
        self._untaken: list[str] = []  # Keys that only say which tokens count.
        self._placeholder: str | None = None
        self._settled = False  # Whether an eager call has looked for the placeholder.

    def __call__(self, model: Any, batch: Any, /, **model_kwargs: Any) -> Output:
        if isinstance(batch, Call):
            return self._output(model, batch)
        if is_tracing():
            return self._output(model, self._plain_call(model, batch, model_kwargs))
        call, context = self.preprocess(model, batch, **model_kwargs)
        with context:
            return self._output(model, call)

    def preprocess(
        self, model: Any, batch: Any, /, **model_kwargs: Any
    ) -> tuple[Call, AbstractContextManager[None]]:
        """Do what cannot be compiled: return the batch to score, and the context to score it in."""
        call = self._plain_call(model, batch, model_kwargs)
        if self._labels is None:
            self._labels = has_next_token_loss(model, call)
        call, shortcuts = call._replace(own_loss=self._labels), self._shortcuts[model.training]
        if shortcuts.batches < 2:
            check_alignment(batch, self.shift)
        if all(type(parameter.data) is Tensor for parameter in model.parameters()):
            call = shortcuts.apply(model, call)
        else:
            shortcuts.batches += 1
            shortcuts.no_chunks = shortcuts.no_packing = "the weights are sharded or quantized"
        return call, bypassing(model, call.head)

    def _plain_call(self, model: nn.Module, batch: Any, model_kwargs: dict[str, Any]) -> Call:
        options = (
            {"use_cache": False} if hasattr(getattr(model, "config", None), "use_cache") else {}
        )
        if not is_tracing():
            self._untaken = [key for key in self.batch_keys[2:] if not takes(model, key, True)]
        tokens = read(batch, self.shift)
        for key in self._untaken:
            tokens.keywords.pop(key, None)
        call = Call(tokens, options | model_kwargs)
        if not (self._settled or is_tracing()):
            self._placeholder, self._settled = placeholder_for(model, call), True
        return call._replace(own_loss=bool(self._labels), placeholder=self._placeholder)

    def _output(self, model: nn.Module, call: Call) -> Output:
        tokens = call.tokens
        (total, nll, predicted), own = score(model, call, self.label_smoothing)
        counted = tokens.targets != IGNORED
        count = counted.sum()
        loss = total / count
        if own is not None and call.own_loss:  # Our cross-entropy, and whatever the model adds.
            plain = self.shift and not self.label_smoothing
            loss = own if plain else loss + own - nll[:, :-1].sum() / counted[:, :-1].sum()
        nll, correct = nll.detach(), (predicted == tokens.targets) & counted
        logs = {"nll": nll.sum() / count, "accuracy": correct.sum() / count}
        prediction, target = (tokens.unpacked(t, IGNORED) for t in (predicted, tokens.targets))
        losses = tokens.unpacked(nll, 0.0).sum(1) / (target != IGNORED).sum(1)
        return Output(loss, count, "mean", prediction, target, logs, losses)

    def start_evaluation(self, model: nn.Module) -> None:
        """Check the shortcuts afresh, so that a set scores the same each time."""
        self._shortcuts[False] = Shortcuts()

    def summarize(self, results: dict[str, float]) -> dict[str, float]:
        """Return the perplexity of all tokens together."""
        nll = results.get("nll", math.nan)
        return {"perplexity": math.inf if nll > math.log(sys.float_info.max) else math.exp(nll)}

    def predict(self, model: Any, batch: Any, /, **model_kwargs: Any) -> Tensor:
        """Return the logits of every position."""
        return run(model, self._plain_call(model, batch, model_kwargs)._replace(own_loss=False))[0]

    def explain(self) -> str:
        """Say which shortcuts training takes, or why not."""
        found = self._shortcuts[True]
        if found.own_loss:
            return (
                f"the model's own loss is used, on full logits and padded rows: {found.no_chunks}"
            )
        logits = "logits are computed in chunks, for counted tokens only"
        rows = "rows are packed" if found.packed_length else "no batch had padding to leave out"
        logits = f"the full logits are computed: {found.no_chunks}" if found.no_chunks else logits
        return f"{logits}\n{f'rows stay padded: {found.no_packing}' if found.no_packing else rows}"

    def state_dict(self) -> dict[str, Any]:
        return {"labels": self._labels, "shortcuts": asdict(self._shortcuts[True])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._labels, self._shortcuts[True] = state["labels"], Shortcuts()
            vars(self._shortcuts[True]).update(state["shortcuts"])

    def __repr__(self) -> str:
        return f"CausalLM(label_smoothing={self.label_smoothing}, shift={self.shift})"
