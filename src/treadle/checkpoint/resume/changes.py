"""Refuse a resume whose settings differ from the run's, or make an allowed change take effect."""

import re
from typing import Any

from treadle.checkpoint.resume.description import differences
from treadle.checkpoint.state import trainer_state
from treadle.checkpoint.state.attributes import Attributes, unbuilt, without
from treadle.checkpoint.weights import match_weights
from treadle.engine.fit import FitState
from treadle.errors import RunError
from treadle.nested import map_leaves

Settings = dict[str, Any]
LENGTHS = {"epochs", "steps"}
SHOWN = 3
_OPTION = re.compile(r", (\w+)=[^,()]*")


def changed(stored: Settings, found: Settings) -> set[str]:
    """Return the names of the settings that differ, of those that the stored run has."""
    return {name for name in found if name in stored and stored[name] != found[name]}


def across_versions(stored: Settings, found: Settings) -> Settings:
    """Return `stored` without the options that only one of two versions of torch describes."""
    layers = _shared(stored["model"]["layers"], found["model"]["layers"], False)
    own = {name: _shared(stored[name], found[name], True) for name in ("optimizer", "loss")}
    return stored | own | {"model": stored["model"] | {"layers": layers}}


def _shared(stored: Any, found: Any, any_keys: bool) -> Any:
    """Return `found` where it agrees with `stored` in all options that both name."""
    if isinstance(stored, dict) and isinstance(found, dict):
        both = {key: _shared(stored[key], found[key], any_keys) for key in stored if key in found}
        return (found if any_keys else stored) | both
    if isinstance(stored, list) and isinstance(found, list) and len(stored) == len(found):
        return [_shared(one, other, any_keys) for one, other in zip(stored, found, strict=True)]
    if isinstance(stored, str) and isinstance(found, str):
        lone = set(_OPTION.findall(stored)) ^ set(_OPTION.findall(found))
        texts = (_OPTION.sub(lambda m: "" if m[1] in lone else m[0], t) for t in (stored, found))
        return found if len(set(texts)) == 1 else stored
    return stored


def is_longer(stored: Settings, found: Settings) -> bool:
    """Return whether the fit now asks for more of the same unit."""
    return any(None not in (stored[n], found[n]) and found[n] > stored[n] for n in LENGTHS)


def refusal(path: str, stored: Settings, found: Settings, names: set[str], why: str) -> RunError:
    """Return the error for changes to `names`. `why` is the reason that the length is fixed."""
    lines = []
    for name in sorted(names):
        each = list(differences(stored[name], found[name], name))
        lines += each[:SHOWN] + [f"{name} differs in more places"] * (len(each) > SHOWN)
    return RunError(
        f"The run in {path} cannot be resumed with other settings: {'; '.join(lines)}. "
        f"{why if names & LENGTHS else ''}Put them back, choose another folder, or accept the "
        f"change with Run(path, resume=True, allow={sorted(names)})."
    )


def adapt(
    state: dict[str, Any], stored: Settings, found: Settings, names: set[str], fit: FitState
) -> None:
    """Remove from a checkpoint's `state` whatever would undo the changes to `names`."""
    parts, saved_fit = fit.parts, state["fit"]
    attributes = state.get("attributes", {"changed": [], "lost": []})
    Attributes(parts).reshape(attributes)
    fresh = trainer_state.collect(parts, fit, ("model", "optimizer", "fit"))
    before, now = stored["model"]["tensors"], found["model"]["tensors"]
    # The script may now make, from the start, the layers and groups that the run had gained.
    grown = before.keys() != now.keys() and state["model"].keys() == fresh["model"].keys()
    reshaped = "model" in names and before != now and not grown
    try:
        weights, _ = match_weights(parts.model, state["model"], strict=not reshaped)
    except RunError as error:
        raise (error if reshaped else unbuilt(attributes, error)) from None
    state["model"] = fresh["model"] | weights
    sizes = [_sizes(each["optimizer"]) for each in (state, fresh)]
    regrouped = sizes[0] == sizes[1] and _sizes(stored["optimizer"]) != _sizes(found["optimizer"])
    if "optimizer" not in names and len(sizes[0]) > len(sizes[1]):
        raise RunError(
            "The run added a parameter group of tensors that are neither the model's nor the "
            "loss's. Add the group before the trainer is made, and not again in the loop. Then "
            "resume with Run(path, resume=True, allow='optimizer'), which keeps its state."
        )
    if reshaped or ("optimizer" in names and _form(stored) != _form(found) and not regrouped):
        del state["optimizer"]
    elif names & {"optimizer", "lr", "schedule"}:
        state["optimizer"] = trainer_state.aligned(parts, state["optimizer"])
        state["optimizer"]["param_groups"] = fresh["optimizer"]["param_groups"]
    if "transforms" in names:
        gone = [each["class"] for each in stored["transforms"] if each not in found["transforms"]]
        saved = state["transforms"]
        state["transforms"] = {key: saved[key] for key in saved if key.split("#")[0] not in gone}

    if "loss" in names and "attributes" in state:
        state["attributes"] = without(state["attributes"], "task")

    for part, is_stale in {
        "task": "loss" in names,
        "attributes": reshaped,
        "modes": reshaped or "frozen" in names,
        "random": "seed" in names,
        "transforms": reshaped,
        "callbacks": reshaped,
        "callback_attributes": reshaped,
    }.items():
        if is_stale:
            state.pop(part, None)
    for part, causes in {
        "tuner": {"optimizer", "lr", "schedule"},
        "tiers": {"model", "optimizer", "compile", "frozen", "loss", "data", "batch_size"},
        "accumulation": {"model", "loss", "data", "batch_size", "accumulate"},
        "source": {"data", "batch_size", "shuffle", "seed"},
        "train_metrics": {"train_metrics", "loss"},
    }.items():
        if part in fresh["fit"] and (names & causes or (reshaped and part == "tuner")):
            saved_fit[part] = fresh["fit"][part]
    if names & {"data", "batch_size"} and saved_fit["epoch_length"] != fit.source.batches:
        # A position in the old epoch means nothing in the new one.
        saved_fit["position"]["ending"] = saved_fit["position"]["in_epoch"]


def _sizes(optimizer: dict[str, Any]) -> list[Any]:
    """Return the class and the sizes of the groups, from a state or a description."""
    groups = optimizer.get("groups") or optimizer["param_groups"]
    return [optimizer.get("class"), *(g.get("tensors") or len(g.get("params", ())) for g in groups)]


def _form(settings: Settings) -> Any:
    """Describe an optimizer without the numbers that can change while its state stays valid."""
    return map_leaves(type, settings["optimizer"], float)
