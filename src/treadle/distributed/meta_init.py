"""Give values to a model that was built on the meta device, without ever holding all of it.

Its tensors are taken a few at a time. Those few are real, on the CPU, while the initialisers of the
modules around them run; all others stay on the meta device, where writing to them does nothing. So
the values depend on the seed and the model alone, not on the strategy, world size or device.

This works under every strategy, and tensors that are already real keep their values. The draws are
not those that the constructor would have made. Four kinds of initializer run in order, each on
children before parents: `reset_parameters` (or `_reset_parameters`); a Hugging Face model's own,
which also fills rotary buffers; peft's, for LoRA with `init_lora_weights=True` or `"gaussian"`; and
`init`. Only 64 MB, or one larger tensor, is real at a time. A tied weight gets what its last module
sets. Every rank does this for the whole model, also before a resume.

A tensor that nothing sets in full is refused, such as a bare `nn.Parameter` or a causal mask in a
module without `reset_parameters`. Without `init`, so are other peft adapters, such as IA3 and
PiSSA, and a torch layer that the constructor changed in place: after
`self.apply(self._init_weights)`, pass `init=model._init_weights`.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.errors import SettingError
from treadle.internals import buffer_slots, parameter_slots
from treadle.internals.sharding import hugging_face_initialiser, reset_method, write_count
from treadle.randomness import derive_seed, seeded

# How much is real at one time. Changing it changes the values that a seed gives.
CHUNK_BYTES = 2**26
# On a module: for each tensor that `load_weights` has a value for, its `Read` and its key there.
DEFERRED = "_treadle_deferred"
# Marks the bytes of an integer tensor that nothing has written. NaN marks a floating one.
UNWRITTEN = 0x5A
REMEDY = (
    "Pass parallel=td.FSDP(init=function) or td.DDP(init=function), where function(module) sets "
    "it, as for model.apply; load it with td.load_weights first; or build it off the meta device."
)

Init = Callable[[nn.Module], object]
Read = Callable[[Tensor], Mapping[str, Any]]  # Takes `like`, as `Checkpoint.weights` does.
Place = Callable[[Tensor, Tensor], Tensor]  # Of a value and the meta tensor that it is for.


class Slot(NamedTuple):
    """Where a module holds a tensor: as a parameter, a buffer or a plain attribute."""

    key: str
    module: nn.Module
    name: str
    store: dict[str, Any]


class Value(NamedTuple):
    """A tensor's value, and every slot that it is tied in."""

    slots: list[Slot]
    tensor: Tensor


def defer(model: nn.Module, keys: Mapping[str, str], read: Read) -> None:
    """Have each of the model's `keys` take its value from what `read` returns, once it is real."""
    for slot in _slots(model):
        if slot.key in keys:
            vars(slot.module).setdefault(DEFERRED, {})[slot.name] = read, keys[slot.key]


def values_for(
    model: nn.Module, seed: int, init: Init | None, place: Place, like: Tensor
) -> list[Value]:
    """Load or initialise each meta tensor, and return what `place` keeps of it.

    The model is left as it is, so that it can be sharded before `assign`.
    """
    slots: dict[Tensor, list[Slot]] = {}
    for slot in _slots(model):
        slots.setdefault(slot.store[slot.name], []).append(slot)
    contents = cache(lambda read: read(like))
    values, fresh = [], []
    for tensor, tied in slots.items():
        if source := next(filter(None, map(_deferred, tied)), None):
            value = contents(source[0])[source[1]]
            if value.shape != tensor.shape or not tensor.is_meta:
                raise SettingError(
                    f"{tied[0].key} was replaced or resized after td.load_weights, which for a "
                    "model on the meta device takes effect in td.Trainer. Load it after the change."
                )
            values.append(Value(tied, place(value, tensor)))
        elif tensor.is_meta:
            fresh.append(tensor)
    if not fresh:
        return values

    def fill(tensors: Mapping[Tensor, Tensor]) -> None:
        for tensor, substitute in tensors.items():
            for slot in slots[tensor]:
                slot.store[slot.name] = substitute

    hollow = {tensor: _like(tensor, torch.empty_like(tensor, device="meta")) for tensor in slots}
    try:
        for number, chunk in enumerate(_chunks(fresh)):
            real = {tensor: _like(tensor, _unwritten(tensor)) for tensor in chunk}
            fill(hollow | real)
            with seeded(derive_seed(seed, "init", number)), torch.no_grad():
                custom = _initialise(model, [s for tensor in chunk for s in slots[tensor]], init)
            for tensor in chunk:
                slot = slots[tensor][0]
                value = slot.store[slot.name]  # An initialiser may have put a new one there.
                _check(slot.key, tensor, value, custom.isdisjoint(s.module for s in slots[tensor]))
                values.append(Value(slots[tensor], place(value.detach(), tensor)))
            del real, value
    finally:
        fill({tensor: tensor for tensor in slots})
    return values


def assign(values: list[Value]) -> None:
    """Put each value in the place of its meta tensor. Tied tensors stay tied."""
    for slots, value in values:
        tensor = _like(slots[0].store[slots[0].name], value)
        for slot in slots:
            setattr(slot.module, slot.name, tensor)
            vars(slot.module).pop(DEFERRED, None)


