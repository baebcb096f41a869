"""A run's copy in a remote folder: keeping it up to date, and fetching it to resume the run."""

import glob
import shlex
import tempfile
from pathlib import Path

from otx.api.errors import InputError
from otx.experiments.remote import Mirror, Remote, run_url
from otx.experiments.run.config import CONFIG_FILES, TrainConfig
from otx.experiments.run.files import RunOutput, is_run_file, run_names
from otx.training.events import EpochResult, Event
from otx.training.job import TaskCallback

_CONFIG = CONFIG_FILES[0]


class Upload(TaskCallback):
    """A run that the remote folder holds goes only at the end, when the new one is whole beside it."""

    def __init__(self, url: str, home: Path, key: str | None, force: bool) -> None:
        self.remote = Remote(url)
        self.replaces = self.remote.check_writable(home, key, force)

    def mirroring(self, folder: Path) -> Mirror:
        self._mirror = Mirror(folder, self.remote.replacement if self.replaces else self.remote, run_names)
        return self._mirror

    def on_event(self, event: Event) -> None:
        if isinstance(event, EpochResult):
            self._mirror.nudge()

    def finish(self, home: Path) -> list[str]:
        """Upload the last changes. Returns what went wrong."""
        mirror = self._mirror
        if not (self.replaces and mirror.failure):
            mirror.folder, mirror.remote = home, self.remote
            mirror.flush()
        if mirror.failure:
            again = f"otx train --resume-from {shlex.quote(str(home))}"
            return [f"{self.remote.url} lacks some results ({mirror.failure}). To upload them: {again}"]
        if self.replaces:
            own = set(run_names(home))
            self.remote.remove(lambda name: is_run_file(name) and name not in own)
            self.remote.replacement.remove(is_run_file)
        return []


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
    code = {
        name: getattr(downloaded, name)
        for name in ("post_cross_validation_hook", "deployment_hook", "extra_code_directory")
    }
    code["tracker"] = ",".join(name for name in downloaded.tracker or () if "." in name)
    if downloaded.template and (Path(downloaded.template).suffix or Path(downloaded.template).exists()):
        code["template"] = downloaded.template
    for name, value in code.items():
        if value and getattr(stated, name) is None:
            flag = "a template" if name == "template" else f"--{name.replace('_', '-')}"
            raise InputError(
                f"{url}: its settings name code to run, {name} '{value}'. Downloaded settings are not trusted with "
                f"that. Give {flag} yourself to confirm or to change it."
            )
