"""Optimizer updates in a form that compiles into one graph with the gradients.

`Optimizer.step` does not trace there, but the functions that it calls do. They work on the
optimizer's own state, so an update may be made either way at any time.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.optim.adadelta import adadelta as wrapped_adadelta
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam as wrapped_adam
from torch.optim.nadam import nadam as wrapped_nadam
from torch.optim.rmsprop import rmsprop as wrapped_rmsprop

Group = dict[str, Any]
States = list[dict[str, Tensor]]
# In the order that torch's function and its fused kernel take them.
ADAM_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")

# torch wraps these to refuse a trace with the counts on a GPU, unless `capturable` is set. That
# form divides by the rate, which a schedule may set to 0.
adam, nadam = inspect.unwrap(wrapped_adam), inspect.unwrap(wrapped_nadam)
adadelta, rmsprop = inspect.unwrap(wrapped_adadelta), inspect.unwrap(wrapped_rmsprop)


class Dials(NamedTuple):
    """The settings of a group that may change at every update, as tensors: none recompiles."""

    lr: Any
    weight_decay: Any
    momentum: Any  # Or the first beta.
    beta2: Any


def dial_values(groups: list[Group]) -> list[tuple[float, ...]]:
    """Give each group's present settings, in the order of `Dials`."""
    return [
        (group["lr"], group["weight_decay"], *group.get("betas", (group.get("momentum", 0), 0)))
        for group in groups
    ]


def _column(states: States, key: str) -> list[Tensor]:
    return [state[key] for state in states if state.get(key) is not None]


def _sgd(
    params: list[Tensor], grads: list[Tensor], states: States, group: Group, dials: Dials
) -> None:
    # torch's function branches on the momentum, which a tensor cannot serve.
    for param, grad, state in zip(params, grads, states, strict=True):
        velocity = state.get("momentum_buffer")
        if velocity is not None:
            velocity.mul_(dials.momentum).add_(grad, alpha=1 - group["dampening"])
            grad = grad + dials.momentum * velocity if group["nesterov"] else velocity
        param.sub_(dials.lr * grad)


def _adam(
    params: list[Tensor], grads: list[Tensor], states: States, group: Group, dials: Dials
) -> None:
    first, second, largest, steps = (_column(states, key) for key in ADAM_STATE)
    adam(
        params, grads, first, second, largest, steps, foreach=False, fused=False,
        amsgrad=group["amsgrad"], beta1=dials.momentum, beta2=dials.beta2, lr=dials.lr,
        weight_decay=0, eps=group["eps"], maximize=False,
    )  # fmt: skip


def _nadam(
    params: list[Tensor], grads: list[Tensor], states: States, group: Group, dials: Dials
) -> None:
    keys = ("exp_avg", "exp_avg_sq", "mu_product", "step")
    first, second, products, steps = (_column(states, key) for key in keys)
    # A tensor of float64 keeps torch's maths on the float32 step count in float64.
    decay: Any = torch.full_like(dials.lr, group["momentum_decay"])
    nadam(
        params, grads, first, second, products, steps, foreach=False,
        beta1=dials.momentum, beta2=dials.beta2, lr=dials.lr,
        weight_decay=0, momentum_decay=decay, eps=group["eps"],
    )  # fmt: skip


def _rmsprop(
    params: list[Tensor], grads: list[Tensor], states: States, group: Group, dials: Dials
) -> None:
    keys = ("square_avg", "grad_avg", "momentum_buffer", "step")
    squares, means, velocities, steps = (_column(states, key) for key in keys)
    for velocity in velocities:  # Done here, since torch's function branches on the momentum.
        velocity.mul_(dials.momentum)
    rmsprop(
        params, grads, squares, means, velocities, steps, foreach=False,
        lr=dials.lr, alpha=group["alpha"], eps=group["eps"], weight_decay=0,
        momentum=1 if velocities else 0, centered=group["centered"],
    )  # fmt: skip


def _adagrad(
    params: list[Tensor], grads: list[Tensor], states: States, group: Group, dials: Dials
) -> None:
    decay: Any = torch.full_like(dials.lr, group["lr_decay"])
    adagrad(
        params, grads, _column(states, "sum"), _column(states, "step"), foreach=False, fused=False,
        lr=dials.lr, weight_decay=0, lr_decay=decay, eps=group["eps"], maximize=False,
    )  # fmt: skip


def _adadelta(
    params: list[Tensor], grads: list[Tensor], states: States, group: Group, dials: Dials
) -> None:
    squares, deltas, steps = (_column(states, key) for key in ("square_avg", "acc_delta", "step"))
    adadelta(
        params, grads, squares, deltas, steps, foreach=False,
        lr=dials.lr, rho=group["rho"], eps=group["eps"], weight_decay=0, maximize=False,
    )  # fmt: skip


# By exact type: a subclass may update in a way of its own.
RULES: dict[type, Callable[[list[Tensor], list[Tensor], States, Group, Dials], None]] = {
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
        self._device = device
        self._groups: list[Group] = []
        self._members: list[dict[str, tuple[Tensor, dict[str, Tensor]]]] = []
        self._dials = torch.empty(0)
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
        if len(self._dials) != len(self._groups):
            self._staged = torch.zeros(len(self._groups), len(Dials._fields), dtype=torch.float64)
            self._staged_array = self._staged.numpy()
            self._dials = self._staged.to(self._device)
            self._values = []
        return unready

    def read_groups(self) -> None:
        """Bring the groups' present rates, decays and momenta into the tensor that is traced."""
        values = dial_values(self._groups)
        # A tensor among the values may have been changed in place.
        if values != self._values or isinstance(values[0][0], Tensor):
            self._staged_array[:] = self._values = values
            if self._dials is not self._staged:
                self._dials.copy_(self._staged, non_blocking=self._dials.is_cuda)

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
            names = [name for name in members if name in gradients]
            dials = Dials(*self._dials[index].unbind())
            params = [members[name][0] for name in names]
            grads = [-gradients[name] if group["maximize"] else gradients[name] for name in names]
            # Decay is applied here, since torch's functions branch on it.
            if group.get("decoupled_weight_decay", False):
                for param in params:
                    param.mul_(1 - dials.lr * dials.weight_decay)
            else:
                grads = [g + dials.weight_decay * p for g, p in zip(grads, params, strict=True)]
            self._rule(params, grads, [members[name][1] for name in names], group, dials)
