"""The device mesh of FSDP and HSDP, on process groups that have the trainer's timeout."""

from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from treadle.errors import SettingError

# For each default process group, its device meshes. Trainers share them, and so their connections.
MESHES: "WeakKeyDictionary[Any, dict[tuple[Any, ...], Any]]" = WeakKeyDictionary()


def device_mesh(device: torch.device, shard_size: int, timeout: float) -> Any:
    """Return a mesh of shards or, for HSDP, of replicas by shards. All ranks call it together."""
    from torch.distributed.device_mesh import DeviceMesh

    if (size := dist.get_world_size()) % shard_size:
        raise SettingError(
            f"td.FSDP(shard_size={shard_size}) must divide the world size, which is {size}. Pass "
            "the number of ranks on one host, or leave it out."
        )
    meshes, key = MESHES.setdefault(dist.group.WORLD, {}), (device.type, shard_size, timeout)
    if key not in meshes:
        ranks, limit = torch.arange(size, device="cpu"), timedelta(seconds=timeout)
        grid = ranks.view(-1, shard_size)
        shards = dist.new_subgroups_by_enumeration(grid.tolist(), limit)[0]
        # torch's caches would take an earlier mesh with the same ranks and names for this one.
        name = f"shard_{shards.group_name}"
        if shard_size == size:
            meshes[key] = DeviceMesh.from_group(shards, device.type, mesh_dim_names=(name,))
        else:
            replicas = dist.new_subgroups_by_enumeration(grid.T.tolist(), limit)[0]
            meshes[key] = DeviceMesh.from_group(
                [replicas, shards], device.type, grid, mesh_dim_names=("replicate", name)
            )
    return meshes[key]
