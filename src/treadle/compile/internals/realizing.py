"""Correct which results Inductor stores on a CPU, and which it computes again for each reader."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from treadle.compile.internals.compile_time import patched

# So many reads and operations cost less to repeat than to write their result and read it back.
FEW_READS, FEW_OPERATIONS = 2, 24
# A tensor that is so many times smaller than the result stays in the cache.
BROADCAST = 16


def ignoring_broadcasts() -> AbstractContextManager[Any]:
    """Return a context in which reading a bias or a norm's statistics is no reason to store.

    Inductor counts reads whatever their size, so it stores the gradient that passes from a ReLU
    to a BatchNorm, in a pass of its own.
    """
    from torch._inductor.ir import StorageBox

    return patched(StorageBox, "should_realize_on_reuse", lambda usual: partial(_stores, usual))


def _stores(usual: Any, box: Any, *arguments: Any, **options: Any) -> bool:
    from torch._inductor import config
    from torch._inductor.virtualized import V

    if not usual(box, *arguments, **options):
        return False
    size, reads = box.get_numel(), box.get_reads()
    known = V.graph.sizevars.statically_known_leq
    large = sum(not known(BROADCAST * V.graph.get_numel(each.name), size) for each in reads)
    if large > FEW_READS or box.data.inner_fn_opcount().num_ops > FEW_OPERATIONS:
        return True
    with config.patch(realize_reads_threshold=len(reads)):
        return bool(usual(box, *arguments, **options))
