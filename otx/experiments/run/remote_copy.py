"""A run's copy in a remote folder: keeping it up to date, and fetching it to resume the run."""

import glob
import logging
import shlex
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from otx.api.errors import InputError
from otx.api.utils.secrets import redacted
from otx.experiments.remote import MARKS, Remote, run_url
from otx.experiments.run.config import CONFIG_FILES, HOOKS, TrainConfig, flag_of
from otx.experiments.run.files import METRICS_FILE, RunOutput, is_run_file, run_names
from otx.training.events import EpochResult, Event
from otx.training.job import TaskCallback

logger = logging.getLogger(__name__)

_CONFIG = CONFIG_FILES[0]
_SECONDS_BETWEEN_UPLOADS = 20
_LAST_TRIES = 3
_NAME_CODE = (*HOOKS, "extra_code_directory")


class Upload(TaskCallback):
    """Uploads a run's files as they change, from a thread, so that a slow server never holds up training.

    A run that the remote folder holds goes only at the end, when the new one is whole beside it.
    """

    def __init__(self, url: str, home: Path, key: str | None, force: bool) -> None:
        self.remote = Remote(url)
        self.replaces = self.remote.check_writable(home, key, force)
        self._failure: str | None = None
        self._sent: dict[tuple[str, str], tuple[int, int]] = {}  # by the remote's root and the file's name
        self._wake = threading.Event()

    @contextmanager
    def mirroring(self, folder: Path) -> Iterator[None]:
        target, closing = self.remote.replacement if self.replaces else self.remote, threading.Event()

        def keep_up() -> None:
            while not closing.is_set():
                self._upload(folder, target)
                self._wake.wait(_SECONDS_BETWEEN_UPLOADS)
                self._wake.clear()

        (thread := threading.Thread(target=keep_up, daemon=True)).start()
        try:
            yield
        finally:
            closing.set()
            self._wake.set()
            thread.join()
            self._flush(folder, target)

    def on_event(self, event: Event) -> None:
        if isinstance(event, EpochResult):
            self._wake.set()

    def finish(self, home: Path) -> list[str]:
        """Upload the last changes. Returns what went wrong."""
        if not (self.replaces and self._failure):
            self._flush(home, self.remote)
        if self._failure:
            again = f"otx train --resume-from {shlex.quote(str(home))}"
            return [f"{self.remote.url} lacks some results ({self._failure}). To upload them: {again}"]
        if self.replaces:
            own = set(run_names(home))
            self.remote.remove(lambda name: is_run_file(name) and name not in own)
            self.remote.replacement.remove(is_run_file)
        return []

    def _flush(self, folder: Path, target: Remote) -> None:
        for attempt in range(_LAST_TRIES):
            time.sleep(attempt)
            if self._upload(folder, target):
                return

    def _upload(self, folder: Path, target: Remote) -> bool:
        try:
            # Settings go first and results last, so that an upload that is cut short can still be resumed.
            for name in sorted(run_names(folder), key=lambda name: (name not in MARKS, name == METRICS_FILE)):
                self._send(folder / name, target, name)
        except Exception as error:
            cause = redacted(str(error) or type(error).__name__)
            if self._failure is None:
                logger.warning("%s cannot be reached (%s). The upload will be tried again.", target.url, cause)
            self._failure = cause
            return False
        if self._failure is not None:
            logger.info("%s has caught up.", target.url)
        self._failure = None
        return True

    def _send(self, file: Path, target: Remote, name: str) -> None:
        try:
            facts = file.stat()
            if self._sent.get((target.root, name)) != (facts.st_mtime_ns, facts.st_size):
                target.upload(file, name)
                self._sent[target.root, name] = facts.st_mtime_ns, facts.st_size
        except FileNotFoundError:
            if file.exists():
                raise


def download_run(url: str, folder: Path, force: bool, stated: TrainConfig) -> Path:
    """Gives the folder that holds the copy: this one, or its replacement if it holds a run already."""
    remote = Remote(run_url(url))
    if _CONFIG in remote.replacement.files():
        remote = remote.replacement
    names = [name for name in remote.files() if is_run_file(name)]
    if _CONFIG not in names:
        raise InputError(f"{remote.url}: is not a training run, as it has no {_CONFIG}. Give a --remote-dir.")
    output = RunOutput(folder, force)

    with tempfile.TemporaryDirectory(prefix="otx-") as scratch:
        remote.download(_CONFIG, path := Path(scratch, _CONFIG))
        config, content = TrainConfig.read(path), path.read_bytes()
    _check_code(remote.url, config, stated)
    with output:
        output.discard_replacement()
        output.begin(target := output.place_for_new_run())
        for name in names:
            if name != _CONFIG and not (target / name).exists():  # such as the report of another command
                if target == folder:
                    output.manifest.claim(glob.escape(name))
                remote.download(name, target / name)
        output.write(target, {_CONFIG: content})  # last, so that half a copy is not a run
    return target


def _check_code(url: str, downloaded: TrainConfig, stated: TrainConfig) -> None:
    """Whoever can write to the remote folder must not choose what runs on this machine."""
    code = {name: getattr(downloaded, name) for name in _NAME_CODE}
    code["tracker"] = ",".join(name for name in downloaded.tracker or () if "." in name)
    if downloaded.template and (Path(downloaded.template).suffix or Path(downloaded.template).exists()):
        code["template"] = downloaded.template
    for name, value in code.items():
        if value and getattr(stated, name) is None:
            flag = "a template" if name == "template" else flag_of(name)
            raise InputError(
                f"{url}: its settings name code to run, {name} '{value}'. Downloaded settings are not trusted with "
                f"that. Give {flag} yourself to confirm or to change it."
            )
