"""Build a torch optimizer from a name, a class, a factory, a `td.Optimizer` or a list.

**Groups.** Frozen parameters are included, so they train as soon as they are unfrozen. If a built
optimizer's groups differ in learning rate, the base is its default `lr` if a group uses that, else
the largest, and an `lr_scale` key is honoured. `Rprop` reads its learning rate only once, so later
changes and schedules do not affect it.

**A list** hands out parameters in this order. A built optimizer takes what it holds, and a
`td.Optimizer` what its `parameters` match. Of the rest, `"muon"` takes the hidden matrices and
`"sparseadam"` the sparse embeddings. Any other takes all that remain and the loss's; what a factory
leaves out goes to the next. A parameter in two, or an optimizer with none, is an error.

- The base learning rate is the first optimizer's, and the others keep their ratios to it. One
  without an `lr` starts at the trainer's, else at torch's default.
- Clipping and the finite check cover all gradients together. The optimizers run eagerly, even if
  the model is compiled.
- `trainer.optimizer` holds the groups and state of all, and `members[i]` is one of them. Load a
  built optimizer's state before you make the trainer.
- LBFGS, an optimizer with its own `state_dict`, and layers added later are refused; after adding
  layers, call `configure(optimizer=...)`. torch's `OneCycleLR` needs `cycle_momentum=False`, while
  `td.OneCycle` cycles each optimizer's momentum.

**Muon** leaves to an added AdamW the parameters that are not 2-D, normalization layers, embeddings
and weights tied to them, an output layer declared by `get_output_embeddings()`, and the loss's
parameters. That AdamW shares Muon's `lr`, `weight_decay`, `lr_scale`, `layer_decay` and
`decay_norms_and_biases`; torch's `adjust_lr_fn="match_rms_adamw"` makes one learning rate suit
both. If all trainable parameters are 2-D when the trainer is made, `"muon"` takes the embeddings
too, with a warning, but `["muon", "adamw"]` never does.

**LBFGS**, like any optimizer that needs a closure, may evaluate an update's batches several times.
Accumulation and clipping happen inside the closure, and the history has the first loss. It is never
compiled itself, and is refused with fp16 or several groups.

**An optimizer with `train()` and `eval()`**, as the schedule-free ones have, is in eval mode for
validation, prediction and saving, and after a fit. `EarlyStopping` restores its state with the best
weights.

**Sparse embeddings** need `"sgd"`, `"adagrad"`, `"lbfgs"` or `"sparseadam"`, and no weight decay.
For dense gradients beside the last, use `["sparseadam", "adamw"]`. torch's other optimizers are
refused.

**Settings that can overflow** are an `eps` too small for the weights' dtype, a beta of 1, and a
learning rate over 4e9 (16 for float16 weights). A fit that starts with one, or with LBFGS, runs the
optimizer eagerly, copies the weights and optimizer state before each update, and rolls back a
non-finite result. A learning rate that the dtype cannot hold is refused. If float16 weights are
trainable when the trainer is made, `eps` is at least 1e-4, unless you set it or build the
optimizer.

**Fused kernels** are turned on for a name, a class or a `td.Optimizer`, unless you set `fused` or
`foreach`. They stay off where torch's would fail or be wrong: for sparse embeddings, complex
parameters and slices with gaps; SGD with momentum (which fails after unfreezing) or in half
precision; and Adagrad on anything but a CPU.
"""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import SettingError, TreadleWarning
from treadle.optim import checks
from treadle.optim.assignment import check_members, embeddings, suited_to
from treadle.optim.combined import MultiOptimizer
from treadle.optim.groups import (
    Layers,
    held_by,
    layer_scales,
    members_of,
    norms_and_biases,
    select,
    select_any,
    sparse_weights,
)
from treadle.optim.learning_rates import Group, adopt_lrs, base_lr, set_base_lr

_BY_NAME: dict[str, type[torch.optim.Optimizer]] = {
    name.lower(): kind
    for name, kind in sorted(vars(torch.optim).items())
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
}
# In float16, torch's usual 1e-8 is zero, and so are the squares of small gradients.
HALF_EPS = 1e-4
_TAKE_SPARSE = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam, torch.optim.LBFGS)


