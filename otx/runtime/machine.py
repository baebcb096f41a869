"""What the process may use of the machine: its cores, threads and memory."""

import ctypes
import gc
import math
import os
import platform
import re
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import TypeVar

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
T = TypeVar("T")
R = TypeVar("R")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(ib?|b)?|b)?", re.IGNORECASE | re.ASCII)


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


def chunks(values: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(values)
    while chunk := list(islice(remaining, size)):
        yield chunk


def map_ahead(work: Callable[[T], R], values: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Like `map`, in threads that keep a bounded lead. With none, the caller does the work. Closing it ends them."""
    if threads < 1:
        yield from map(work, values)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="otx")
    pending: deque[Future[R]] = deque()
    try:
        for value in values:
            pending.append(pool.submit(work, value))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def parse_size(text: str | int) -> int:
    """An amount of memory in bytes. 7KiB and 2G are powers of two, 3MB is a power of ten."""
    match = _SIZE.fullmatch(str(text).strip().lower())
    if match is None:
        raise ValueError(f"'{text}' is not a size. Write bytes, or a number with a unit such as 7KiB, 3MB or 2G.")
    number, prefix, unit = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Fraction(number) * (1000 if unit == "b" else 1024) ** power)


@contextmanager
def sampling(sample: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `sample` before and after the block, and from a thread at this interval while the block runs."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            sample()

    sample()
    (thread := threading.Thread(target=repeat, name="otx-sampling")).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        sample()
