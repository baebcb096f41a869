"""What a run records of itself: its command, code and data in run.json, and its memory and load."""

import platform
import shlex
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import yaml

from otx.api import __version__
from otx.api.errors import InputError, OTXError
from otx.api.utils.secrets import HIDDEN, is_secret_name, redacted
from otx.api.utils.values import JsonObject
from otx.experiments.run.submission import Submission
from otx.experiments.settings import read_stored_json
from otx.runtime.files import write_bytes, write_json
from otx.runtime.machine import sampling, usable_cpus

RECORD_FILE = "run.json"
FORMAT_VERSION = 1
USAGE_FILE = "resource_usage.yaml"
_SECONDS_BETWEEN_SAMPLES = 0.5


def read_record(folder: Path) -> JsonObject:
    """Empty for a run that was submitted and has not begun."""
    return read_stored_json(folder / RECORD_FILE, FORMAT_VERSION, "Put back an intact copy, or remove it.")


def collect_environment(command: Sequence[str], code_directory: str | None) -> dict[str, object]:
    """Of one start of a run. A resume adds its own."""
    versions = {str(each.name): each.version for each in reversed(list(metadata.distributions())) if each.name}
    job = Submission.of_this_process()  # which has only a copy of the code, so its record has the state of git
    return {
        "command": _format_command(command),
        "started": _now(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "git": read_git_state(Path.cwd()),
        "extra_code_git": code_directory and read_git_state(Path(code_directory)),
        "packages": dict(sorted((versions | {"otx": __version__}).items(), key=lambda pair: pair[0].lower())),
    } | (job.origin | {"job": job.name} if job else {})


def read_git_state(folder: Path) -> dict[str, object] | None:
    """None outside a repository. Untracked files, such as the run's own, do not make it dirty."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=20).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    facts = dict(line.decode(errors="replace").split(" ", 2)[1:] for line in lines if line.startswith(b"# "))
    commit, branch = (None if facts[key].startswith("(") else facts[key] for key in ("branch.oid", "branch.head"))
    return {"commit": commit, "branch": branch, "dirty": len(lines) > len(facts)}


@contextmanager
def recording(folder: Path, facts: JsonObject, start: JsonObject) -> Iterator[JsonObject]:
    """Keeps the record, with how the run ended. A status that stays "running" means that it was killed."""
    earlier = read_record(folder)
    record = {"format_version": FORMAT_VERSION} | facts | {"status": "running", "ended": None, "error": None}
    record = earlier | record | {"resumes": [*earlier.get("resumes", ()), start]} if earlier else record | start
    write_json(folder / RECORD_FILE, record)
    try:
        yield record
        record["status"] = "finished"
    except BaseException as error:
        record["status"] = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        record["error"] = redacted(str(error)) or None
        raise
    finally:
        record["ended"] = _now()
        with suppress(OTXError):  # a full disk is reported by the write that matters
            write_json(folder / RECORD_FILE, record)


class ResourceUsage:
    """Over all processes of the run."""

    def __init__(self, kinds: Sequence[str], gpus: Sequence[int]) -> None:
        if "gpu" in kinds and not (gpus and shutil.which("nvidia-smi")):
            raise InputError("track_resource_usage names the GPU, but this run has none, or no nvidia-smi. Use cpu.")
        self.has_cpu = not {"cpu", "all"}.isdisjoint(kinds)
        self.gpus = gpus if not {"gpu", "all"}.isdisjoint(kinds) and shutil.which("nvidia-smi") else ()
        self._peak_bytes, self._cpu_seconds = 0, dict[int, float]()
        self._gpu_samples: dict[int, list[tuple[float, ...]]] = defaultdict(list)

    @contextmanager
    def tracked(self, folder: Path) -> Iterator[None]:
        self._sample()
        began, before = time.monotonic(), sum(self._cpu_seconds.values())
        try:
            with sampling(self._sample, _SECONDS_BETWEEN_SAMPLES):
                yield
        finally:
            cores = (sum(self._cpu_seconds.values()) - before) / (time.monotonic() - began)
            write_bytes(folder / USAGE_FILE, yaml.safe_dump(self._summary(cores), sort_keys=False).encode())

    def _sample(self) -> None:
        resident, own = 0, psutil.Process()
        for process in (own, *own.children(recursive=True)):
            with suppress(psutil.Error):
                resident += process.memory_info().rss
                self._cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
        self._peak_bytes = max(self._peak_bytes, resident)
        for gpu in self.gpus:
            import torch

            # By UUID, as CUDA_VISIBLE_DEVICES renumbers the GPUs for torch but not for nvidia-smi.
            query = ["nvidia-smi", f"--id=GPU-{torch.cuda.get_device_properties(gpu).uuid}"]
            query += ["--query-gpu=memory.used,utilization.gpu", "--format=csv,noheader,nounits"]
            with suppress(OSError, ValueError, subprocess.SubprocessError):
                answer = subprocess.run(query, capture_output=True, text=True, timeout=5, check=True).stdout
                self._gpu_samples[gpu].append(tuple(map(float, answer.split(","))))

    def _summary(self, cores: float) -> dict[str, object]:
        """In the layout of OTX 1.6, which has text with units."""
        summary: dict[str, Any] = {"format_version": 1}
        if self.has_cpu:
            summary["cpu"] = {
                "max_memory_usage": f"{self._peak_bytes / 2**30:.2f} GiB",
                "avg_util": f"{100 * cores / usable_cpus():.1f} %",
            }
        for gpu, samples in self._gpu_samples.items():
            mebibytes, loads = zip(*samples, strict=True)
            usage = {"max_mem": f"{max(mebibytes) / 1024:.2f} GiB", "avg_util": f"{sum(loads) / len(loads):.1f} %"}
            summary.setdefault("gpu", {})[f"gpu_{gpu}"] = usage
        return summary


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def _format_command(command: Sequence[str]) -> str:
    """A host's own arguments are not recorded, as nothing tells which of them are secrets."""
    pairs = (word.removeprefix("--note=").partition("=") for word in command)
    words = [
        word.removesuffix(value) + HIDDEN if value and is_secret_name(key) else word
        for word, (key, _, value) in zip(command, pairs, strict=True)
    ]
    if not words:
        return f"otx.train() in {sys.argv[0] or 'an interactive Python'}"
    return redacted(shlex.join(map(redacted, words)))
