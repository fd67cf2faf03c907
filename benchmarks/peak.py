"""A process's peak memory. The Keras environment imports this too, so it needs no packages."""

import re
import resource
import sys
from pathlib import Path


def peak_megabytes():
    if sys.platform == "linux":  # There `ru_maxrss` starts from the parent's peak.
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