class Optimizer:
    """The configuration of an optimizer and its parameter groups, for `Trainer(optimizer=...)`.

    It holds no parameters or state, so one object can be used for any number of models.

    Args:
        kind: The name of any optimizer in `torch.optim`, or an optimizer class.
        parameters: The parameters to train: a module's name, a glob, or a list of those. By
            default all; in a list of optimizers, those that the others leave.
        groups: Options, including `lr_scale`, for the parameters that each glob pattern matches.
            Where patterns overlap, the later one's options win.
        layer_decay: Layer-wise learning rate decay: each layer's learning rate is this multiple
            of the next layer's.
        layers: For `layer_decay`: a pattern or a list of patterns for each layer, from input to
            output. By default, the layers in the order that the model defines them.
        decay_norms_and_biases: `False` exempts them from weight decay.
        **options: The optimizer's own arguments, such as `momentum` or `weight_decay`.

    A pattern matches whole segments from the start of a name, so `"encoder"` does not match
    `encoder2`. One that matches nothing is an error. A tied parameter matches under each of its
    names, and is updated once. A group cannot set `lr`. `decay_norms_and_biases=False` exempts
    every vector and scalar parameter, whatever `groups` says.

    `layer_decay` leaves the last layer at the base learning rate, and multiplies any `lr_scale`.
    Each block of a `ModuleList` or `Sequential` is a layer. A norm joins the layer before it,
    neighbouring embeddings are one layer, and a parameter in no child module, such as a class
    token, joins its module's first layer. Parameters that `layers` leaves out keep the base
    learning rate.

    >>> import treadle as td
    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> sgd = td.Optimizer("sgd", groups={"0": {"lr_scale": 0.5}}, momentum=0.9)
    >>> trainer = td.Trainer(model, nn.MSELoss(), optimizer=sgd, lr=0.1)
    >>> [group["lr"] for group in trainer.optimizer.param_groups]
    [0.05, 0.1]
    """

    parameters: str | Sequence[str] | None = None  # An older pickle lacks it.

    def __init__(
        self,
        kind: str | type[torch.optim.Optimizer] = "adamw",
        *,
        parameters: str | Sequence[str] | None = None,
        groups: Mapping[str, Mapping[str, Any]] | None = None,
        layer_decay: float | None = None,
        layers: Layers | None = None,
        decay_norms_and_biases: bool = True,
        **options: Any,
    ) -> None:
        self.kind = _find_class(kind)
        self.parameters = parameters
        self.groups = _checked_groups({} if groups is None else groups)
        if layer_decay is not None:
            layer_decay = checks.positive("layer_decay", layer_decay, high=1.0)
        if layers is not None and (layer_decay is None or isinstance(layers, str)):
            raise SettingError(
                "layers is a list of patterns, and goes with layer_decay, "
                f"but got layers={layers!r} and layer_decay={layer_decay}."
            )
        self.layer_decay = layer_decay
        self.layers = layers
        self.decay_norms_and_biases = decay_norms_and_biases
        self.options = options

        accepted = inspect.signature(self.kind).parameters
        if not any(option.kind is option.VAR_KEYWORD for option in accepted.values()):
            self._check_options(options, list(accepted)[1:])

    def __repr__(self) -> str:
        names = "parameters", "groups", "layer_decay", "layers"
        shown = {name: value for name in names if (value := getattr(self, name))}
        if not self.decay_norms_and_biases:
            shown["decay_norms_and_biases"] = False
        shown.update(sorted(self.options.items()))
        arguments = "".join(f", {name}={value!r}" for name, value in shown.items())
        return f"Optimizer({self.kind.__name__!r}{arguments})"

    def _build(
        self, model: nn.Module, lr: float | None, parameters: Sequence[nn.Parameter]
    ) -> torch.optim.Optimizer:
        groups = self._make_groups(model, parameters)
        options = self.options if lr is None else {**self.options, "lr": lr}
        eps = getattr(inspect.signature(self.kind).parameters.get("eps"), "default", None)
        trained = {p.dtype for p in model.parameters() if p.requires_grad}
        if isinstance(eps, float) and torch.float16 in trained:
            options = {"eps": max(eps, HALF_EPS), **options}
        if _can_fuse(self.kind, model, [{**options, **group} for group in groups]):
            options = {**options, "fused": True}
        make: Callable[..., torch.optim.Optimizer] = self.kind
        try:
            optimizer = make(groups, **options)
        except (TypeError, ValueError, RuntimeError) as error:
            raise SettingError(f"{self!r} cannot be built for this model: {error}") from error
        for chosen in self.groups.values():  # torch ignores a misspelt option in a group.
            self._check_options(chosen, [*optimizer.defaults, "lr_scale", "name"])
        return optimizer

    def _make_groups(self, model: nn.Module, parameters: Sequence[nn.Parameter]) -> list[Group]:
        both = nn.ModuleList([model, nn.ParameterList(parameters)])
        chosen: dict[Tensor, Group] = {p: {"lr_scale": 1.0} for p in both.parameters()}
        for pattern, options in self.groups.items():
            for parameter in select(model, pattern):
                chosen[parameter].update(options)
        if self.layer_decay is not None:
            for tensor, scale in layer_scales(model, self.layer_decay, self.layers).items():
                chosen[tensor]["lr_scale"] *= scale
        if not self.decay_norms_and_biases:
            for parameter in norms_and_biases(both):
                chosen[parameter]["weight_decay"] = 0.0

        groups: dict[str, Group] = {}
        for tensor in parameters:
            key = repr(sorted(chosen[tensor].items()))
            groups.setdefault(key, {"params": [], **chosen[tensor]})["params"].append(tensor)
        return list(groups.values())

    def _adamw(self) -> "Optimizer":
        """Return an AdamW with those of these settings that mean the same to it."""

        def shared(options: Mapping[str, Any]) -> dict[str, Any]:
            return {k: options[k] for k in ("lr", "lr_scale", "weight_decay") if k in options}

        return Optimizer(
            groups={pattern: shared(options) for pattern, options in self.groups.items()},
            layer_decay=self.layer_decay,
            layers=self.layers,
            decay_norms_and_biases=self.decay_norms_and_biases,
            **shared(self.options),
        )

    def _check_options(self, options: Mapping[str, Any], known: list[str]) -> None:
        for name in options:
            if name not in known:
                raise SettingError(
                    f"{self.kind.__name__} has no option {name!r}. {checks.choices(name, known)}"
                )


