"""Optimizer updates in a form that compiles into one graph with the gradients.

`Optimizer.step` does not trace there, and the functions that it calls branch on settings that must
be tensors here. These rules work on the optimizer's own state, so an update may be made either way
at any time. They use only operations that `vmap` has rules for.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

Group = dict[str, Any]
State = dict[str, Tensor]
# In the order that torch's fused kernel takes them.
ADAM_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")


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


def _blend(average: Tensor, value: Tensor, keep: Any) -> Tensor:
    """Move a running average toward a value, in place."""
    return average.add_((value - average) * (1 - keep))


def _blend_square(average: Tensor, value: Tensor, keep: Any) -> Tensor:
    return average.mul_(keep).add_((1 - keep) * value * value)


def _count(state: State, hyperparameters: Hyperparameters) -> Tensor:
    """Count an update, and return the count in the hyperparameters' type, which is wider."""
    return state["step"].add_(1).to(hyperparameters.lr.dtype)


# Each rule updates one parameter's state, and returns what to subtract from the parameter.


def _sgd(grad: Tensor, state: State, group: Group, hyperparameters: Hyperparameters) -> Any:
    velocity = state.get("momentum_buffer")
    if velocity is not None:
        # Dynamo drops an in-place operation on a float64 scalar if its result is unused.
        velocity = velocity.mul_(hyperparameters.momentum).add_(grad, alpha=1 - group["dampening"])
        grad = grad + hyperparameters.momentum * velocity if group["nesterov"] else velocity
    return hyperparameters.lr * grad


def _adam(grad: Tensor, state: State, group: Group, hyperparameters: Hyperparameters) -> Any:
    step = _count(state, hyperparameters)
    mean = _blend(state["exp_avg"], grad, hyperparameters.momentum)
    square = _blend_square(state["exp_avg_sq"], grad, hyperparameters.beta2)
    if group["amsgrad"]:
        square = state["max_exp_avg_sq"].copy_(state["max_exp_avg_sq"].maximum(square))
    spread = square.sqrt() / (1 - hyperparameters.beta2**step).sqrt() + group["eps"]
    return hyperparameters.lr / (1 - hyperparameters.momentum**step) * (mean / spread)


def _nadam(grad: Tensor, state: State, group: Group, hyperparameters: Hyperparameters) -> Any:
    step = _count(state, hyperparameters)
    now, then = (
        hyperparameters.momentum * (1 - 0.5 * 0.96 ** (at * group["momentum_decay"]))
        for at in (step, step + 1)
    )
    product = state["mu_product"].mul_(now).to(step.dtype)
    mean = _blend(state["exp_avg"], grad, hyperparameters.momentum)
    square = _blend_square(state["exp_avg_sq"], grad, hyperparameters.beta2)
    spread = (square / (1 - hyperparameters.beta2**step)).sqrt() + group["eps"]
    of_grad, of_mean = (1 - now) / (1 - product), then / (1 - product * then)
    return hyperparameters.lr * ((of_grad * grad + of_mean * mean) / spread)


def _rmsprop(grad: Tensor, state: State, group: Group, hyperparameters: Hyperparameters) -> Any:
    _count(state, hyperparameters)
    square = _blend_square(state["square_avg"], grad, group["alpha"])
    if group["centered"]:
        square = square - _blend(state["grad_avg"], grad, group["alpha"]).square()
    change = grad / (square.sqrt() + group["eps"])
    velocity = state.get("momentum_buffer")
    return hyperparameters.lr * (
        change if velocity is None else velocity.mul_(hyperparameters.momentum).add_(change)
    )


def _adagrad(grad: Tensor, state: State, group: Group, hyperparameters: Hyperparameters) -> Any:
    lr = hyperparameters.lr / (1 + (_count(state, hyperparameters) - 1) * group["lr_decay"])
    return lr * (grad / (state["sum"].add_(grad * grad).sqrt() + group["eps"]))


def _adadelta(grad: Tensor, state: State, group: Group, hyperparameters: Hyperparameters) -> Any:
    _count(state, hyperparameters)
    spread = (_blend_square(state["square_avg"], grad, group["rho"]) + group["eps"]).sqrt()
    change = (state["acc_delta"] + group["eps"]).sqrt() / spread * grad
    _blend_square(state["acc_delta"], change, group["rho"])
    return hyperparameters.lr * change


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
        """Take up the optimizer's present groups and state; `names` goes by parameter `id`.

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
        """Bring the groups' present rates, decays and momenta into the tensor that is traced."""
        values = hyperparameter_values(self._groups)
        # A tensor among the values may have been changed in place.
        if values != self._values or isinstance(values[0][0], Tensor):
            self._staged_array[:] = self._values = values
            if self._hyperparameters is not self._staged:
                self._hyperparameters.copy_(
                    self._staged, non_blocking=self._hyperparameters.is_cuda
                )

    def tensors(self, gradients: Mapping[str, Tensor]) -> list[Tensor]:
        """List all that `step` changes when given these gradients."""
        return [
            tensor
            for members in self._members
            for name, (parameter, state) in members.items()
            if name in gradients
            for tensor in (parameter, *state.values())
            if isinstance(tensor, Tensor)
        ]

    def step(self, gradients: Mapping[str, Tensor]) -> None:
        """Update the parameters that have a gradient, and their state."""
        for index, (group, members) in enumerate(zip(self._groups, self._members, strict=True)):
            hyperparameters = Hyperparameters(*self._hyperparameters[index].unbind())
            for name in [name for name in members if name in gradients]:
                param, grad = _real(members[name][0]), _real(gradients[name])
                state = {key: _real(value) for key, value in members[name][1].items()}
                grad = -grad if group["maximize"] else grad
                if group.get("decoupled_weight_decay", False):
                    param.mul_(1 - hyperparameters.lr * hyperparameters.weight_decay)
                else:
                    grad = grad + hyperparameters.weight_decay * param
                param.sub_(self._rule(grad, state, group, hyperparameters))
