"""With TREADLE_DRAWS set, that many draws are compiled by Inductor; `-s` prints their tiers."""

import os

import pytest
import torch
from fuzz import trials

DRAWS = int(os.environ.get("TREADLE_DRAWS", 0))


@pytest.mark.parametrize("seed", range(DRAWS or 4))
def test_a_random_model_trains_as_in_a_plain_loop(seed, request):
    if not DRAWS:
        request.getfixturevalue("quick_compiler")
    record = trials.trial(seed)
    print(record)
    assert record["outcome"] in ("right", "not compared"), record


def test_a_draw_notices_a_change_that_is_one_percent_off():
    draw = trials.Draw(1000)
    trained = draw.by_hand(None, draw.dtype)
    assert draw.differences(trained) == []
    with torch.no_grad():
        trained.head.weight.lerp_(draw.model.head.weight.to(draw.dtype), 0.01)
    assert [line.split(":")[0] for line in draw.differences(trained)] == ["head.weight"]
