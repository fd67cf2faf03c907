"""Every job of `answers.py`, on real ranks, against the same job in one process."""

import warnings

import answers
import jobs
import pytest
from jobs import on_ranks  # noqa: F401

# "ddp" sends a small model's gradients in one all-reduce, and "buckets" through torch's DDP.
# Three ranks get uneven shards and dummy batches, so two add little under FSDP.
ON_TWO = ["uneven_batches_with_accumulation_and_clipping", "class_weights_and_ignored_targets"]
CASES = [
    *((name, kind, size) for name in answers.JOBS for kind, size in (("ddp", 2), ("buckets", 3))),
    *((name, "fsdp", 3) for name in answers.SHARDABLE),
    *((name, kind, 2) for name in ON_TWO for kind in ("buckets", "fsdp")),
    *((name, "ddp", 3) for name in ON_TWO),
]
ALONE = {}


@pytest.mark.parametrize(("name", "kind", "size"), sorted(CASES))
def test_many_ranks_give_the_answer_of_one(on_ranks, tmp_path, name, kind, size):  # noqa: F811
    found = on_ranks(answers.JOBS[name], size, kind)
    if name not in ALONE:
        with warnings.catch_warnings(action="ignore"):
            ALONE[name] = answers.JOBS[name]("ddp", tmp_path / "alone")
    assert ALONE[name] is not None
    jobs.assert_close(found[0], ALONE[name], 1e-5)
    for other in found[1:]:
        jobs.assert_close(other, found[0], 0)
