"""Features combine: each draw matches a plain torch loop, and resumes bit for bit.

`TREADLE_DRAWS=1000` makes more draws. A failure shows its draw, which its number makes again.
"""

import os
from functools import cache, partial

import combinations
import jobs
import pytest

import treadle as td

DRAWS = int(os.environ.get("TREADLE_DRAWS", 40))


def drawn(number):
    """Tracing takes seconds, and so does starting processes, so few draws have either."""
    tier = "compiled" if number % 50 == 1 or number % 500 == 110 else "eager"
    processes = {10: 2, 30: 2, 60: 2, 80: 3}.get(number % 100, 1)
    return combinations.draw(number, tier, processes)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    @cache
    def launch(size):
        numbers = [number for number in range(DRAWS) if drawn(number).processes == size]
        plays = {str(number): partial(combinations.as_job, drawn(number)) for number in numbers}
        folder = tmp_path_factory.mktemp("many")
        return td.launch(jobs.run_all, size, plays, {"draws": list(plays)}, folder)

    return launch


@pytest.mark.parametrize("number", range(DRAWS))
def test_features_combine(number, launched, quick_compiler, tmp_path):
    draw = drawn(number)
    print(draw)
    if draw.processes == 1:
        results = [combinations.play(draw, tmp_path / "run")]
    else:
        results = jobs.results_of(launched(draw.processes), "draws", str(number))
    for result in results:
        combinations.check(draw, *result)
