"""run.json: what a run is called, and from which command, code and data it came."""

import hashlib
import json
import platform
import secrets
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import otx
from otx.api.errors import InputError, OTXError, check_version
from otx.api.utils.secrets import HIDDEN, is_secret_name, redacted
from otx.experiments.run.submission import origin_of_this_job
from otx.runtime.files import write_json

if TYPE_CHECKING:
    from otx.data.labelled import LabelledData

RECORD_FILE = "run.json"
FORMAT_VERSION = 1


def new_run_id() -> str:
    return f"{datetime.now():%Y%m%d_%H%M%S}_{secrets.token_hex(2)}"


def read_record(folder: Path) -> dict[str, Any]:
    """Empty for a run that was submitted and has not begun."""
    path = folder / RECORD_FILE
    if not path.is_file():
        return {}
    try:
        record = json.loads(path.read_bytes())
        check_version(record.get("format_version"), FORMAT_VERSION, path)
    except (json.JSONDecodeError, UnicodeError, AttributeError) as error:
        raise InputError(f"{path}: is damaged. Put back an intact copy, or remove it.") from error
    return record


def circumstances(command: Sequence[str], code_directory: str | None) -> dict[str, Any]:
    """Of one start of a run. A resume adds its own."""
    versions = {str(each.name): each.version for each in reversed(list(metadata.distributions())) if each.name}
    return {
        "command": _command_line(command),
        "started": _now(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "git": git_state(Path.cwd()),
        "extra_code_git": code_directory and git_state(Path(code_directory)),
        "packages": dict(sorted((versions | {"otx": otx.__version__}).items(), key=lambda pair: pair[0].lower())),
    } | origin_of_this_job()


def git_state(folder: Path) -> dict[str, Any] | None:
    """None outside a repository. Untracked files, such as the run's own, do not make it dirty."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=20).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    facts = dict(line.decode(errors="replace").split(" ", 2)[1:] for line in lines if line.startswith(b"# "))
    commit, branch = (None if facts[key].startswith("(") else facts[key] for key in ("branch.oid", "branch.head"))
    return {"commit": commit, "branch": branch, "dirty": len(lines) > len(facts)}


def content_fingerprint(data: "LabelledData", of_annotations: str) -> str:
    """Adds the class names, and the content of the images and masks, to the fingerprint that a resume checks."""
    from otx.data.digests import file_digest
    from otx.data.index_maps import MaskFile

    digest = hashlib.sha256(json.dumps([of_annotations, data.report()["labels"]]).encode())
    for item in (item for name in ("train", "val") for item in data.subsets.get(name, ())):
        video_source = getattr(item.source, "footage", None)
        digest.update(video_source.digest if video_source else item.digest)
        digest.update(file_digest(item.index_map.path) if isinstance(item.index_map, MaskFile) else b"")
        digest.update(repr([item.truth.masks, getattr(item.index_map, "regions", None)]).encode())
        digest.update(b"" if item.truth.corners is None else item.truth.corners.tobytes())
    return digest.hexdigest()


@contextmanager
def recorded(folder: Path, facts: dict[str, Any], start: dict[str, Any]) -> Iterator[dict[str, Any]]:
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
        with suppress(OTXError):  # a full disk is reported by the write that matters
            write_json(folder / RECORD_FILE, record | {"ended": _now()})


def note_error(folder: Path, error: str) -> None:
    """Of a finished run, such as a hook that failed."""
    write_json(folder / RECORD_FILE, read_record(folder) | {"error": error})


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def _command_line(command: Sequence[str]) -> str:
    """A host's own arguments are not recorded, as nothing tells which of them are secrets."""
    pairs = (word.removeprefix("--note=").partition("=") for word in command)
    words = [
        word.removesuffix(value) + HIDDEN if value and is_secret_name(key) else word
        for word, (key, _, value) in zip(command, pairs, strict=True)
    ]
    if not words:
        return f"otx.train() in {sys.argv[0] or 'an interactive Python'}"
    return redacted(shlex.join(map(redacted, words)))
