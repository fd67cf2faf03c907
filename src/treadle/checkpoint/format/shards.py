"""Write and read sharded tensors with `torch.distributed.checkpoint`, as safetensors files.

Its planners and its Hugging Face writer and reader are called directly. `dcp.save` would add
collectives on a background thread, and its default writer's metadata is a pickle.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from treadle.checkpoint.files import DamagedError
from treadle.distributed.dtensor import local

# torch's writer makes a copy of a whole file in memory, so a rank splits its part into several.
LEAST_FILE_BYTES = 2**24
MOST_FILES = 16
# Above this size, shards that are in host memory already are not copied for the background thread.
COPIED_BYTES = 2**26


class ShardWriter:
    """Writes one rank's shards into `folder`. They are free to change once this is made.

    They are copied to host memory, and `finish` writes them. Large shards on the CPU would take
    twice their memory that way, so they go at once into the operating system's cache instead.
    """

    def __init__(self, folder: Path, tensors: Mapping[str, Tensor], rank: int) -> None:
        from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
        from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
        from torch.distributed.checkpoint.planner import SavePlan

        own = {
            key: tensor.detach().contiguous()
            for index, (key, tensor) in enumerate(tensors.items())
            if local(tensor).numel() and _is_own_turn(tensor, index)
        }
        sizes = {key: local(tensor).nbytes for key, tensor in own.items()}
        total = sum(sizes.values())
        copies = total <= COPIED_BYTES or not all(local(t).is_cpu for t in own.values())
        if copies:
            own = {key: tensor.to("cpu", copy=True) for key, tensor in own.items()}
        limit, before, numbers = max(LEAST_FILE_BYTES, total / MOST_FILES), 0, {}
        for key, size in sizes.items():
            numbers[key] = 1 + int(before // limit)
            before += size

        self._folder = folder
        self._writer = HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True)
        self._writer.sync_files = False  # The storage does that, in the background.
        self._writer.per_thread_copy_ahead = 0  # It would use GPU 0 from every rank's thread.
        self._planner: Any = DefaultSavePlanner(flatten_state_dict=False)
        self._planner.set_up_planner(own)
        # The writer names a rank's files after its plan's position.
        plans = [SavePlan([])] * rank + [self._planner.create_local_plan()]
        self._plan = self._writer.prepare_global_plan(plans)[rank]
        self._names: set[str] = set()
        if not copies:
            self.finish()

    def finish(self) -> list[Path]:
        """Write the files unless that is done, and return their paths."""
        if self._plan.items:
            results = self._writer.write_data(self._plan, self._planner).wait()
            self._names = {result.storage_data.relative_path for result in results}
            self._plan, self._planner = replace(self._plan, items=[]), None
        return [self._folder / name for name in sorted(self._names)]


def _is_own_turn(tensor: Any, index: int) -> bool:
    """Return whether this rank writes the tensor: under HSDP, the replicas take turns."""
    mesh = tensor.device_mesh
    return mesh.ndim == 1 or index % mesh.size(0) == mesh.get_local_rank(0)


def read_shards(folder: Path, targets: dict[str, Any], check: Callable[[str], object]) -> None:
    """Fill plain or sharded `targets`, whatever world size wrote the files.

    `check` is called with the name of each file before values are read from it.
    """
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader

    reader = HuggingFaceStorageReader(str(folder))
    planner = DefaultLoadPlanner(flatten_state_dict=False)
    metadata = reader.read_metadata()
    planner.set_up_planner(targets, metadata)
    plan = planner.create_local_plan()
    found: Counter[str] = Counter()
    for item in plan.items:
        found[item.dest_index.fqn] += math.prod(item.lengths)
    for key, target in targets.items():
        if found[key] != local(target).numel():  # torch would leave the rest as it is.
            raise DamagedError(f"{folder} is damaged: it lacks part of {key}.")
    for path in {metadata.storage_data[item.storage_index].relative_path for item in plan.items}:
        check(Path(path).name)
    reader.set_up_storage_reader(metadata, is_coordinator=False)
    reader.read_data(plan, planner).wait()
