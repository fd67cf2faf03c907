"""Check each shortcut against the model's own loss and gradients, and drop one that differs."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.errors import ModelError
from treadle.internals import has_module_hooks
from treadle.internals.hooks import apart_from_hooks
from treadle.internals.no_dropout import WithoutDropout
from treadle.internals.switching import in_eval_mode
from treadle.model.overrides import replaced
from treadle.tasks.causal_lm.batches import IGNORED, Tokens, arrange, pack
from treadle.tasks.causal_lm.cross_entropy import from_logits
from treadle.tasks.causal_lm.scoring import Call, bypassing, outputs, run, score, takes
from treadle.undo import Undo

# Checks fall on batches 1, 16, 256 and so on.
GROWTH = 16
# The output layer is checked on a corner of the batch, since that takes the full logits.
CHECKED_ROWS, CHECKED_LENGTH = 2, 32
# What a model may raise for a call that only a check makes.
FAILURES = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)
Result = tuple[Tensor, list[Tensor | None]]  # Each token's loss, and the gradients.


class Differs(Exception):
    """A shortcut is not what the model itself computes. The message says why."""


@dataclass(init=False)  # A checkpoint would take numeric arguments for settings of the user's.
class Shortcuts:
    """What has been found out about a model in one mode.

    Attributes:
        head: The name of its output layer.
        no_chunks, no_packing: Why that shortcut was dropped, if it was.
        own_loss: Whether its own loss has more to it than the cross-entropy.
        packed_length: The longest packed row of several sequences that has been checked.
    """

    batches: int = 0
    head: str | None = None
    no_chunks: str | None = None
    no_packing: str | None = None
    own_loss: bool = False
    packed_length: int = 0

    def apply(self, model: nn.Module, call: Call) -> Call:
        """Return the cheapest call that is equal to `call`, after any check that is due."""
        self.batches += 1
        due = GROWTH ** (self.batches.bit_length() // 4) == self.batches
        if due and not self.own_loss:
            self._attempt("no_chunks", partial(self._check_head, model, call))
        plain = call._replace(own_loss=False, head=None if self.no_chunks else self.head)
        if self.batches == 1 and _sees_its_target(model, plain):
            self.batches = 0  # So that another call is refused too.
            raise ModelError(
                f"{type(model).__name__} is not causal: a position sees the token that it is to "
                "predict. Give its attention a causal mask, as is_decoder=True does in BERT's "
                "config. For a masked language model, leave out the task."
            )
        if self.own_loss:
            return call
        call = plain
        layout = None if self.no_packing else arrange(call.tokens)
        if layout is None:
            return call
        rows, lengths = layout
        row = max(rows, key=len)
        longer = len(row) > 1 and max(lengths) > 2 * self.packed_length
        if due or longer or not self.packed_length:
            self._attempt("no_packing", partial(_check_packing, model, call, row, lengths))
            self.packed_length = max(self.packed_length, max(lengths) if len(row) > 1 else 1)
        return call if self.no_packing else call._replace(tokens=pack(call.tokens, rows, lengths))

    def _attempt(self, reason: str, check: Callable[[], None]) -> None:
        try:
            check()
        except Differs as difference:
            setattr(self, reason, str(difference))
        except FAILURES as error:
            # If the fault is not the shortcut's, the plain call raises it.
            setattr(self, reason, f"its check raised {type(error).__name__}: {error!s:.120}")

    def _check_head(self, model: nn.Module, call: Call) -> None:
        call = call._replace(tokens=_corner(call.tokens))
        targets, called = call.tokens.targets, []
        self.own_loss = call.own_loss  # Unless it turns out to be the cross-entropy.
        with _trial(model) as parameters, ExitStack() as hooks:
            for name, module in model.named_modules():
                if _is_plain_linear(module):
                    hook = partial(lambda name, *_: called.append(name), name)
                    hooks.enter_context(module.register_forward_hook(hook))
            logits, loss = run(model, call)
            scores = from_logits(logits, targets, 0.0)
            if loss is not None and not _is_cross_entropy(loss, scores.total, targets):
                raise Differs("the model's loss is not only the cross-entropy of its logits")
            self.own_loss, self.head = False, called[-1] if called else None
            if self.no_chunks:
                return
            total = scores.total if loss is None else loss * (targets != IGNORED).sum()
            wanted = scores.nll.detach(), _gradients(total, parameters)
        if self.head is None:
            raise Differs("the logits do not come from one nn.Linear")
        # Large values show a soft cap, which small logits would pass through unchanged.
        call, seen = call._replace(own_loss=False, head=self.head), []

        def enlarged(hidden: Tensor) -> Tensor:
            seen.append(hidden * 1024)
            return seen[-1].clone()

        with _trial(model), torch.no_grad(), replaced({model.get_submodule(self.head): enlarged}):
            returned = run(model, call)[0]
        if len(seen) != 1 or not torch.equal(
            returned, seen[0][:, -returned.shape[1] :].to(returned)
        ):
            raise Differs(f"the model changes the output of {self.head}, as a soft cap does")
        _compare(_result(model, call), wanted, model, "they differ from the model's own")


def has_next_token_loss(model: nn.Module, call: Call) -> bool:
    """Return whether the model takes `labels` and shifts them. Some decoders do not shift."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise ModelError(
            f"td.CausalLM is for decoder-only models, but {type(model).__name__} has an encoder. "
            "Leave out the task: td.Trainer(model) trains on the model's own loss."
        )
    if not takes(model, "labels"):
        return False
    tokens = _corner(call.tokens)
    with torch.no_grad(), in_eval_mode(model), torch.compiler.set_stance("force_eager"):
        logits, loss = run(model, call._replace(tokens=tokens, own_loss=True))
    matches = [
        loss is not None and _is_cross_entropy(loss, from_logits(logits, each, 0.0).total, each)
        for each in (tokens.targets, F.pad(tokens.targets[:, :-1], (1, 0), value=IGNORED))
    ]
    return loss is not None and (matches[0] or not matches[1])


