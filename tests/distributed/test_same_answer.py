"""Every job of `answers.py`, in real processes, against the same job in one."""

import warnings
from functools import cache

import answers
import jobs
import pytest

import treadle as td

GROUPS = [("ddp", 2), ("ddp", 3), ("fsdp", 2), ("fsdp", 3)]
pytestmark = pytest.mark.timeout(400)


def names_for(parallel):
    return answers.SHARDABLE if parallel == "fsdp" else list(answers.JOBS)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    @cache
    def launch(size):
        kinds = {parallel: names_for(parallel) for parallel, _ in GROUPS}
        return td.launch(jobs.run_all, size, answers.JOBS, kinds, tmp_path_factory.mktemp("many"))

    return launch


@pytest.mark.parametrize(
    ("name", "parallel", "size"),
    [(name, *group) for group in GROUPS for name in names_for(group[0])],
)
def test_many_processes_give_the_answer_of_one(launched, tmp_path, name, parallel, size):
    found = jobs.results_of(launched(size), parallel, name)
    with warnings.catch_warnings(action="ignore"):
        wanted = answers.JOBS[name](parallel, tmp_path / "alone")
    assert wanted is not None
    jobs.assert_close(found[0], wanted, 1e-5)
    for other in found[1:]:
        jobs.assert_close(other, found[0], 0)
