"""Runs and models at a URL, through fsspec."""

import copy
import hashlib
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from otx.api.errors import InputError, OTXError
from otx.api.utils.secrets import redacted
from otx.runtime.files import write_bytes

MARKS = ("config.yaml", "run.json")  # of a run's folder
_REPLACEMENT = "otx-replacement"
_ATOMIC = {"s3", "s3a", "gs", "gcs", "abfs", "az", "memory"}  # an object appears only once all of it is there


def is_url(reference: object) -> bool:
    return isinstance(reference, str) and re.match(r"[A-Za-z][\w+.-]+://", reference) is not None


@contextmanager
def explaining_errors(kind: type[OTXError], subject: str, advice: str) -> Iterator[None]:
    """Around calls to a service, whose client's exceptions have no common base."""
    try:
        yield
    except OTXError:
        raise
    except Exception as error:
        raise kind(f"{subject} ({redacted(str(error) or type(error).__name__)}). {advice}") from error


class Remote:
    def __init__(self, url: str) -> None:
        import fsspec

        self.url = redacted(url)
        protocol = url.partition("://")[0].lower() if is_url(url) else "file"
        # botocore's own patience with a server that is down would hold up the end of a run for minutes.
        options = {"config_kwargs": {"retries": {"max_attempts": 1}}} if protocol in ("s3", "s3a") else {}
        try:
            whole = f"{protocol}://{url.partition('://')[2]}" if is_url(url) else url
            self.fs, root = fsspec.core.url_to_fs(whole, use_listings_cache=False, skip_instance_cache=True, **options)
        except ImportError as error:
            advice = "Install it with: pip install s3fs" if options else str(error)
            raise InputError(f"{self.url}: needs fsspec's driver for {protocol}. {advice}") from error
        except Exception as error:
            raise InputError(f"{self.url}: cannot be opened ({redacted(str(error))}). Correct the URL.") from error
        self.root, self._is_atomic = root.rstrip("/"), protocol in _ATOMIC

    def _reaching(self, purpose: str) -> AbstractContextManager[None]:
        return explaining_errors(InputError, f"{self.url}: cannot be {purpose}", "Check the URL and the credentials.")

    def check_writable(self, folder: Path, key: str | None, force: bool) -> bool:
        """Whether it holds a run other than the one with this key, which is an error without `force`."""
        if "file" in self.fs.protocol and Path(self.root).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{self.url}: lies within the run's own folder. Choose a --remote-dir outside it.")
        with self._reaching("written"):
            probe = f"{self.root}/.otx-{secrets.token_hex(4)}"
            if not self._is_atomic:
                self.fs.makedirs(self.root, exist_ok=True)
            self.fs.pipe_file(probe, b"otx")
            self.fs.rm_file(probe)
            has_config, has_record = (self.fs.exists(f"{self.root}/{name}") for name in MARKS)
            is_taken = (has_record or (has_config and key is None)) and not self._has_key(key)
            if is_taken and not force and not self.replacement._has_key(key):
                raise InputError(
                    f"{self.url}: holds a run already. Choose another --remote-dir, add --force to replace it, "
                    "or go on with it through --resume-from."
                )
        return is_taken

    @property
    def replacement(self) -> "Remote":
        """Where a run is kept that replaces the one here, until it is whole."""
        inner = copy.copy(self)
        inner.root = f"{self.root}/{_REPLACEMENT}"
        return inner

    def _has_key(self, key: str | None) -> bool:
        record = f"{self.root}/{MARKS[1]}"
        return self.fs.exists(record) and json.loads(self.fs.cat_file(record)).get("key") == key

    def remove(self, is_outdated: Callable[[str], bool]) -> None:
        with self._reaching("written"):
            for name in filter(is_outdated, self.files()):
                self.fs.rm_file(f"{self.root}/{name}")

    def files(self) -> dict[str, Any]:
        """The details of each file below the URL, by its relative path."""
        with self._reaching("read"):
            found = self.fs.find(self.root, detail=True)
        named = {path.removeprefix(f"{self.root}/"): facts for path, facts in found.items() if path != self.root}
        # Hidden files are scratch, and ".." in a listed name must not lead out of the folder that it is saved in.
        return {name: facts for name, facts in named.items() if not re.search(r"(^|[/\\])(\.|/|$)", name)}

    def download(self, name: str, target: Path) -> None:
        with self._reaching("read"):
            write_bytes(target, self.fs.cat_file(f"{self.root}/{name}"))

    def upload(self, file: Path, name: str) -> None:
        """An upload that breaks off leaves the earlier version. A file that is replaced meanwhile is sent whole."""
        folder, _, leaf = f"{self.root}/{name}".rpartition("/")
        if self._is_atomic:
            self.fs.put_file(str(file), f"{folder}/{leaf}")
            return
        self.fs.makedirs(folder, exist_ok=True)
        self.fs.put_file(str(file), f"{folder}/.{leaf}.partial")
        self.fs.mv(f"{folder}/.{leaf}.partial", f"{folder}/{leaf}")


def run_url(url: str) -> str:
    """Of the run's folder, from that or from its checkpoint or weights."""
    return re.sub(r"/(checkpoints|models)/[^/]+\.pth$", "", url)


def download_model(url: str) -> Path:
    """A copy, in the user's cache, of the model at a URL: a file, or the output folder of an earlier command."""
    from otx.exporting.formats import FILE_SUFFIXES  # which imports the runtime

    suffixes = (".pth", ".zip", *FILE_SUFFIXES)
    is_file = Path(url.partition("?")[0]).suffix.lower() in (*suffixes, ".pt", ".ckpt")
    remote, wanted = Remote(url), ""
    if is_file:
        remote.root, _, wanted = remote.root.rpartition("/")
    with remote._reaching("read"):
        if is_file and not wanted.lower().endswith(FILE_SUFFIXES):  # those come with the files beside them
            files = {wanted: remote.fs.info(f"{remote.root}/{wanted}")}
        else:
            files = remote.files()
            beside = [name for name in files if "/" not in name and name.lower().endswith(suffixes)]
            names = [name for name in files if name.startswith("models/") and not is_file] or beside
            files = {name: files[name] for name in names}
    if not files or (wanted and wanted not in files):
        raise InputError(f"{remote.url}: holds no model. Give the URL of a run, an export or a model file.")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "otx" / "models"
    folder = cache / hashlib.sha256(f"{remote.url} {sorted(files.items())}".encode()).hexdigest()[:24]
    for name in files:
        if not (folder / name).is_file():
            remote.download(name, folder / name)
    return folder / wanted
