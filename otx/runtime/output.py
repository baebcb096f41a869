"""The one answer to "may this file be replaced?", and the lock that keeps a second command out of a folder.

Each command lists what it wrote, with hashes. `--force` replaces only the files that are still as listed, so it spares
inputs, other commands' results, a user's own files, and results that someone has corrected.
"""

import glob
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

import filelock

from otx.api.errors import InputError, check_version
from otx.runtime.files import check_folder_writable, write_json
from otx.runtime.inputs import walk_files

FORMAT_VERSION = 1


class Manifest:
    """A command's hidden list of its files in a folder. A damaged list proves nothing, so its files are then spared."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.parent
        self.hashes: dict[str, str] = {}
        self.claims: list[str] = []  # glob patterns of the files that are still being written
        self.source = ""  # what the results were made from
        try:
            stored = json.loads(path.read_bytes())
            version, hashes, claims = stored["format_version"], dict(stored["files"]), list(stored.get("claims", ()))
        except (OSError, ValueError, LookupError, TypeError):
            return
        check_version(version, FORMAT_VERSION, path)
        self.hashes = {name: value for name, value in hashes.items() if _is_inside(name)}
        self.claims, self.source = list(filter(_is_inside, claims)), stored.get("source", "")

    def is_claimed(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.claims)

    def matches(self, name: str) -> bool:
        return self.is_claimed(name) or (name in self.hashes and self.hashes[name] == _hash(self.folder / name))

    def record(self, names: Iterable[str]) -> None:
        """List these files as they are now."""
        self.hashes |= {name: _hash(self.folder / name) for name in names if (self.folder / name).is_file()}
        self.hashes = {name: value for name, value in self.hashes.items() if (self.folder / name).is_file()}
        if self.hashes or self.claims:
            content = {"source": self.source, "claims": self.claims, "files": self.hashes}
            write_json(self.path, {"format_version": FORMAT_VERSION} | content)
        else:
            self.path.unlink(missing_ok=True)

    def claim(self, *patterns: str) -> None:
        """For files that are written in place. They count as this command's even if it is killed."""
        self.claims += patterns
        self.record(())

    def settle(self) -> None:
        """The claimed files are finished."""
        patterns, self.claims = self.claims, []
        if patterns:
            self.record(find_names(self.folder, patterns))


class Output:
    """Making one checks that `names` may be written, and writes nothing. Its `with` block holds the folder's lock.

    Files are written to a hidden folder, and moved into place when the block ends without an error.
    """

    def __init__(
        self, folder: Path, command: str, force: bool, names: Collection[str] = (), inputs: Iterable[Path | None] = ()
    ) -> None:
        self.folder, self.command, self.force = folder, command, force
        # An output folder inside the input folder is not itself the input.
        self._names, self._inputs = names, {path.resolve() for path in inputs if path} - set(folder.resolve().parents)
        self._staging = folder / ".otx.partial"
        self._staged: dict[str, Path] = {}
        self._kept: set[str] = set()
        self.source = ""  # for the manifest, once the results are in place
        check_folder_writable(folder)
        self.inspect()

    def inspect(self) -> None:
        """Runs again once the lock is held, since another command may have written meanwhile."""
        self.manifest = Manifest(self.folder / f".otx-{self.command}.json")
        self.check(*self._names)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for folder in reversed([self.folder, *self.folder.parents]):
                if not folder.exists():
                    stack.callback(_try, folder.rmdir)
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(lock_path := self.folder / ".otx.lock")
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                advice = "Wait for it, or choose another output folder."
                raise InputError(f"{self.folder}: another otx command is writing here. {advice}") from None
            stack.callback(_try, lock_path.unlink)
            stack.callback(shutil.rmtree, self._staging, ignore_errors=True)
            shutil.rmtree(self._staging, ignore_errors=True)  # of a command that was killed, as are any claims
            for path in self.folder.glob(".otx-*.json"):
                Manifest(path).settle()
            self.inspect()
            stack.callback(self.manifest.settle)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if kind is None:
                self.commit()

    def may_write(self, name: str) -> bool:
        return not os.path.lexists(self.folder / name) or (self.force and self._is_own(name))

    def check(self, *names: str) -> None:
        """Fail now, and not after the long work, if these may not be written."""
        for name in names:
            check_folder_writable((path := self.folder / name).parent)
            if self.may_write(name):
                continue
            if self._is_own(name):
                raise InputError(f"{path}: exists already. Choose another output folder, or add --force to replace it.")
            raise InputError(
                f"{path}: exists already, and is an input or is not as `otx {self.command}` left it, "
                "so --force spares it. Choose another output folder, or move it away."
            )

    def check_folder(self, name: str) -> None:
        """For a folder that is read as a whole, such as a dataset, so that any file in it would join the result."""
        check_folder_writable(folder := self.folder / name)
        if folder.is_dir():
            self.check(*(file.relative_to(self.folder).as_posix() for file in walk_files(folder)))

    def path(self, name: str) -> Path:
        """Where to write the file of this name for now. One that is left unwritten is passed over."""
        self.check(name)
        self.add(name, self._staging / name)
        return self._staging / name

    def add(self, name: str, file: Path) -> None:
        """Take a file that was written elsewhere."""
        self._staged[name] = file

    def keep(self, names: Iterable[str]) -> None:
        """Leave these earlier results, which `force` would remove as outdated."""
        self._kept.update(names)

    def commit(self) -> None:
        """Move the files so far into place. With `force`, they also take the place of the other earlier results."""
        staged = {name: file for name, file in self._staged.items() if file.is_file()}
        self.check(*staged)
        if self.force:
            earlier = self.manifest.hashes.keys() - staged.keys() - self._kept
            self.remove(name for name in earlier if not self.manifest.is_claimed(name))
        claims = list(self.manifest.claims)
        self.manifest.claim(*map(glob.escape, staged))
        for name in reversed(staged):  # the main file is begun first, and shows that all is there
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staged[name], self.folder / name)
        self.manifest.claims, self.manifest.source, self._staged = claims, self.source, {}
        self.manifest.record(staged)
        self.keep(staged)

    def remove(self, names: Iterable[str]) -> None:
        """Those that are this command's own, and the folders that this empties."""
        for name in filter(self._is_own, names):
            (self.folder / name).unlink()
            for folder in Path(name).parents[:-1]:
                _try((self.folder / folder).rmdir)

    def _is_own(self, name: str) -> bool:
        path = (self.folder / name).resolve()
        return path.is_file() and not any(map(path.is_relative_to, self._inputs)) and self.manifest.matches(name)


def find_names(folder: Path, patterns: Iterable[str]) -> list[str]:
    """The files that glob patterns match, by their paths within the folder."""
    # Path.glob lists a whole folder for each plain name, which is too slow for thousands of masks.
    found = (name for pattern in patterns for name in glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
    return [Path(name).as_posix() for name in found if (folder / name).is_file()]


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not Path(name).anchor and ".." not in Path(name).parts


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _try(remove: Callable[[], None]) -> None:
    with suppress(OSError):  # a folder is not empty, or Windows holds the lock's file, which filelock removes there
        remove()
