"""Running a pytest test in real ranks.

@in_ranks(2, 3, grid={"length": [1, 7]})
def test_each_index_is_taken_once(ranks, length):
    own = list(range(ranks.rank, length, ranks.size))
    assert sorted(sum(ranks.gather(own), [])) == list(range(length))
"""

import functools
import inspect
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest
import torch

from otx.testing.rank_call import CALL, ENDED, Call, Ending
from otx.training.devices import Devices
from otx.training.distributed.processes import RankProcesses
from otx.training.distributed.rendezvous import wait_until
from otx.training.ranks import Ranks

__all__ = ["Ranks", "in_ranks"]

Test = Callable[..., Any]
_START_SECONDS = 300  # for the ranks to import torch and the test, which a busy machine may be slow at
_OTHERS_SECONDS = 3  # after one rank has failed


def in_ranks(
    *counts: int, grid: Mapping[str, Sequence[Any]] | None = None, timeout: float = 60, gpus: bool = False
) -> Callable[[Test], Test]:
    """Make one test for each number of ranks (2 by default) and each combination of the values in `grid`.

    The body runs in every rank, inside a process group, with `timeout` seconds to finish. An argument named `ranks`
    gets that rank's `Ranks`; the others, fixtures included, are pickled. With `gpus`, each rank has one and uses NCCL.
    Without, a collective call that NCCL would refuse fails too.
    """
    if not all(isinstance(count, int) and count > 0 for count in counts):
        raise TypeError("in_ranks takes numbers of ranks, as in @in_ranks(2) or @in_ranks(1, 3).")
    if empty := [name for name, values in (grid or {}).items() if not len(values)]:
        raise ValueError(f"The grid has no values for '{empty[0]}', so the test would never run.")

    def decorate(body: Test) -> Test:
        signature = inspect.signature(body)
        outside = [each for name, each in signature.parameters.items() if name != "ranks"]

        @functools.wraps(body)
        def test(*instance: Any, rank_count: int, **arguments: Any) -> None:
            __tracebackhide__ = True
            if gpus and torch.cuda.device_count() < rank_count:
                pytest.skip(f"needs {rank_count} GPUs")
            devices = Devices(tuple(range(rank_count)) if gpus else (), rank_count)
            _run(Call.of(body, bool(instance), arguments, devices, timeout))

        count = inspect.Parameter("rank_count", inspect.Parameter.KEYWORD_ONLY)
        test.__signature__ = signature.replace(parameters=[*outside, count])  # type: ignore[attr-defined]
        test.body_for_ranks = body  # type: ignore[attr-defined]
        marked: Test = pytest.mark.parametrize("rank_count", counts or (2,), ids="{}ranks".format)(test)
        for name, values in (grid or {}).items():
            marked = pytest.mark.parametrize(name, values)(marked)
        return marked

    return decorate


def _run(call: Call) -> None:
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory(prefix="otx-test-") as name:
        (Path(name) / CALL).write_bytes(pickle.dumps(call))
        everyone = range(call.devices.processes)
        with closing(RankProcesses("otx.testing.rank_call", Path(name), call.devices, everyone)) as ranks:
            overdue = _wait(ranks, call)
            endings = _read_endings(ranks)
            sys.stdout.writelines(map(ranks.output, everyone))  # for pytest to show with a failure
            stacks = _collect_stacks(ranks, [rank for rank in everyone if rank not in endings])
        call.collect_coverage(Path(name))
    verdicts = [(rank, _describe_fault(endings.get(rank))) for rank in dict.fromkeys([*endings, *everyone])]
    skips = [each.skipped for each in endings.values() if each.skipped is not None]
    if len(skips) == len(verdicts):
        pytest.skip(skips[0])
    if faults := [f"---- Rank {rank} ----\n{fault}" for rank, fault in verdicts if fault]:
        pytest.fail("\n".join(filter(None, [overdue, *faults, *stacks])), pytrace=False)


def _wait(ranks: RankProcesses, call: Call) -> str:
    """Until all have ended, or soon after one has failed. Says so if time ran out."""
    deadline, overdue = time.monotonic() + _START_SECONDS, f"The ranks did not start within {_START_SECONDS} s."
    has_begun = False
    while len(endings := _read_endings(ranks)) < call.devices.processes:
        if not has_begun and call.have_all_begun(ranks.folder):
            has_begun, deadline = True, time.monotonic() + call.timeout
            overdue = f"The ranks did not finish within {call.timeout:g} s."
        if overdue and any(each.trace for each in endings.values()):
            has_begun, deadline, overdue = True, time.monotonic() + _OTHERS_SECONDS, ""
        if time.monotonic() > deadline:
            return overdue
        time.sleep(0.05)
    return ""


def _read_endings(ranks: RankProcesses) -> dict[int, Ending]:
    """Of each rank that has ended, the earliest first."""
    gone = [rank for rank, child in ranks.children.items() if child.poll() is not None]
    files = sorted(ranks.folder.glob(f"{ENDED}-*"))
    endings = {int(path.name.split("-")[2]): pickle.loads(path.read_bytes()) for path in files}
    for rank in gone:
        endings.setdefault(rank, Ending(f"Its process ended before the test's body did.\n{ranks.output(rank)}"))
    return endings


def _collect_stacks(ranks: RankProcesses, running: Sequence[int]) -> list[str]:
    if not running or os.name != "posix":
        return []
    before = {rank: len(ranks.output(rank)) for rank in running}
    ranks.ask_for_stacks()
    wait_until(lambda: all(len(ranks.output(rank)) > before[rank] for rank in running), _OTHERS_SECONDS)
    time.sleep(0.2)  # for the rest of each
    return [f"The stacks of rank {rank}:\n{ranks.output(rank)[before[rank] :]}" for rank in running]


def _describe_fault(ending: Ending | None) -> str:
    if ending is None:
        return "It did not finish."
    return ending.trace if ending.skipped is None else f"It skipped the test, and not all did: {ending.skipped}"