def placeholder_for(model: nn.Module, call: Call) -> str | None:
    """Return the argument for labels that the model needs in order to return all its logits."""
    parameters = inspect.signature(model.forward).parameters
    required = [name for name, each in parameters.items() if each.default is each.empty]
    if "labels" in required:
        return "labels"
    if "targets" not in parameters or "targets" in call.tokens.keywords | call.options:
        return None
    with torch.no_grad(), in_eval_mode(model), torch.compiler.set_stance("force_eager"):
        # Without targets, nanoGPT returns the logits of the last position only.
        call = call._replace(tokens=_corner(call.tokens))
        if "targets" not in required:
            shape = getattr(outputs(model, call)[0], "shape", ())
            if call.tokens.ids.shape[1] > 1 and shape[:2] == call.tokens.ids.shape:
                return None
        logits, loss = outputs(model, call._replace(placeholder="targets"))
    zeros = torch.zeros_like(call.tokens.targets)
    if getattr(logits, "shape", ())[:2] != zeros.shape:
        return None
    if loss is not None and not _is_cross_entropy(
        loss, from_logits(logits, zeros, 0.0).total, zeros
    ):
        raise ModelError(
            f"The loss that {type(model).__name__} returns for `targets` is not only the "
            "cross-entropy, and td.CausalLM would leave out the rest. Train on it with a task of "
            "your own, such as task=lambda model, batch: model(*batch)[1]."
        )
    return "targets"


def _sees_its_target(model: nn.Module, call: Call) -> bool:
    """Return whether a position is shown to depend on the token that it is to predict."""
    tokens = call.tokens
    if not tokens.is_text:
        return False
    attended = tokens.keywords.get("attention_mask", torch.ones_like(tokens.ids)).bool()
    fits = (tokens.targets[:, 1:-1] == tokens.ids[:, 2:]) & attended[:, 1:-1] & attended[:, 2:]
    if not fits.any():
        return False
    row, before = fits.nonzero()[-1].tolist()  # The last, since a prompt may be read both ways.
    tokens = tokens.select([row], before + 3)
    targets = torch.full_like(tokens.targets, IGNORED)
    targets[0, -2] = tokens.targets[0, -2]
    try:
        with in_eval_mode(model):
            found = _influences(model, call._replace(tokens=tokens._replace(targets=targets)))
    except (Differs, *FAILURES):
        return False
    previous, own, following = found[-3:]
    # A convolution by FFT leaks its rounding errors.
    return bool(following > 0.1 * previous and following > 1e-5 * own)


def _influences(model: nn.Module, call: Call) -> Tensor:
    """Return the size of the loss's gradient by each token's embedding, for a batch of one row.

    It is exactly zero for a token that is not seen. An effect on the outputs may be rounded away.
    """
    probes: list[Tensor] = []

    def probe(_: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        if inputs and torch.equal(inputs[0], call.tokens.ids):
            probes.append(torch.zeros_like(output, requires_grad=True))
            return output + probes[-1]
        return output

    with _trial(model), torch.enable_grad(), bypassing(model, call.head), ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(probe))
        total = score(model, call, 0.0)[0].total
        if not probes:
            raise Differs("the ids go to no nn.Embedding, so what they affect cannot be checked")
        return torch.autograd.grad(total, probes[0])[0][0].float().abs().amax(-1)


