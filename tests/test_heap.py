import os
import platform
import subprocess
import sys

import pytest

from treadle.internals import heap

# Prints the page faults of a step that holds 100 MB, within the context and after it.
STEPS = """
import resource, runpy, sys

def faults():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        [b"1" * size for size in (25 * 2**20,) * 4]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with runpy.run_path(sys.argv[1])["keeping_freed_memory"]():
    print(faults())
print(faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It tunes glibc alone.")
@pytest.mark.parametrize("settings", [{}, {"MALLOC_TRIM_THRESHOLD_": "0"}], ids=["usual", "tuned"])
def test_steps_reuse_their_pages_unless_the_user_has_tuned_the_allocator(settings):
    command = [sys.executable, "-S", "-c", STEPS, heap.__file__]
    within, after = map(int, subprocess.check_output(command, env=os.environ | settings).split())
    assert (within < 20) == (not settings)
    assert after >= 20
