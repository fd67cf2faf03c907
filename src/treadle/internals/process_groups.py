"""The private calls of `torch.distributed`."""

from typing import Any

import torch.distributed as dist


def abort_process_group(group: Any) -> None:
    """Abort a process group, or all for `None`. Unlike destroying one, this is no collective."""
    dist.distributed_c10d._abort_process_group(group)
