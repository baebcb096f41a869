"""One call of a test's body, and the program of each rank that makes it."""

import ast
import functools
import inspect
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module, util
from pathlib import Path
from typing import Any, Self

import psutil
import pytest
from _pytest.assertion.rewrite import rewrite_asserts

from otx.runtime.files import write_bytes
from otx.training.devices import Devices
from otx.training.distributed.group import NCCL_RULES, NodeSetup, joining_group
from otx.training.distributed.rendezvous import StoreAddress
from otx.training.distributed.worker import as_child_of

CALL, BEGUN, ENDED, COVERAGE = "call", "begun", "ended", "coverage"


@dataclass(frozen=True)
class Ending:
    trace: str = ""
    skipped: str | None = None


@dataclass(frozen=True)
class Call:
    file: str
    module: str
    name: str
    is_method: bool
    arguments: bytes  # which may need the test's module to be read
    devices: Devices
    timeout: float
    coverage: dict[str, Any] | None  # the options of the measurement that is under way

    @classmethod
    def of(
        cls, body: Callable[..., Any], is_method: bool, arguments: dict[str, Any], devices: Devices, timeout: float
    ) -> Self:
        if "<locals>" in body.__qualname__:
            pytest.fail(f"The ranks cannot import {body.__qualname__}. Define it in a module or a class.", False)
        for name, value in arguments.items():
            try:
                pickle.dumps(value)
            except Exception as error:
                pytest.fail(f"The argument '{name}' cannot be sent to the ranks: {error}", False)
        options = None
        if measuring := _measurement():
            names = ("branch", "source", "source_pkgs", "include", "omit", "relative_files")
            options = {name: measuring.get_option(f"run:{name}") for name in names}
        place = str(sys.modules[body.__module__].__file__), body.__module__, body.__qualname__
        return cls(*place, is_method, pickle.dumps(arguments), devices, timeout, options)

    def have_all_begun(self, folder: Path) -> bool:
        return len(list(folder.glob(f"{BEGUN}-*"))) == self.devices.processes

    def collect_coverage(self, folder: Path) -> None:
        if measuring := _measurement():
            for path in folder.glob(f"{COVERAGE}-*[0-9]"):
                (data := import_module("coverage").CoverageData(str(path))).read()
                measuring.get_data().update(data)
                data.close()

    def body(self) -> Callable[..., Any]:
        """From the test's file, with pytest's asserts, which show their values."""
        module = sys.modules[self.module] = util.module_from_spec(util.spec_from_file_location(self.module, self.file))  # type: ignore[arg-type]
        rewrite_asserts(tree := ast.parse(source := Path(self.file).read_bytes()), source, self.file)
        exec(compile(tree, self.file, "exec", dont_inherit=True), vars(module))
        *owners, name = self.name.split(".")
        owner = functools.reduce(getattr, owners, module)
        body = getattr(owner, name).body_for_ranks
        return functools.partial(body, owner()) if self.is_method else body  # type: ignore[operator]

    def make(self, folder: Path, rank: int) -> Ending:
        try:
            body, arguments = self.body(), pickle.loads(self.arguments)
            setup = NodeSetup(self.devices, StoreAddress(file=str(folder / "store")), folder)
            # The parent keeps the time. A rank that gave up first would take its stack with it.
            with joining_group(setup, rank, lambda: False, self.timeout + 600) as ranks:
                (folder / f"{BEGUN}-{rank}").touch()
                given = {"ranks": ranks} if "ranks" in inspect.signature(body).parameters else {}
                result = body(**arguments | given)
        except pytest.skip.Exception as skip:
            return Ending(skipped=str(skip))
        except BaseException as error:  # pytest's failures, and an exit, are not Exceptions
            assert error.__traceback__ is not None
            return Ending("".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next)))
        if inspect.isgenerator(result) or inspect.iscoroutine(result) or inspect.isasyncgen(result):
            return Ending("The test's body never ran: it is a generator or a coroutine. Make it a plain function.")
        return Ending()


def _measurement() -> Any:
    return sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None


def main(folder: Path, rank: int) -> None:
    os.environ.setdefault(NCCL_RULES, "1")
    call: Call = pickle.loads((folder / CALL).read_bytes())
    measuring = None
    if call.coverage is not None:
        measuring = import_module("coverage").Coverage(str(folder / f"{COVERAGE}-{os.getpid()}"), config_file=False)
        for name, value in call.coverage.items():
            measuring.set_option(f"run:{name}", value)
        measuring.set_option(
            "run:disable_warnings", ["module-not-measured", "module-not-imported", "no-data-collected"]
        )
        measuring.start()
    ending = call.make(folder, rank)
    if measuring:
        measuring.stop()
        measuring.save()
    write_bytes(folder / f"{ENDED}-{time.time_ns()}-{rank}", pickle.dumps(ending))
    if not ending.trace:  # the others may still be taking in what this one sent
        threading.Event().wait()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(1)


if __name__ == "__main__":
    with as_child_of(int(sys.argv[3])):
        # Under its own name, for the parent to unpickle.
        import_module("otx.testing.rank_call").main(Path(sys.argv[1]), int(sys.argv[2]))