OneOptimizer = str | Optimizer | torch.optim.Optimizer | Callable[..., torch.optim.Optimizer]
OptimizerSpec = OneOptimizer | Sequence[OneOptimizer]


def build_optimizer(
    spec: OptimizerSpec,
    model: nn.Module,
    lr: float | None = None,
    others: Sequence[nn.Parameter] = (),
) -> torch.optim.Optimizer:
    """Return the optimizer that `spec` describes, with an `lr_scale` in every group.

    Frozen parameters are included, so that they train once they are unfrozen.

    Args:
        spec: A name, a class, a factory `params -> optimizer`, an instance, a `td.Optimizer`, or
            a list of those.
        model: The model to train, already on its device.
        lr: The base learning rate. `None` keeps the optimizer's own.
        others: Parameters to train besides the model's, unless `spec` is an instance.

    >>> build_optimizer("AdamW", nn.Linear(2, 1), 0.01).param_groups[0]["lr"]
    0.01
    """
    lr = None if lr is None else checks.number("lr", lr)
    given = spec if isinstance(spec, list | tuple) else [spec]
    specs = [Optimizer(each) if isinstance(each, str | type) else each for each in given]
    if not specs:
        raise SettingError("optimizer is an empty list. Pass at least one, such as 'adamw'.")
    if len(specs) > 1:
        return _build_several(specs, model, lr, others)
    only, parameters = specs[0], _parameters(model)
    if not (isinstance(only, Optimizer) and issubclass(only.kind, torch.optim.Muon)):
        if isinstance(only, Optimizer) and only.parameters is not None:
            chosen = select_any(model, only.parameters)
            parameters = [p for p in parameters if p in chosen]
        return _check_holds(_build_one(only, model, lr, parameters, others), model.parameters())
    trained = [p for p in model.parameters() if p.requires_grad]
    if only.parameters is not None or any(p.ndim != 2 for p in trained):
        return _build_several([only, only._adamw()], model, lr, others, spare=1)
    # A model of matrices alone needs no second optimizer, and its stored runs have none.
    if not embeddings(model).isdisjoint(trained):
        warnings.warn(
            "All trainable parameters are matrices, so Muon takes them all, embeddings included. "
            "To leave those to AdamW, as is usual, pass optimizer=['muon', 'adamw'].",
            TreadleWarning,
            stacklevel=5,
        )
    return _build_one(only, model, lr, [p for p in (*parameters, *others) if p.ndim == 2])