def _slots(model: nn.Module) -> Iterator[Slot]:
    for path, module in model.named_modules(remove_duplicate=False):
        for store in (parameter_slots(module), buffer_slots(module), vars(module)):
            for name, tensor in store.items():
                if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                    yield Slot(f"{path}.{name}".removeprefix("."), module, name, store)


def _deferred(slot: Slot) -> tuple[Read, str] | None:
    return vars(slot.module).get(DEFERRED, {}).get(slot.name)


def _like(old: Tensor, value: Tensor) -> Tensor:
    """Return `value` as a parameter with the flags and attributes of `old`, if that is one."""
    if not isinstance(old, nn.Parameter):
        return value
    parameter = nn.Parameter(value, old.requires_grad)
    vars(parameter).update({k: v for k, v in vars(old).items() if k != "_is_hf_initialized"})
    return parameter


def _chunks(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    chunk, size = list[Tensor](), 0
    for tensor in tensors:
        if chunk and size + tensor.nbytes > CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
        chunk.append(tensor)
        size += tensor.nbytes
    yield chunk


def _unwritten(meta: Tensor) -> Tensor:
    tensor = torch.empty(meta.numel(), dtype=meta.dtype, device="cpu")
    if meta.is_floating_point() or meta.is_complex():
        tensor.data.fill_(torch.nan)  # Through `data`, which counts no write.
    else:
        tensor.data.view(torch.uint8).fill_(UNWRITTEN)
    return tensor.view(meta.shape)


def _initialise(model: nn.Module, slots: list[Slot], init: Init | None) -> set[nn.Module]:
    """Run the initialisers around `slots`, in the order in which building the model would.

    Returns:
        The modules that were within reach of an initialiser that is not torch's.
    """
    paths = {slot.key.rpartition(".")[0] for slot in slots}
    rounds: tuple[list[tuple[str, nn.Module, Any]], ...] = [], [], [], []
    custom = set()

    def visit(path: str, module: nn.Module, library: Init | None, within_custom: bool) -> None:
        if not any(f"{each}.".startswith(path) for each in paths) and path:
            return
        library, reset = hugging_face_initialiser(module) or library, reset_method(module)
        adapter = _adapter_initialiser(model, path, module, slots, init)
        within_custom |= bool(library or adapter or init)
        within_custom |= reset is not None and not reset.__module__.startswith("torch.")
        if within_custom:
            custom.add(module)
        for name, child in module.named_children():
            visit(f"{path}{name}.", child, library, within_custom)
        for calls, function in zip(rounds, (reset, library, adapter, init), strict=True):
            calls += [(path, module, function)] if function else []

    visit("", model, None, False)
    for path, module, function in (call for calls in rounds for call in calls):
        try:
            function(module)
        except Exception as error:
            raise SettingError(
                f"Initialising {path[:-1] or 'the model'} ({type(module).__name__}), which is on "
                f"the meta device, failed with {error!r}. An initialiser must set each tensor "
                "without reading another. Otherwise build the model off the meta device."
            ) from error
    return custom


def _adapter_initialiser(
    model: nn.Module, path: str, layer: nn.Module, slots: list[Slot], init: Init | None
) -> Init | None:
    """Return what starts a peft layer's adapters as peft does, so that they change no output."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    if tuners is None or not isinstance(layer, tuners.BaseTunerLayer):
        return None
    own = (slot.key.removeprefix(path).split(".") for slot in slots if slot.key.startswith(path))
    configs = {
        name: config
        for module in model.modules()
        for name, config in vars(module).get("peft_config", {}).items()
    }
    schemes = {}
    for kind, name, *_ in (key for key in own if key[0] != "base_layer" and key[1:]):
        scheme = getattr(configs.get(name), "init_lora_weights", None)
        if kind.startswith("lora_") and kind[-2:] in ("_A", "_B") and scheme in (True, "gaussian"):
            schemes[name] = scheme
        elif init is None:
            raise SettingError(
                f"The adapter {path}{kind} is on the meta device, where treadle can initialise "
                f"only LoRA with init_lora_weights=True or 'gaussian'. {REMEDY}"
            )
    return partial(_reset_lora, schemes)


def _reset_lora(schemes: dict[str, Any], layer: Any) -> None:
    for name, scheme in schemes.items():
        layer.reset_lora_parameters(name, scheme)


def _check(key: str, meta: Tensor, value: Any, only_torch: bool) -> None:
    """Raise unless `value` has been set in full, and as the model's constructor would have."""
    if getattr(value, "shape", None) != meta.shape or value.is_meta:
        unset = True
    elif value.is_floating_point() or value.is_complex():
        unset = bool(value.isnan().any())
    else:  # A single byte may have that value by right.
        raw = value.detach().flatten().view(torch.uint8).view(-1, value.element_size())
        marked = (raw == UNWRITTEN).all(1)
        unset = bool(marked.any() if value.element_size() > 1 else marked.all() and len(raw))
    if unset:
        raise SettingError(
            f"{key} is on the meta device, and no reset_parameters or other initialiser sets all "
            f"of its values. {REMEDY}"
        )
    if only_torch and write_count(meta) > write_count(value):
        raise SettingError(
            f"The model's code changed {key} after its layer had initialised it, and on the meta "
            f"device that is lost. {REMEDY}"
        )
