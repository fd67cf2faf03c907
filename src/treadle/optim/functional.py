"""Traceable optimizer steps, which compile into one graph with the backward pass.

`Optimizer.step` does not trace there, and the functions that it calls branch on values that must
be tensors here. These rules work on the optimizer's own state, so any update may be eager or
compiled. They use only operators that `vmap` has batching rules for.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from treadle.internals.for_each import ForEach

Group = dict[str, Any]
State = dict[str, Tensor]
# What the rules read of a parameter group, besides its `Hyperparameters`.
_NUMBERS = ("eps", "dampening", "momentum_decay", "alpha", "lr_decay", "rho")
_FLAGS = ("maximize", "decoupled_weight_decay", "nesterov", "amsgrad", "centered")


class Hyperparameters(NamedTuple):
    """The settings of a group that may change at every update, as tensors: none recompiles."""

    lr: Any
    weight_decay: Any
    momentum: Any  # Or the first beta.
    beta2: Any


def hyperparameter_values(groups: list[Group]) -> list[tuple[float, ...]]:
    """Return each group's present settings, in the order of `Hyperparameters`."""
    return [
        (group["lr"], group["weight_decay"], *group.get("betas", (group.get("momentum", 0), 0)))
        for group in groups
    ]


def _ema(average: Tensor, value: Tensor, keep: Any) -> Tensor:
    """Move a running average toward a value, in place."""
    return average.add_((value - average) * (1 - keep))


def _ema_of_square(average: Tensor, value: Tensor, keep: Any) -> Tensor:
    return average.mul_(keep).add_((1 - keep) * value * value)


def _count(state: State, hyper: Hyperparameters) -> Tensor:
    """Count an update, and return the count in the hyperparameters' type, which is wider."""
    return state["step"].add_(1).to(hyper.lr.dtype)


# Each rule updates one parameter's state, and returns what to subtract from the parameter.


def _sgd(grad: Tensor, state: State, group: Group, hyper: Hyperparameters) -> Any:
    velocity = state.get("momentum_buffer")
    if velocity is not None:
        # Dynamo drops an in-place operation on a float64 scalar if its result is unused.
        velocity = velocity.mul_(hyper.momentum).add_(grad * (1 - group["dampening"]))
        grad = grad + hyper.momentum * velocity if group["nesterov"] else velocity
    return hyper.lr * grad


def _adam(grad: Tensor, state: State, group: Group, hyper: Hyperparameters) -> Any:
    step = _count(state, hyper)
    mean = _ema(state["exp_avg"], grad, hyper.momentum)
    square = _ema_of_square(state["exp_avg_sq"], grad, hyper.beta2)
    if group["amsgrad"]:
        square = state["max_exp_avg_sq"].copy_(state["max_exp_avg_sq"].maximum(square))
    denominator = square.sqrt() / (1 - hyper.beta2**step).sqrt() + group["eps"]
    return hyper.lr / (1 - hyper.momentum**step) * (mean / denominator)


def _nadam(grad: Tensor, state: State, group: Group, hyper: Hyperparameters) -> Any:
    step = _count(state, hyper)
    now, then = (
        hyper.momentum * (1 - 0.5 * 0.96 ** (at * group["momentum_decay"]))
        for at in (step, step + 1)
    )
    product = state["mu_product"].mul_(now).to(step.dtype)
    mean = _ema(state["exp_avg"], grad, hyper.momentum)
    square = _ema_of_square(state["exp_avg_sq"], grad, hyper.beta2)
    denominator = (square / (1 - hyper.beta2**step)).sqrt() + group["eps"]
    of_grad, of_mean = (1 - now) / (1 - product), then / (1 - product * then)
    return hyper.lr * ((of_grad * grad + of_mean * mean) / denominator)


def _rmsprop(grad: Tensor, state: State, group: Group, hyper: Hyperparameters) -> Any:
    _count(state, hyper)
    square = _ema_of_square(state["square_avg"], grad, group["alpha"])
    if group["centered"]:
        square = square - _ema(state["grad_avg"], grad, group["alpha"]).square()
    change = grad / (square.sqrt() + group["eps"])
    velocity = state.get("momentum_buffer")
    return hyper.lr * (change if velocity is None else velocity.mul_(hyper.momentum).add_(change))


def _adagrad(grad: Tensor, state: State, group: Group, hyper: Hyperparameters) -> Any:
    lr = hyper.lr / (1 + (_count(state, hyper) - 1) * group["lr_decay"])
    return lr * (grad / (state["sum"].add_(grad * grad).sqrt() + group["eps"]))


def _adadelta(grad: Tensor, state: State, group: Group, hyper: Hyperparameters) -> Any:
    _count(state, hyper)
    denominator = (_ema_of_square(state["square_avg"], grad, group["rho"]) + group["eps"]).sqrt()
    change = (state["acc_delta"] + group["eps"]).sqrt() / denominator * grad
    _ema_of_square(state["acc_delta"], change, group["rho"])
    return hyper.lr * change


def _real(tensor: Any) -> Any:
    """torch's optimizers treat a complex number as two real ones."""
    is_complex = isinstance(tensor, Tensor) and tensor.is_complex()
    return torch.view_as_real(tensor.resolve_conj()) if is_complex else tensor