def _corner(tokens: Tokens) -> Tokens:
    """Return the start of a few rows, with every token as a target: a prompt has no labels."""
    if not tokens.is_text:
        return tokens
    small = tokens.select(list(range(min(CHECKED_ROWS, len(tokens.ids)))), CHECKED_LENGTH)
    return small._replace(targets=F.pad(small.ids[:, 1:].long(), (0, 1), value=IGNORED))


def _is_plain_linear(module: nn.Module) -> bool:
    return (
        type(module) is nn.Linear and "forward" not in vars(module) and not has_module_hooks(module)
    )


def _is_cross_entropy(loss: Tensor, total: Tensor, targets: Tensor) -> bool:
    mean = total / (targets != IGNORED).sum()
    return bool(
        torch.isclose(loss.to(mean), mean, rtol=16 * torch.finfo(mean.dtype).eps, atol=1e-7)
    )


def _check_packing(model: nn.Module, call: Call, row: list[int], lengths: list[int]) -> None:
    """Compare one packed row with the same sequences as they came."""
    if not takes(model, "position_ids"):
        raise Differs("the model takes no position_ids")
    if any(isinstance(each, Tensor) for each in call.options.values()):
        raise Differs("model_kwargs holds a tensor, which may have a row for each sample")
    own = [lengths[at] for at in row]
    # One position more shows a model that looks ahead.
    padded = call.tokens.select(row, max(own) + 1)
    packed = pack(padded, [list(range(len(row)))], own)
    found = _result(model, call._replace(tokens=packed))
    wanted = _result(model, call._replace(tokens=padded))
    _compare(found, wanted, model, "packed rows give other results than padded ones")
    if len(row) > 1:  # A leak that rounding hides today may grow in training.
        later = packed.targets.clone()
        later[0, : own[0]] = IGNORED
        if _influences(model, call._replace(tokens=packed._replace(targets=later)))[: own[0]].any():
            raise Differs("packed sequences see each other")


@contextmanager
def _trial(model: nn.Module) -> Iterator[list[Tensor]]:
    """Call the model without dropout and undo all that it does. Yields what to differentiate."""
    parameters: list[Tensor] = list(model.parameters())
    undo = Undo([model], parameters[0].device)
    if not undo.complete:
        raise Differs("the model holds an iterator or a file, so it cannot be called for a check")
    trainable = [p for p in parameters if p.requires_grad and torch.is_grad_enabled()]
    with undo.trial(), WithoutDropout(), apart_from_hooks(trainable):
        yield trainable


def _result(model: nn.Module, call: Call) -> Result:
    with _trial(model) as parameters:
        with bypassing(model, call.head):
            scores, _ = score(model, call, 0.0)
        return call.tokens.unpacked(scores.nll.detach(), 0.0), _gradients(scores.total, parameters)


def _gradients(loss: Tensor, parameters: list[Tensor]) -> list[Tensor | None]:
    if not (parameters and loss.requires_grad):
        return []
    return list(torch.autograd.grad(loss, parameters, allow_unused=True))


def _tolerance(model: nn.Module) -> float:
    """Return the relative error that rounding explains."""
    parameter = next(model.parameters())
    device, types = parameter.device.type, {p.dtype for p in model.parameters()}
    if torch.is_autocast_enabled(device):
        types.add(torch.get_autocast_dtype(device))
    coarsest = max(torch.finfo(each).eps for each in types if each.is_floating_point)
    if not parameter.is_cpu and torch.get_float32_matmul_precision() != "highest":
        coarsest = max(coarsest, torch.finfo(torch.float16).eps)
    return min(coarsest**0.5, 0.1)


def _compare(found: Result, wanted: Result, model: nn.Module, complaint: str) -> None:
    tolerance = _tolerance(model)
    if not torch.allclose(found[0], wanted[0], rtol=tolerance / 8, atol=tolerance / 8):
        raise Differs(complaint)
    norms: list[Any] = [0.0 if g is None else g.float().norm() for g in wanted[1]]
    floor = max(norms, default=0.0) * tolerance  # Some gradients are nothing but rounding.
    for one, other, norm in zip(found[1], wanted[1], norms, strict=True):
        difference: Any = (0 if one is None else one) - (0 if other is None else other)
        if not torch.as_tensor(difference).float().norm() <= tolerance * (norm + floor):
            raise Differs(f"{complaint}, in the gradients")
