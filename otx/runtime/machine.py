"""What the process may use of the machine."""

import ctypes
import gc
import math
import os
import platform
import warnings
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def usable_cpus() -> int:
    """The cores that this process may run on, within a container's limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, math.ceil(int(quota) / int(period))))
    except (OSError, ValueError):  # no cgroup, or the quota is "max"
        return cores


def tune_process() -> None:
    """This affects the whole process, so only the programs of otx call it, never the library."""
    # The collector would walk the million objects of torch many times while they are imported. It must still run at
    # exit, or else the Triton of torch 2.16 prints a page about leaks.
    gc.set_threshold(50_000)
    warnings.filterwarnings("ignore", r"Image size \(\d+ pixels\) exceeds limit")  # Pillow's; otx has its own
    # glibc would hand large buffers back after every step, only to fault them in again.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def release_memory() -> None:
    """Free what reference cycles hold, and make glibc hand its free pages back. No setting changes."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
