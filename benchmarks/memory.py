"""The resident memory of this process."""

import re
from pathlib import Path


def resident_kb():
    return _status("VmRSS")


def peak_kb():
    """`ru_maxrss` would start from the size of the process that launched this one."""
    return _status("VmHWM")


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