def _build_several(
    specs: list[Any],
    model: nn.Module,
    lr: float | None,
    others: Sequence[nn.Parameter],
    spare: int | None = None,
) -> torch.optim.Optimizer:
    """Let each take from what is left, the most specific first. The `spare` may get nothing."""
    wanted = {at: _wanted(spec, model) for at, spec in enumerate(specs)}
    named = {at for at, spec in enumerate(specs) if getattr(spec, "parameters", None) is not None}
    fixed = named | {at for at, spec in enumerate(specs) if isinstance(spec, torch.optim.Optimizer)}
    unset = [isinstance(spec, Optimizer) and "lr" not in spec.options for spec in specs]
    left, built = [*_parameters(model), *others], {}
    for at in sorted(wanted, key=lambda at: (at not in fixed, wanted[at] is None)):
        pool, chosen = _parameters(model) if at in fixed else left, wanted[at]
        if own := [p for p in pool if chosen is None or p in chosen]:
            built[at] = _build_one(specs[at], model, lr if unset[at] else None, own)
            taken = set(held_by(built[at]))
            left = [p for p in left if p not in taken]
        elif at != spare:
            raise SettingError(
                f"No parameter is left for {specs[at]!r:.80}. Muon takes only hidden matrices, "
                "and SparseAdam only sparse embeddings. To divide the others, name them: "
                "[td.Optimizer('sgd', parameters='encoder'), 'adamw']."
            )
    members = [_check_holds(built[at], [*model.parameters(), *others]) for at in sorted(built)]
    if closures := [type(each).__name__ for each in members if needs_closure(each)]:
        raise SettingError(
            f"{closures[0]} needs a closure, and so cannot share a backward pass with other "
            "optimizers. Use it alone, in a fit of its own."
        )
    check_members(members, model)
    if lr is not None and not unset[0] and (first := base_lr(members[0])):
        for at in (at for at in built if not unset[at]):  # They keep their ratios to the first.
            set_base_lr(built[at], lr * (base_lr(built[at]) / first))
    return MultiOptimizer(members, lr)


def _wanted(spec: object, model: nn.Module) -> set[Tensor] | None:
    """Return the parameters that one optimizer of a list asks for, or None if it takes any."""
    if not isinstance(spec, Optimizer):
        return None
    suited = suited_to(spec.kind, model)
    if spec.parameters is None:
        return suited
    named = select_any(model, spec.parameters)
    return named if suited is None else named & suited


def _build_one(
    spec: object,
    model: nn.Module,
    lr: float | None,
    parameters: list[nn.Parameter],
    others: Sequence[nn.Parameter] = (),
) -> torch.optim.Optimizer:
    optimizer = spec
    if isinstance(spec, Optimizer):
        optimizer = spec._build(model, lr, [*parameters, *others])
    elif callable(spec) and not isinstance(spec, nn.Module):
        optimizer = spec(list(parameters))
        # A factory may add them itself, and must not then be given them too.
        held = set(held_by(optimizer)) if isinstance(optimizer, torch.optim.Optimizer) else ()
        if others and not any(parameter in held for parameter in others):
            optimizer = spec([*parameters, *others])
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise SettingError(
            "optimizer must be a name, a class, a td.Optimizer, a torch optimizer, a function "
            f"that returns one, or a list of those, but it produced a {type(optimizer).__name__}. "
            "A wrapper must derive from torch.optim.Optimizer, as schedulefree's optimizers do."
        )
    _check_sparse(optimizer, model)
    adopt_lrs(optimizer, lr)
    return optimizer


def _check_holds(optimizer: torch.optim.Optimizer, own: Iterable[Tensor]) -> torch.optim.Optimizer:
    if set(held_by(optimizer)).isdisjoint(own):
        raise SettingError(
            f"The {type(optimizer).__name__} optimizer holds none of this model's parameters. "
            "Build it from model.parameters(), after any copying of the model."
        )
    return optimizer


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether the optimizer's `step` requires a closure that computes the loss.

    >>> needs_closure(build_optimizer("lbfgs", nn.Linear(2, 1)))
    True
    """
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def with_modes(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Return those of an optimizer's members that have `train()` and `eval()`."""
    members = members_of(optimizer)
    return [each for each in members if hasattr(each, "train") and hasattr(each, "eval")]


