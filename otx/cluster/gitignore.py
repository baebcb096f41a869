"""Which files git ignores, in a repository or outside one. Git is asked, as libraries get nested rules wrong."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from otx.api.errors import InputError

IgnoreFilter = Callable[[Sequence[Path]], set[Path]]  # gives those of the paths that are ignored
_NONE_IGNORED = 1  # the exit status of git check-ignore


@contextmanager
def ignore_filter(folder: Path) -> Iterator[IgnoreFilter]:
    """For paths in a resolved folder. The repository around it has a say, unless it ignores the whole folder."""
    if not shutil.which("git"):
        yield partial(_ignored_without_git, folder)
        return
    top = next((each for each in (folder, *folder.parents) if _is_repository(each)), None)
    if top and (top == folder or not _ignored(top / ".git", top, [folder])):
        yield partial(_ignored, top / ".git", top)
        return
    with tempfile.TemporaryDirectory(prefix="otx-git-") as empty:
        _git("init", "--quiet", "--bare", empty)
        yield partial(_ignored, Path(empty), folder)


def _is_repository(folder: Path) -> bool:
    return (folder / ".git").is_file() or (folder / ".git" / "objects").is_dir()  # the first for a worktree


def _ignored(git_folder: Path, top: Path, paths: Sequence[Path]) -> set[Path]:
    names = b"".join(os.fsencode(f"./{path.relative_to(top).as_posix()}") + b"\0" for path in paths)
    place = ["-C", str(top), f"--git-dir={git_folder}", f"--work-tree={top}"]
    answer = _git(*place, "check-ignore", "--no-index", "--stdin", "-z", names=names)
    if answer.returncode not in (0, _NONE_IGNORED):
        cause = answer.stderr.decode(errors="replace").strip()
        raise InputError(f"{top}: git cannot tell which of its files are ignored ({cause}). Repair the repository.")
    return {top / os.fsdecode(name) for name in answer.stdout.split(b"\0") if name}


def _ignored_without_git(folder: Path, paths: Sequence[Path]) -> set[Path]:
    repositories = [each for each in folder.parents if _is_repository(each)]
    above = [each for each in folder.parents if repositories and each.is_relative_to(repositories[0])]
    for place in (*above, *{path.parent for path in paths}):
        if (place / ".gitignore").exists():
            raise InputError(f"{place / '.gitignore'}: cannot be applied to the job's code without git. Install git.")
    return set()


def _git(*words: str, names: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    # Within a git hook, these would point to another repository.
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    return subprocess.run(["git", *words], input=names, capture_output=True, env=environment)
