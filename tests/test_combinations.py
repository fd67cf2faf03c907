"""Features combine: each draw matches a plain torch loop, and resumes bit for bit.

`TREADLE_DRAWS=1000` makes more draws. A failure shows its draw, which its number makes again.
"""

import os
from functools import partial

import combinations
import jobs
import pytest

on_ranks = jobs.on_ranks
DRAWS = int(os.environ.get("TREADLE_DRAWS", 40))


def drawn(number):
    """Tracing takes seconds, and so does starting processes, so few draws have either."""
    tier = "compiled" if number % 50 == 1 or number % 500 == 110 else "eager"
    processes = {10: 2, 30: 2, 60: 2, 80: 3}.get(number % 100, 1)
    return combinations.draw(number, tier, processes)


@pytest.mark.parametrize("number", range(DRAWS))
def test_features_combine(number, on_ranks, quick_compiler, tmp_path):
    draw = drawn(number)
    print(draw)
    if draw.processes == 1:
        results = [combinations.play(draw, tmp_path / "run")]
    else:
        results = on_ranks(partial(combinations.as_job, draw), draw.processes, "ddp")
    for result in results:
        combinations.check(draw, *result)
