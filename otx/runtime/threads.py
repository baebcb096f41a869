"""Ordered work in threads, a bounded distance ahead of its consumer."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def chunks(values: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(values)
    while chunk := list(islice(remaining, size)):
        yield chunk


def map_ahead(work: Callable[[T], R], values: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Like `map`. With no threads, the work is done by the caller. Closing the generator ends the threads."""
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
