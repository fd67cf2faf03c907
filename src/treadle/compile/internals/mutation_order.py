"""Keep a read behind the in-place write that it depends on, when Inductor reshapes its loops.

To fuse two loops on a CPU, Inductor may give one the other's ranges. Before torch 2.14 it then
forgets which of that loop's inputs are written in place, and may read one before a sum by index
has been added to it.
"""

from contextlib import AbstractContextManager
from typing import Any

from treadle.compile.internals.compile_time import patched


def reads_after_writes() -> AbstractContextManager[Any]:
    """Return a context in which a loop keeps its dependencies when its ranges change."""
    from torch._inductor.scheduler import SchedulerNode

    return patched(SchedulerNode, "recompute_size_and_body", lambda _: _recompute)


def _recompute(node: Any, *arguments: Any, **options: Any) -> None:
    from torch._inductor.dependencies import StarDep, WeakDep
    from torch.utils._ordered_set import OrderedSet

    added = OrderedSet(dep for dep in node.read_writes.reads if isinstance(dep, WeakDep | StarDep))
    node._compute_attrs(*arguments, **options)
    node.set_read_writes(node.read_writes.with_read(added).rename(node.mutation_renames))
