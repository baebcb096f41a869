"""The copy of the extra code directory that a job runs, so that later edits do not reach a job in the queue."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from otx.api.errors import InputError

MOST_BYTES = 300 * 2**20
_NOT_CODE = ("__pycache__", "node_modules", "outputs")
_MARKS = ("pyvenv.cfg", "conda-meta", "checkpoints/last.pth", "job/attempt-1")  # of an environment or a run
IgnoreFilter = Callable[[Sequence[Path]], set[Path]]  # gives those of the paths that are ignored
_NONE_IGNORED = 1  # the exit status of git check-ignore


def list_code_files(source: Path, left_out: Collection[str]) -> list[Path]:
    """All but what git ignores, hidden files, environments, runs and the paths in `left_out`.

    A link stands for what it leads to, which must itself be part of the code.
    """
    root = source.resolve()
    tree = _map_code(root, {Path(each).resolve() for each in left_out} - {root})
    files, size = [], 0
    for path in _walk_tree(tree, root, source, ()):
        files.append(path)
        size += path.stat().st_size
        if size > MOST_BYTES:
            raise InputError(
                f"{source}: holds more than {MOST_BYTES >> 20} MiB, and would be copied with the job. Move data and "
                "models out of the extra code directory, or list them in its .gitignore."
            )
    return files


def copy_code(source: Path, files: Collection[Path], target: Path) -> None:
    target.mkdir(parents=True)
    for path in files:
        (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)


def _map_code(root: Path, left_out: set[Path]) -> dict[Path, list[Path]]:
    """What each folder holds of the code. No link is followed, and git is asked once for each depth."""
    tree: dict[Path, list[Path]] = {}
    folders = [root]
    with ignore_filter(root) as ignored:
        while folders:
            tree |= {folder: [] for folder in folders}
            entries = [path for folder in folders for path in _list_folder(folder) if _is_code(path, left_out)]
            entries = sorted(set(entries) - ignored(entries))
            for path in entries:
                tree[path.parent].append(path)
            folders = [path for path in entries if path.is_dir() and not path.is_symlink()]
    return tree


def _list_folder(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be copied with the job ({error.strerror}). Make it readable, or list it in .gitignore."
        ) from error


def _is_code(path: Path, left_out: set[Path]) -> bool:
    if path.name.startswith(".") or Path(os.path.realpath(path)) in left_out:
        return False
    if path.is_dir():
        return path.name not in _NOT_CODE and not any(os.path.lexists(path / mark) for mark in _MARKS)
    return path.is_file() or path.is_symlink()


def _walk_tree(tree: dict[Path, list[Path]], folder: Path, name: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """`name` is the path by which the folder was reached, and `above` the folders on that way."""
    for entry in tree[folder]:
        target = Path(os.path.realpath(entry))
        if target in (folder, *above):  # a link that leads back has nothing new
            continue
        if target in tree:
            yield from _walk_tree(tree, target, name / entry.name, (folder, *above))
        elif not entry.is_symlink() or (target in tree.get(target.parent, ()) and target.is_file()):
            yield name / entry.name
        else:
            raise InputError(
                f"{name / entry.name}: is a link to {target}, which is outside the extra code directory or left out "
                "of its copy. Put a copy in the link's place, or list the link in .gitignore if the job does not "
                "need it."
            )


@contextmanager
def ignore_filter(folder: Path) -> Iterator[IgnoreFilter]:
    """For paths in a resolved folder. The repository around it has a say, unless it ignores the whole folder.

    Git itself is asked, as libraries get nested rules wrong.
    """
    if not shutil.which("git"):
        yield partial(_refuse_ignore_files, folder)
        return
    top = next((each for each in (folder, *folder.parents) if _is_repository(each)), None)
    if top and (top == folder or not _ask_git(top / ".git", top, [folder])):
        yield partial(_ask_git, top / ".git", top)
        return
    with tempfile.TemporaryDirectory(prefix="otx-git-") as empty:
        _run_git("init", "--quiet", "--bare", empty)
        yield partial(_ask_git, Path(empty), folder)


def _is_repository(folder: Path) -> bool:
    return (folder / ".git").is_file() or (folder / ".git" / "objects").is_dir()  # the first for a worktree


def _ask_git(git_folder: Path, top: Path, paths: Sequence[Path]) -> set[Path]:
    names = b"".join(os.fsencode(f"./{path.relative_to(top).as_posix()}") + b"\0" for path in paths)
    place = ["-C", str(top), f"--git-dir={git_folder}", f"--work-tree={top}"]
    answer = _run_git(*place, "check-ignore", "--no-index", "--stdin", "-z", names=names)
    if answer.returncode not in (0, _NONE_IGNORED):
        cause = answer.stderr.decode(errors="replace").strip()
        raise InputError(f"{top}: git cannot tell which of its files are ignored ({cause}). Repair the repository.")
    return {top / os.fsdecode(name) for name in answer.stdout.split(b"\0") if name}


def _refuse_ignore_files(folder: Path, paths: Sequence[Path]) -> set[Path]:
    repositories = [each for each in folder.parents if _is_repository(each)]
    above = [each for each in folder.parents if repositories and each.is_relative_to(repositories[0])]
    for place in (*above, *{path.parent for path in paths}):
        if (place / ".gitignore").exists():
            raise InputError(f"{place / '.gitignore'}: cannot be applied to the job's code without git. Install git.")
    return set()


def _run_git(*words: str, names: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    # Within a git hook, these would point to another repository.
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    return subprocess.run(["git", *words], input=names, capture_output=True, env=environment)
