"""Running a pytest test in real ranks.

@in_ranks(2, 3, grid={"length": [1, 7]})
def test_each_index_is_taken_once(ranks, length):
    own = list(range(ranks.rank, length, ranks.size))
    assert sorted(sum(ranks.gather(own), [])) == list(range(length))
"""

import ast
import faulthandler
import functools
import inspect
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module, util
from pathlib import Path
from typing import Any

import pytest
import torch
from _pytest.assertion.rewrite import rewrite_asserts

from otx.training.devices import Devices
from otx.training.distributed.group import NCCL_RULES, NodeSetup, joining_group, running_ranks
from otx.training.distributed.processes import Child
from otx.training.distributed.rendezvous import StoreAddress, wait_until
from otx.training.ranks import Ranks

__all__ = ["Ranks", "in_ranks"]

Test = Callable[..., object]
_START_SECONDS = 300  # for the ranks to import torch and the test, which a busy machine may be slow at
_OTHERS_SECONDS = 3  # after one rank has failed
_PASSED, _SKIPPED, _OVERDUE = "It passed.", "It skipped the test: ", "Timeout ("  # the last is faulthandler's
_COVERAGE_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit", "relative_files")


def in_ranks(
    *counts: int, grid: Mapping[str, Sequence[object]] | None = None, timeout: float = 60, gpus: bool = False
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
        def test(*instance: object, rank_count: int, **arguments: object) -> None:
            __tracebackhide__ = True
            if gpus and torch.cuda.device_count() < rank_count:
                pytest.skip(f"needs {rank_count} GPUs")
            devices = Devices(tuple(range(rank_count)) if gpus else (), rank_count)
            _run(_Call(body, bool(instance), arguments, timeout), devices)

        count = inspect.Parameter("rank_count", inspect.Parameter.KEYWORD_ONLY)
        test.__signature__ = signature.replace(parameters=[*outside, count])  # type: ignore[attr-defined]
        test.body_for_ranks = body  # type: ignore[attr-defined]
        marked: Test = pytest.mark.parametrize("rank_count", counts or (2,), ids="{}ranks".format)(test)
        for name, values in (grid or {}).items():
            marked = pytest.mark.parametrize(name, values)(marked)
        return marked

    return decorate


class _Call:
    """One call of a test's body, which is pickled to reach the ranks. Each writes how it ended to a file."""

    def __init__(self, body: Test, is_method: bool, arguments: Mapping[str, object], timeout: float) -> None:
        if "<locals>" in body.__qualname__:
            pytest.fail(f"The ranks cannot import {body.__qualname__}. Define it in a module or a class.", False)
        for name, value in arguments.items():
            try:
                pickle.dumps(value)
            except Exception as error:
                pytest.fail(f"The argument '{name}' cannot be sent to the ranks: {error}", False)
        self.arguments = pickle.dumps(arguments)  # which may need the test's module to be read
        self.module, self.name, self.is_method, self.timeout = body.__module__, body.__qualname__, is_method, timeout
        self.file = str(sys.modules[self.module].__file__)
        measuring = _get_measurement()
        self.coverage = {name: measuring.get_option(f"run:{name}") for name in _COVERAGE_OPTIONS} if measuring else {}

    def __call__(self, setup: NodeSetup, rank: int) -> None:
        os.environ.setdefault(NCCL_RULES, "1")
        with (setup.folder / f"ending-{rank}").open("ab", buffering=0) as file:
            with _measuring_coverage(setup.folder / f"coverage-{rank}", self.coverage):
                ending = self._run_body(setup, rank, file.fileno())
                faulthandler.cancel_dump_traceback_later()
            file.write(ending.encode(errors="backslashreplace"))
        threading.Event().wait()  # the others may still be taking in what this one sent

    def _run_body(self, setup: NodeSetup, rank: int, stacks_file: int) -> str:
        try:
            body, arguments = self._import_body(), pickle.loads(self.arguments)
            with joining_group(setup, rank, lambda: False, _START_SECONDS + 2 * self.timeout) as ranks:
                faulthandler.dump_traceback_later(self.timeout, file=stacks_file)
                result = body(**arguments | ({"ranks": ranks} if "ranks" in inspect.signature(body).parameters else {}))
        except pytest.skip.Exception as skip:
            return f"{_SKIPPED}{skip}"
        except BaseException:  # pytest's failures, and an exit, are not Exceptions
            return traceback.format_exc()
        if inspect.isgenerator(result) or inspect.iscoroutine(result) or inspect.isasyncgen(result):
            return "The test's body never ran: it is a generator or a coroutine. Make it a plain function."
        return _PASSED

    def _import_body(self) -> Test:
        """From the test's file, with pytest's asserts, which show their values."""
        module = sys.modules[self.module] = util.module_from_spec(util.spec_from_file_location(self.module, self.file))  # type: ignore[arg-type]
        rewrite_asserts(tree := ast.parse(source := Path(self.file).read_bytes()), source, self.file)
        exec(compile(tree, self.file, "exec", dont_inherit=True), vars(module))
        *owners, name = self.name.split(".")
        owner = functools.reduce(getattr, owners, module)
        body = getattr(owner, name).body_for_ranks
        return functools.partial(body, owner()) if self.is_method else body  # type: ignore[operator]


def _run(call: _Call, devices: Devices) -> None:
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory(prefix="otx-test-") as name:
        setup = NodeSetup(devices, StoreAddress(file=str(Path(name, "store"))), Path(name))
        with running_ranks(call, setup, range(devices.processes)) as children:

            def read_endings() -> list[str]:
                return [_read_ending(child, setup.folder / f"ending-{rank}") for rank, child in enumerate(children)]

            def has_failed() -> bool:
                return any(each not in ("", _PASSED) and not each.startswith(_SKIPPED) for each in read_endings())

            wait_until(lambda: all(read_endings()) or has_failed(), _START_SECONDS + call.timeout)
            time.sleep(_OTHERS_SECONDS if has_failed() else 0)
            endings = read_endings()
            sys.stdout.writelines(child.read_output() for child in children)  # for pytest to show with a failure
        _collect_coverage(setup.folder)
    if all(ending.startswith(_SKIPPED) for ending in endings):
        pytest.skip(endings[0].removeprefix(_SKIPPED))
    if set(endings) != {_PASSED}:
        report = [f"---- Rank {rank} ----\n{ending or 'It did not finish.'}" for rank, ending in enumerate(endings)]
        if any(ending.startswith(_OVERDUE) for ending in endings):
            report.insert(0, f"The ranks did not finish within {call.timeout:g} s.")
        pytest.fail("\n".join(report), pytrace=False)


def _read_ending(child: Child, path: Path) -> str:
    """Empty while the rank is at work."""
    ending = path.read_text("utf-8", "replace") if path.exists() else ""
    return ending or ("Its process ended before the test's body did." if child.has_ended else "")


def _get_measurement() -> Any:
    return sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None


@contextmanager
def _measuring_coverage(path: Path, options: Mapping[str, object]) -> Iterator[None]:
    """With the options of the measurement that pytest is under. Without any, nothing is measured."""
    if not options:
        yield
        return
    measuring = import_module("coverage").Coverage(str(path), config_file=False)
    unwanted = ["module-not-measured", "module-not-imported", "no-data-collected"]
    for name, value in {**options, "disable_warnings": unwanted}.items():
        measuring.set_option(f"run:{name}", value)
    with measuring.collect():
        yield
    measuring.save()


def _collect_coverage(folder: Path) -> None:
    if measuring := _get_measurement():
        for path in folder.glob("coverage-*[0-9]"):
            (data := import_module("coverage").CoverageData(str(path))).read()
            measuring.get_data().update(data)
            data.close()
