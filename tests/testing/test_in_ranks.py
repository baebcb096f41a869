"""The decorator for plugin authors, used as they use it: in a pytest of its own, under coverage."""

import subprocess
import sys
from xml.etree import ElementTree

import coverage
import psutil
import pytest

from otx.testing.distributed import in_ranks
from tests.training.distributed.test_ranks import still_running

SUITE = """
import os, subprocess, threading, time
import pytest
from otx.testing.distributed import in_ranks

@in_ranks(3, timeout=200)
def test_each_fails_in_its_own_way(ranks, tmp_path):
    ranks.gather(None)
    if ranks.rank == 0:
        answer = 6 * 7
        assert answer == 41
    if ranks.rank == 1:
        return ("only on rank 1" for _ in "never")
    open("orphan", "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
    os._exit(0)

class TestInAClass:
    @in_ranks(1, timeout=2)
    def test_hangs(self, ranks):
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        open("pids", "w").write(f"{os.getpid()} {child.pid}")
        time.sleep(600)

@in_ranks(1, grid={"lock": [threading.Lock()]})
def test_unpicklable(lock):
    pass
"""


def test_failures_are_reported_by_rank_with_coverage_and_nothing_is_left(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    line = [sys.executable, "-m", "coverage", "run", "--branch", "--source=.", "-m", "pytest", "--junitxml=junit.xml"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    cases = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    said = {case.get("name").partition("[")[0]: case.findtext("failure") for case in cases}
    assert len(said) == 3, done.stdout

    by_rank = {part[0]: part for part in said["test_each_fails_in_its_own_way"].split("---- Rank ")[1:]}
    assert "assert 42 == 41" in by_rank["0"]
    assert "never ran" in by_rank["1"]
    assert "ended before the test's body did" in by_rank["2"]
    assert "did not finish within 2 s" in said["test_hangs"]
    assert "in test_hangs" in said["test_hangs"]
    assert "'lock' cannot be sent" in said["test_unpicklable"]

    pids = map(int, [*(tmp_path / "pids").read_text().split(), (tmp_path / "orphan").read_text()])
    assert not still_running([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)])
    (data := coverage.CoverageData(str(tmp_path / ".coverage"))).read()
    only_in_a_rank = 1 + next(number for number, text in enumerate(SUITE.splitlines()) if "only on rank 1" in text)
    assert only_in_a_rank in data.lines(str(tmp_path / "test_suite.py"))


def test_the_grid_is_the_product_of_its_values():
    def body(ranks, a, b):
        raise NotImplementedError

    marks = in_ranks(1, 3, grid={"a": [1, 2], "b": "xy"})(body).pytestmark
    assert [(mark.args[0], list(mark.args[1])) for mark in marks] == [
        ("rank_count", [1, 3]),
        ("a", [1, 2]),
        ("b", ["x", "y"]),
    ]
    with pytest.raises(ValueError, match="would never run"):
        in_ranks(grid={"a": []})
    with pytest.raises(TypeError, match="numbers of ranks"):
        in_ranks(lambda: None)
