"""The parts of a state that differ by rank: gathered to be saved, and handed back on loading."""

from collections.abc import Mapping
from typing import Any

from treadle.checkpoint.state.attributes import common
from treadle.checkpoint.state.copying import StateDict
from treadle.checkpoint.state.packing import digest
from treadle.engine.parts import Parts
from treadle.randomness import RandomStream, derive_seed

# Everything else is saved as rank 0 has it.
PER_RANK = (
    ("random",), ("attributes",), ("unlisted", "generators"), ("fit", "source"), ("fit", "tiers"),
)  # fmt: skip


def gather(parts: Parts, weights: StateDict, state: StateDict) -> tuple[StateDict, StateDict]:
    """Return what this rank saves, with every rank's own parts. All ranks call it together."""
    if parts.group.world_size > 1:
        own = {
            "/".join(path): _holder(state, path)[path[-1]] for path in PER_RANK if path[0] in state
        }
        # Those of callbacks are often a copy of the weights, and the same on all ranks.
        mark = digest((state.get("callback_attributes"),))
        if mark != parts.group.broadcast(lambda: mark):
            own["callback_attributes"] = state["callback_attributes"]
        state = state | {"ranks": parts.group.all_gather(own)}
    return parts.strategy.state_to_save((weights, state))


def select_own(parts: Parts, state: StateDict) -> None:
    """Turn a state that was read into this rank's, whatever world size wrote it."""
    group, ranks = parts.group, state.pop("ranks", [{}])
    if len(ranks) == group.world_size:
        for place, value in ranks[group.rank].items():
            if (path := tuple(place.split("/")))[0] in state:
                _holder(state, path)[path[-1]] = value
        return
    if "attributes" in state:
        state["attributes"] = common(
            [each.get("attributes", state["attributes"]) for each in ranks]
        )
    if group.rank and "random" in state:
        seed = derive_seed(parts.seed, "training", state["status"]["step"])
        state["random"] = RandomStream(
            parts.strategy.data_group.rank_seed(seed), parts.device
        ).state_dict()
    if "fit" in state:
        state["fit"]["resharded"] = True
        if state["fit"]["source"]:
            state["fit"]["source"] |= {"digest": None, "borrowed": group.rank > 0}


def _holder(state: Mapping[str, Any], path: tuple[str, ...]) -> Any:
    return state[path[0]] if path[1:] else state