def clear_state(optimizer: torch.optim.Optimizer) -> None:
    """Drop the optimizer's state, such as its momentum buffers."""
    optimizer.state.clear()
    for member in members_of(optimizer):
        if isinstance(member, torch.optim.Adagrad):  # It creates its state in `__init__`.
            member.state.update(torch.optim.Adagrad(member.param_groups, **member.defaults).state)


def _find_class(kind: object) -> type[torch.optim.Optimizer]:
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer):
        return kind
    if isinstance(kind, str) and kind.lower() in _BY_NAME:
        return _BY_NAME[kind.lower()]
    raise SettingError(
        f"{kind!r} is not an optimizer's name or class. {checks.choices(kind, _BY_NAME)}"
    )


def _checked_groups(groups: object) -> dict[str, Group]:
    if not isinstance(groups, Mapping) or not all(isinstance(o, Mapping) for o in groups.values()):
        raise SettingError(
            "groups maps patterns to options, as in {'encoder': {'lr_scale': 0.1}}, "
            f"but it is {groups!r}."
        )
    checked = {pattern: dict(options) for pattern, options in groups.items()}
    for pattern, options in checked.items():
        if "lr" in options:
            raise SettingError(
                f"The group {pattern!r} sets lr={options['lr']!r}. Set lr_scale instead: a "
                "multiple of the base learning rate, which holds under every schedule."
            )
        for name in options.keys() & {"lr_scale", "weight_decay"}:
            options[name] = checks.number(f"{name} of the group {pattern!r}", options[name])
    return checked


def _parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the trainable parameters, and the frozen ones that could be unfrozen."""
    parameters = [
        p for p in model.parameters() if p.requires_grad or p.is_floating_point() or p.is_complex()
    ]
    if not parameters:
        raise SettingError(
            f"The model ({type(model).__name__}) has no parameters to train. Layers in a plain "
            "list or dict are not seen: keep them in nn.ModuleList or nn.ModuleDict."
        )
    return parameters


def _can_fuse(kind: type, model: nn.Module, groups: list[Group]) -> bool:
    """Return whether `fused=True` is available, and computes the right update."""
    if "fused" not in inspect.signature(kind).parameters or sparse_weights(model):
        return False
    if any(g.get(key) is not None for g in groups for key in ("fused", "foreach")):
        return False
    if any(group.get("differentiable") for group in groups):
        return False
    devices = {"cpu"} if issubclass(kind, torch.optim.Adagrad) else {"cpu", "cuda", "mps", "xpu"}
    dtypes = {torch.float32, torch.float64}
    if not issubclass(kind, torch.optim.SGD):  # Its half-precision CPU kernel is wrong.
        dtypes |= {torch.bfloat16, torch.float16}
    elif any(group.get("momentum") for group in groups):
        return False  # It fails when a parameter gets its first gradient later than the others.
    return all(
        p.device.type in devices and p.dtype in dtypes and _is_dense(p)
        for group in groups
        for p in group["params"]
    )


def _is_dense(parameter: Tensor) -> bool:
    """Fused kernels iterate over raw memory, and so are wrong for a slice with gaps."""
    if nn.parameter.is_lazy(parameter):
        return True
    if parameter.layout != torch.strided:
        return False
    order = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)
    return parameter.detach().permute(order).is_contiguous()


def _check_sparse(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    sparse, kind = sparse_weights(model), type(optimizer)
    if kind not in _BY_NAME.values():
        return
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad or (group := groups.get(parameter)) is None:
            continue
        if parameter not in sparse:
            if kind is torch.optim.SparseAdam:
                raise SettingError(
                    f"SparseAdam takes only sparse gradients, but {name} has dense ones. 'sgd' and "
                    "'adagrad' take both."
                )
        elif kind not in _TAKE_SPARSE:
            raise SettingError(
                f"{name} has sparse gradients, which {kind.__name__} cannot take. Use 'sgd', "
                "'adagrad', 'lbfgs' or (if all gradients are sparse) 'sparseadam', or create the "
                "embedding with sparse=False."
            )
        elif group.get("weight_decay") or group.get("fused"):
            raise SettingError(
                f"{name} has sparse gradients, which rule out weight_decay and fused=True. Turn "
                "them off for its group."
            )
