"""Fetching a run from a remote folder, to resume it."""

import glob
import tempfile
from pathlib import Path

from otx.api.errors import InputError
from otx.experiments.remote import Remote, run_url
from otx.experiments.run.config import CONFIG_FILES, TrainConfig
from otx.experiments.run.files import RunOutput, is_run_file

_CONFIG = CONFIG_FILES[0]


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
