"""The program of each node of a submitted job: it runs `otx train`, then the marked tests, and notes how they ended.

Its arguments are the job's record, and then pairs: a path that the record expects, and where that is mounted.
"""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from otx.experiments.run.submission import FORMAT_VERSION, JUNIT, OUTCOME, RECORD_VARIABLE, Submission
from otx.runtime.files import write_json
from otx.training.distributed.environment import ClusterEnvironment
from otx.training.distributed.payload import move_path, with_moves
from otx.training.distributed.processes import BAD_INPUT, make_child_arguments

CLAIM = "claimed"
_GRACE_SECONDS = 120  # to write a checkpoint in


class Node:
    def __init__(self, record: Path) -> None:
        self.record, self.job, self.began = record, Submission.read(record), time.monotonic()
        self.job.output = str(move_path(Path(self.job.output), self.job.moves))
        self.stopped_at = math.inf
        self.environment = dict(os.environ)
        self.environment.pop("LOCAL_RANK", None)  # this is one command for a whole node
        place = ClusterEnvironment.detect(environment=self.environment) if self.job.nodes > 1 else None
        self.is_first = place is None or place.position == 0

    def run(self) -> int:
        signal.signal(signal.SIGTERM, lambda *_: self._stop())
        for passed_over in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT):  # a scheduler signals the run too
            signal.signal(passed_over, lambda *_: None)
        job, limit = self.job, self.job.settings.max_run_duration
        if self.is_first:
            (job.folder / OUTCOME).unlink(missing_ok=True)  # the cluster may have put the job back in its queue
        if lost := [name for name in job.settings.pass_env if name not in self.environment]:
            _say(f"otx: error: {lost[0]} of pass_env has not reached the job. Set slurm.options to {{export: ALL}}.")
            status = BAD_INPUT
        elif job.work:
            status = self._call(make_child_arguments(Path(job.work)), {}) if claim(Path(job.work)) else 0
        else:
            status = self._train()
        if status == 0 and self.is_first and job.pytest_mark:
            status = self._test(job.pytest_mark)
        if self.is_first:
            # A scheduler's clock starts before this one.
            timed_out = bool(status and limit and limit - 60 < self.stopped_at - self.began < math.inf)
            outcome = {"format_version": FORMAT_VERSION, "exit_status": status, "timed_out": timed_out}
            write_json(job.folder / OUTCOME, outcome)
        return status

    def _train(self) -> int:
        job, config = self.job, with_moves(self.job.config, self.job.moves)
        unseen = [path for path in job.inputs if not move_path(Path(path), job.moves).exists()]
        if unseen and self.is_first:  # any other node's fault is reported through the first
            _say(f"otx: error: {unseen[0]}: does not exist on the job's node. Put it on storage that the nodes share.")
            return BAD_INPUT
        with tempfile.TemporaryDirectory(prefix="otx-job-") as folder:
            (path := Path(folder, "config.json")).write_text(json.dumps(config))
            words = ["--config", str(path), "--output", job.output, *(["--world-size", "1"] if job.nodes == 1 else [])]
            if job.replaces_remote:
                words.append("--force")
            if Path(job.output, "config.yaml").exists():
                words += ["--resume-from", job.output]
            return self._call(["-m", "otx", "train", *words], {RECORD_VARIABLE: str(self.record.absolute())})

    def _test(self, mark: str) -> int:
        output = Path(self.job.output)
        code = move_path(Path(self.job.config["extra_code_directory"]), self.job.moves)
        for launcher in ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):  # the other nodes have gone
            self.environment.pop(launcher, None)
        words = [*pytest_words(mark), f"--junitxml={output / JUNIT}"]
        return self._call(words, {"OTX_RUN_FOLDER": str(output)}, code)

    def _call(self, words: Sequence[str], settings: dict[str, str], cwd: Path | None = None) -> int:
        # Slurm keeps the time itself.
        limit = (self.job.backend != "slurm" and self.job.settings.max_run_duration) or math.inf
        command = [sys.executable, "-u", *([] if cwd else ["-P"]), *words]
        with subprocess.Popen(command, env=self.environment | settings, cwd=cwd, stdin=subprocess.PIPE) as child:
            while child.poll() is None and self.stopped_at == math.inf:
                if time.monotonic() - self.began > limit:
                    _say(f"The job has reached its limit of {limit:g} s.")
                    self._stop()
                time.sleep(0.1)
            child.terminate()  # neither signal is sent to a child that has ended
            with suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_SECONDS)
            child.kill()
        return child.returncode if child.returncode >= 0 else 128 - child.returncode

    def _stop(self) -> None:
        self.stopped_at = min(self.stopped_at, time.monotonic())


def pytest_words(mark: str) -> list[str]:
    return ["-m", "pytest", f"-m={mark}", "-p", "no:cacheprovider", "--rootdir=.", "."]


def claim(work: Path) -> bool:
    """Whether a trial or fold is still to be had. The run itself takes over one whose job is long in the queue."""
    with suppress(FileExistsError, FileNotFoundError):
        (work / CLAIM).mkdir()
        return True
    return False


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)  # noqa: T201 - a program, whose output is the job's log


def main(record: str, *mounts: str) -> None:
    for expected, actual in zip(map(Path, mounts[::2]), map(Path, mounts[1::2]), strict=True):
        expected.parent.mkdir(parents=True, exist_ok=True)
        expected.unlink(missing_ok=True)
        expected.symlink_to(actual.absolute())
    if status := Node(Path(record)).run():
        raise SystemExit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
