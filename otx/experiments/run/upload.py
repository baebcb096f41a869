"""Keeping a copy of a run in a remote folder."""

import shlex
from pathlib import Path

from otx.algorithms.training_options import TaskCallback
from otx.experiments.remote import Mirror, Remote
from otx.experiments.run.files import is_run_file, run_names
from otx.training.events import EpochResult, Event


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
