"""treadle trains and reports what a plain loop over the whole batches does, for ordinary code.

`TREADLE_DRAWS=1000` makes more draws, and `-k draw0123` runs one of them alone.
"""

import os
from functools import partial

import jobs
import pytest
import torch
from differential import draws
from differential.losses import LOSSES

on_ranks = jobs.on_ranks
DRAWS = [draws.draw(n) for n in range(int(os.environ.get("TREADLE_DRAWS", 2 * len(LOSSES))))]
# Far above float64's rounding, since a loss may add 1e-8 to its count.
TOLERANCE = {"rtol": 1e-7, "atol": 1e-7}

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


@pytest.mark.parametrize("draw", DRAWS, ids=str)
def test_equals_a_plain_loop(draw, on_ranks, tmp_path):
    print(repr(draw))
    if draw.mode == "processes":
        results = on_ranks(partial(draws.as_job, draw), 2, "ddp")
    else:
        results = [draws.by_treadle(draw, tmp_path / "run")]

    if draw.refused:
        for found in results:
            assert "weight=" in found.get("refusal", "it was not refused")
            # Nothing can show that a loss will stop splitting before it does.
            assert len(found["updates"]) <= (draws.UPDATES_PER_EPOCH if draw.kind == "late" else 0)
        return

    wanted = draws.by_hand(draw)
    done = draw.saved if draw.mode == "resume" else 0
    for found in results:
        assert found["updates"] == list(range(done + 1, draws.EPOCHS * draws.UPDATES_PER_EPOCH + 1))
        torch.testing.assert_close(found["weights"], wanted["weights"], **TOLERANCE)
        torch.testing.assert_close(found["loss"], wanted["loss"], **TOLERANCE)