# By exact type: a subclass may update in a way of its own.
RULES: dict[type, Callable[[Tensor, State, Group, Hyperparameters], Tensor]] = {
    optim.SGD: _sgd,
    optim.Adam: _adam,
    optim.AdamW: _adam,
    optim.NAdam: _nadam,
    optim.RMSprop: _rmsprop,
    optim.Adagrad: _adagrad,
    optim.Adadelta: _adadelta,
}


@ForEach
def _update(tensors: State, flags: Sequence[str]) -> None:
    """Update one parameter and its state. The first flag names the rule.

    It works on copies, which the compiler never makes, and keeps them if the update is `applied`.
    """
    rule = next(each for each in RULES.values() if each.__name__ == flags[0])
    hyper = Hyperparameters(*(tensors[key] for key in Hyperparameters._fields))
    group = {**tensors, **{key: key in flags for key in _FLAGS}}
    read = ("grad", "applied", *Hyperparameters._fields, *_NUMBERS)
    old = {key: _real(tensor) for key, tensor in tensors.items() if key not in read}
    state = {key: tensor.clone() for key, tensor in old.items()}
    param, grad = state["param"], _real(tensors["grad"])
    grad = -grad if group["maximize"] else grad
    if group["decoupled_weight_decay"]:
        param.mul_(1 - hyper.lr * hyper.weight_decay)
    else:
        grad = grad + hyper.weight_decay * param
    param.sub_(rule(grad, state, group, hyper))
    for key, tensor in old.items():
        tensor.copy_(torch.where(tensors["applied"], state[key], tensor))


def place_counts(optimizer: optim.Optimizer, device: torch.device) -> None:
    """Move the scalars that torch keeps on the host: a compiled update would wait to reach them."""
    for group in optimizer.param_groups:
        if not group.get("fused") and not group.get("capturable"):
            for state in (optimizer.state.get(parameter, {}) for parameter in group["params"]):
                state.update({k: state[k].to(device) for k in ("step", "mu_product") if k in state})


class TraceableOptimizer:
    """Makes the update of one of the optimizers in `RULES`, in tensor code alone."""

    def __init__(self, optimizer: optim.Optimizer, device: torch.device) -> None:
        self._rule = RULES[type(optimizer)]
        # MPS has no float64. Nothing is compiled for it, so nothing there reads these.
        self._device = torch.device("cpu") if device.type == "mps" else device
        self._groups: list[Group] = []
        self._members: list[dict[str, tuple[Tensor, dict[str, Tensor]]]] = []
        self._hyperparameters = torch.empty(0)
        self._values: list[tuple[float, ...]] = []

    def refresh(self, optimizer: optim.Optimizer, names: Mapping[int, str]) -> set[str]:
        """Read the optimizer's current groups and state; `names` goes by parameter `id`.

        Returns the trainable parameters whose state `optimizer.step` has yet to make.
        """
        self._groups = optimizer.param_groups
        self._members = []
        unready = set()
        for group in self._groups:
            members = {names[id(p)]: (p, optimizer.state.get(p, {})) for p in group["params"]}
            self._members.append(members)
            key = "momentum_buffer" if group.get("momentum") else "step"
            if key != "step" or self._rule is not _sgd:
                unready |= {
                    name
                    for name, (parameter, state) in members.items()
                    if parameter.requires_grad and state.get(key) is None
                }
        if len(self._hyperparameters) != len(self._groups):
            self._staged = torch.zeros(
                len(self._groups), len(Hyperparameters._fields), dtype=torch.float64
            )
            self._staged_array = self._staged.numpy()
            self._hyperparameters = self._staged.to(self._device)
            self._values = []
        return unready

    def read_groups(self) -> None:
        """Bring the groups' current hyperparameters into the tensor that is traced."""
        values = hyperparameter_values(self._groups)
        # A tensor among the values may have been changed in place.
        if values != self._values or isinstance(values[0][0], Tensor):
            self._staged_array[:] = self._values = values
            if self._hyperparameters is not self._staged:
                self._hyperparameters.copy_(
                    self._staged, non_blocking=self._hyperparameters.is_cuda
                )

    def tensors(self, gradients: Mapping[str, Tensor]) -> list[Tensor]:
        """Return all tensors that `step` changes when given these gradients."""
        return [
            tensor
            for members in self._members
            for name, (parameter, state) in members.items()
            if name in gradients
            for tensor in (parameter, *state.values())
            if isinstance(tensor, Tensor)
        ]

    def step(self, gradients: Mapping[str, Tensor], applied: Tensor) -> None:
        """Update the parameters that have a gradient, and their state, if `applied` is true."""
        for index, (group, members) in enumerate(zip(self._groups, self._members, strict=True)):
            hyper = self._hyperparameters[index].unbind()
            shared = dict(zip(Hyperparameters._fields, hyper, strict=True), applied=applied)
            zero = self._hyperparameters.new_zeros(())
            shared.update({key: zero + group[key] for key in _NUMBERS if key in group})
            flags = [self._rule.__name__, *(key for key in _FLAGS if group.get(key))]
            rows = []
            for name, (parameter, state) in members.items():
                if name in gradients:
                    own = {key: value for key, value in state.items() if isinstance(value, Tensor)}
                    rows.append({"grad": gradients[name], "param": parameter, **own})
            _update(rows, shared, flags)
